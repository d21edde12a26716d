//! An HTTPS client for previews, which trusts only the previews' own root.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use http::header::HOST;
use http::{Request, StatusCode, Uri};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

pub(super) struct Visitor {
    edge: SocketAddr,
    tls: TlsConnector,
    url: Uri,
}

pub(super) struct Seen {
    pub(super) status: StatusCode,
    /// `Porthole-Error`, or nothing for an answer of the sandbox's.
    pub(super) error: String,
    pub(super) body: Bytes,
}

impl Visitor {
    pub(super) fn new(edge: SocketAddr, root: &str, url: &str) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(root.as_bytes())?)?;
        Ok(Self {
            edge,
            tls: Arc::new(porthole_runtime::tls::client_config(roots)).into(),
            url: url.parse()?,
        })
    }

    pub(super) async fn get(&self, token: Option<&str>) -> Result<Seen> {
        let authority = self.url.authority().context("the preview's URL has no host")?;
        let stream = TcpStream::connect(self.edge).await?;
        stream.set_nodelay(true)?;
        let stream = self.tls.connect(ServerName::try_from(authority.host().to_owned())?, stream).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);

        let request = Request::get("/").header(HOST, authority.as_str());
        let request = token
            .into_iter()
            .fold(request, |request, token| request.header(porthole_runtime::token::HEADER, token));
        let (head, body) = sender.send_request(request.body(Empty::<Bytes>::new())?).await?.into_parts();
        let error =
            head.headers.get(porthole_wire::ERROR_HEADER).map_or(Ok(""), |code| code.to_str())?.to_owned();
        Ok(Seen { status: head.status, error, body: body.collect().await?.to_bytes() })
    }
}
