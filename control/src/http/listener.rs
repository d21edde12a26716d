//! The API's listening socket and TLS handshake, which the leader and a standby both use.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use super::connections::Connections;
use crate::installation::Installation;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct ApiListener {
    listener: std::net::TcpListener,
    installation: Arc<Installation>,
    pub(crate) connections: Connections,
}

impl ApiListener {
    pub(crate) fn new(listener: std::net::TcpListener, installation: Arc<Installation>) -> Self {
        Self { listener, installation, connections: Connections::new() }
    }

    pub(crate) fn tcp(&self) -> io::Result<TcpListener> {
        TcpListener::from_std(self.listener.try_clone()?)
    }

    pub(crate) fn handshake(
        &self,
        stream: TcpStream,
    ) -> impl Future<Output = Option<Either<TcpStream, TlsStream<TcpStream>>>> + use<> {
        let installation = Arc::clone(&self.installation);
        let handshake = async move {
            if !installation.settings.api.has_tls() {
                return Some(Either::Left(stream));
            }
            installation.api_certificates.accept(stream).await.map(Either::Right)
        };
        async { timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()? }
    }
}
