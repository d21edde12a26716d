//! An HTTPS client for preview URLs, used by `porthole forward` and the demo.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use http::header::HOST;
use http::{Response, Uri, request};
use http_body_util::Empty;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use porthole_runtime::{tls, token};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

pub(crate) struct EdgeClient {
    tls: TlsConnector,
    /// The edge's address. Without an address, the URL's host name is resolved.
    address: Option<SocketAddr>,
}

impl EdgeClient {
    /// Trusts `roots`, and `own_root`, the PEM of Porthole's own root certificate.
    pub(crate) fn new(mut roots: RootCertStore, own_root: &str, address: Option<SocketAddr>) -> Result<Self> {
        roots.add(CertificateDer::from_pem_slice(own_root.as_bytes())?)?;
        Ok(Self { tls: Arc::new(tls::client_config(roots)).into(), address })
    }

    /// Sends `request` to the preview at `url`, on a new HTTP/1.1 connection that can be upgraded.
    pub(crate) async fn send(
        &self,
        url: &str,
        token: Option<&str>,
        request: request::Builder,
    ) -> Result<Response<Incoming>> {
        let url: Uri = url.parse()?;
        let authority = url.authority().context("the preview's URL has no host")?;
        let stream = match self.address {
            Some(address) => TcpStream::connect(address).await,
            None => TcpStream::connect((authority.host(), authority.port_u16().unwrap_or(443))).await,
        };
        let stream = stream.with_context(|| format!("cannot reach the edge at {authority}"))?;
        stream.set_nodelay(true)?;
        let stream = self.tls.connect(authority.host().to_owned().try_into()?, stream).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());

        let request = request.header(HOST, authority.as_str());
        let request = token.into_iter().fold(request, |request, value| request.header(token::HEADER, value));
        Ok(sender.send_request(request.body(Empty::<Bytes>::new())?).await?)
    }
}
