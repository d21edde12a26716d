//! `rig bare-proxy`: the least that a proxy on Porthole's libraries can do. It checks nothing and logs nothing.
//! Like nginx and Porthole, it keeps the case of header names.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use http::header::{ALT_SVC, AUTHORIZATION, HOST};
use http::{HeaderName, HeaderValue, Request, Response, Uri, Version};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{net, tls};

static TOKEN: HeaderName = HeaderName::from_static("x-porthole-token");
static FORWARDED: [(HeaderName, HeaderValue); 3] = [
    (HeaderName::from_static("x-forwarded-for"), HeaderValue::from_static("127.0.0.1")),
    (HeaderName::from_static("x-forwarded-host"), HeaderValue::from_static("localhost:3000")),
    (HeaderName::from_static("x-forwarded-proto"), HeaderValue::from_static("http")),
];
static HTTP3: HeaderValue = HeaderValue::from_static("h3=\":7002\"; ma=86400");

/// Terminate TLS, and forward each request with hyper.
#[derive(clap::Args)]
pub(crate) struct BareProxy {
    listen: SocketAddr,
    origin: SocketAddr,
    /// A certificate and its key.
    identity: PathBuf,
    /// The origin's name.
    host: String,
    /// Connect to the origin over TLS, with these roots.
    #[arg(long)]
    roots: Option<PathBuf>,
    /// The `Authorization` header to add.
    #[arg(long)]
    key: Option<HeaderValue>,
    /// Drop the token's header, and add the headers that the edge adds.
    #[arg(long)]
    preview_headers: bool,
}

struct Upstream {
    settings: BareProxy,
    host: HeaderValue,
    tls: Option<TlsConnector>,
    idle: Mutex<Vec<SendRequest<Incoming>>>,
}

impl BareProxy {
    pub(crate) async fn serve(self) -> Result<()> {
        let mut server = Arc::unwrap_or_clone(Arc::clone(tls::acceptor(&self.identity)?.config()));
        server.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
        let (listener, acceptor) = (net::listen(self.listen)?, TlsAcceptor::from(Arc::new(server)));
        let tls =
            self.roots.as_deref().map(|roots| tls::client(roots, "http/1.1")).transpose()?.map(Into::into);
        let upstream = Upstream { host: self.host.parse()?, tls, idle: Mutex::default(), settings: self };
        let upstream: &'static _ = Box::leak(Box::new(upstream));
        loop {
            let client = acceptor.accept(listener.accept().await?.0);
            tokio::spawn(async move {
                let (client, service) =
                    (TokioIo::new(client.await?), service_fn(|request| upstream.forward(request)));
                auto::Builder::new(TokioExecutor::new())
                    .preserve_header_case(true)
                    .serve_connection(client, service)
                    .await
            });
        }
    }
}

impl Upstream {
    async fn forward(&self, mut request: Request<Incoming>) -> Result<Response<Incoming>> {
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        *request.version_mut() = Version::HTTP_11;
        request.headers_mut().insert(HOST, self.host.clone());
        request.headers_mut().extend(self.settings.key.clone().map(|key| (AUTHORIZATION, key)));
        if self.settings.preview_headers {
            request.headers_mut().remove(&TOKEN);
            request.headers_mut().extend(FORWARDED.iter().cloned());
        }
        let mut sender = match self.take_idle() {
            Some(sender) => sender,
            None => Box::pin(self.connect()).await?,
        };
        let mut response = sender.send_request(request).await?;
        self.idle.lock().expect("nothing panics").push(sender);
        if self.settings.preview_headers {
            response.headers_mut().insert(ALT_SVC, HTTP3.clone());
        }
        Ok(response)
    }

    fn take_idle(&self) -> Option<SendRequest<Incoming>> {
        let mut idle = self.idle.lock().expect("nothing panics");
        idle.iter().rposition(SendRequest::is_ready).map(|position| idle.swap_remove(position))
    }

    async fn connect(&self) -> Result<SendRequest<Incoming>> {
        let stream = net::connect(self.settings.origin).await?;
        match &self.tls {
            Some(tls) => handshake(tls.connect(self.settings.host.clone().try_into()?, stream).await?).await,
            None => handshake(stream).await,
        }
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<SendRequest<Incoming>> {
    let (sender, connection) =
        http1::Builder::new().preserve_header_case(true).handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}
