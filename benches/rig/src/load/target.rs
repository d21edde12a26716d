//! The proxy under load: how to connect to it, and what to request.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use http::Request;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::net;

/// For HTTP/2 and HTTP/3.
pub(super) const STREAMS_PER_CONNECTION: usize = 8;

pub(super) struct Target {
    pub(super) tls: Arc<ClientConfig>,
    pub(super) address: SocketAddr,
    pub(super) host: String,
    pub(super) headers: Vec<String>,
}

impl Target {
    pub(super) async fn connect(&self) -> Result<TlsStream<TcpStream>> {
        let connector = TlsConnector::from(Arc::clone(&self.tls));
        Ok(connector.connect(self.host.clone().try_into()?, net::connect(self.address).await?).await?)
    }

    /// The head of an HTTP/1.1 request. `more` is further header lines.
    pub(super) fn head(&self, method: &str, path: &str, more: &str) -> String {
        let fields: String =
            self.headers.iter().map(|header| header.replacen(':', ": ", 1) + "\r\n").collect();
        format!("{method} {path} HTTP/1.1\r\nHost: {}\r\n{fields}{more}\r\n", self.host)
    }

    pub(super) fn request(&self) -> Result<Request<()>> {
        let fields = self.headers.iter().filter_map(|header| header.split_once(':'));
        let request = Request::get(format!("https://{}/", self.host));
        Ok(fields.fold(request, |request, (name, value)| request.header(name, value)).body(())?)
    }
}
