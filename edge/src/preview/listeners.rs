//! The edge's ports, and what happens on a connection before its first request.

use std::net::{self, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use porthole_config::settings::{self, Listen};
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::certificates::Certificates;
use super::visit::Client;
use super::{Shared, handler};
use crate::forward::{self, Protocol};
use crate::tls;

const OPENING_TIMEOUT: Duration = Duration::from_secs(15);
const KEEPALIVE_AFTER: Duration = Duration::from_secs(120);
const BACKLOG: i32 = 4096;

pub(super) struct Listeners {
    https: net::TcpListener,
    http: net::TcpListener,
}

impl Listeners {
    pub(super) fn bind(settings: &settings::Edge) -> Result<Self> {
        Ok(Self { https: bind(settings.https, "https")?, http: bind(settings.http, "http")? })
    }

    pub(super) fn serve(self, shared: &Arc<Shared>, certificates: Arc<Certificates>) -> Result<()> {
        let tls = TlsAcceptor::from(Arc::new(tls::server_config(certificates)));
        tokio::spawn(accept(TcpListener::from_std(self.https)?, Arc::clone(shared), Some(tls)));
        tokio::spawn(accept(TcpListener::from_std(self.http)?, Arc::clone(shared), None));
        Ok(())
    }
}

fn bind(Listen(address): Listen, key: &str) -> Result<net::TcpListener> {
    let listener = net::TcpListener::bind(address).with_context(|| {
        format!("cannot listen on {address}; free that port, or set [edge] {key} to another")
    })?;
    listener.set_nonblocking(true)?;
    rustix::net::listen(&listener, BACKLOG)?;
    // Inherited by each connection: visitors who vanish must not hold theirs for ever.
    sockopt::set_socket_keepalive(&listener, true)?;
    sockopt::set_tcp_keepidle(&listener, KEEPALIVE_AFTER)?;
    Ok(listener)
}

async fn accept(listener: TcpListener, shared: Arc<Shared>, tls: Option<TlsAcceptor>) {
    loop {
        let (stream, peer) = forward::accept(&listener).await;
        tokio::spawn(open(stream, peer, Arc::clone(&shared), tls.clone()));
    }
}

async fn open(
    stream: TcpStream,
    peer: SocketAddr,
    shared: Arc<Shared>,
    tls: Option<TlsAcceptor>,
) -> Option<()> {
    let client = Client { address: peer.ip().to_canonical(), is_https: tls.is_some() };
    match tls {
        Some(tls) => {
            let stream = timeout(OPENING_TIMEOUT, tls.accept(stream)).await.ok()?.ok()?;
            let protocol = Protocol::negotiated(stream.get_ref().1.alpn_protocol());
            serve(stream, protocol, shared, client).await;
        }
        None => {
            let protocol = timeout(OPENING_TIMEOUT, forward::sniff_protocol(&stream)).await.ok()?;
            serve(stream, protocol, shared, client).await;
        }
    }
    Some(())
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    protocol: Protocol,
    shared: Arc<Shared>,
    client: Client,
) {
    forward::serve(stream, protocol, |request| handler::answer(Arc::clone(&shared), client, request)).await;
}
