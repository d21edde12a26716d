//! `porthole forward`

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use bytes::Bytes;
use clap::Args;
use http::header::{CONNECTION, HOST, UPGRADE};
use http::{Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use porthole_api::client::Client;
use porthole_api::model::{Link, NewToken, Problem, RootCertificate, SystemStatus};
use porthole_config::{Name, Period, Port};
use porthole_runtime::tls;
use porthole_runtime::token::TCP_UPGRADE;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;

use super::Context;

const TOKEN_TTL: Period = Period::Seconds(3600);
const RENEW_AFTER: Duration = Duration::from_secs(1800);
const MAX_PROBLEM_BYTES: usize = 16 * 1024;

#[derive(Args)]
pub(super) struct Forward {
    /// The sandbox; a connection wakes it
    name: Name,
    port: Port,
    /// An address and port, or a port of 127.0.0.1; 0 picks a free one [default: the same port]
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    listen: Option<SocketAddr>,
}

impl Forward {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let Self { name, port, listen } = self;
        let tunnels = Arc::new(Tunnels::prepare(context.client()?, name.clone(), port).await?);
        let address = listen.unwrap_or((Ipv4Addr::LOCALHOST, port.get()).into());
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
        let address = listener.local_addr()?;
        context.output.show(&serde_json::json!({ "listen": address }), |_| {
            format!("{address} leads to port {port} of {name}")
        })?;
        loop {
            let ((mut local, _), tunnels) = (listener.accept().await?, Arc::clone(&tunnels));
            tokio::spawn(async move {
                if let Err(error) = tunnels.carry(&mut local).await {
                    eprintln!("porthole: {error:#}");
                    // A plain close would pass for the server's own.
                    let _ = rustix::net::connect_unspec(&local);
                }
            });
        }
    }
}

struct Tunnels {
    client: Client,
    name: Name,
    port: Port,
    tls: TlsConnector,
    /// On the edge's own machine, previews' names need not resolve.
    edge: Option<SocketAddr>,
    /// With the time at which it was made.
    link: Mutex<Option<(Arc<Link>, Instant)>>,
}

impl Tunnels {
    async fn prepare(client: Client, name: Name, port: Port) -> Result<Self> {
        let root: RootCertificate = client.call(Method::GET, "/v1/ca").await?;
        let status: SystemStatus = client.call(Method::GET, "/v1/status").await?;
        let mut roots = tls::roots_with(&[])?;
        roots.add(CertificateDer::from_pem_slice(root.pem.as_bytes())?)?;
        let (tls, edge) =
            (Arc::new(tls::client_config(roots)).into(), client.is_local().then_some(status.edge_address));
        let tunnels = Self { client, name, port, tls, edge, link: Mutex::default() };
        tunnels.link().await.map(drop).map(|()| tunnels)
    }

    async fn carry(&self, local: &mut TcpStream) -> Result<()> {
        let mut answer = self.ask().await?;
        // It has been revoked, which does not concern whoever holds the API key.
        if answer.status() == StatusCode::UNAUTHORIZED {
            self.link.lock().await.take();
            answer = self.ask().await?;
        }
        if answer.status() != StatusCode::SWITCHING_PROTOCOLS {
            let (status, body) =
                (answer.status(), Limited::new(answer.into_body(), MAX_PROBLEM_BYTES).collect().await);
            match body.ok().and_then(|body| serde_json::from_slice(&body.to_bytes()).ok()) {
                Some(Problem { title, detail, .. }) => bail!("{title}. {detail}"),
                None => bail!("the edge answered {status}; does a proxy in front of it pass upgrades on?"),
            }
        }
        local.set_nodelay(true)?;
        let mut tunnel = TokioIo::new(hyper::upgrade::on(answer).await?);
        tokio::io::copy_bidirectional(local, &mut tunnel).await.ok().context("a connection was cut").map(drop)
    }

    async fn ask(&self) -> Result<Response<Incoming>> {
        let link = self.link().await?;
        let url: Uri = link.url.parse()?;
        let authority = url.authority().context("the preview's URL has no host")?;
        let stream = match self.edge {
            Some(address) => TcpStream::connect(address).await,
            None => TcpStream::connect((authority.host(), authority.port_u16().unwrap_or(443))).await,
        };
        let stream = stream.with_context(|| format!("cannot reach the edge at {authority}"))?;
        stream.set_nodelay(true)?;
        let stream = self.tls.connect(authority.host().to_owned().try_into()?, stream).await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        let request = Request::get("/")
            .header(HOST, authority.as_str())
            .header(porthole_runtime::token::HEADER, &link.token);
        let request =
            request.header(CONNECTION, "upgrade").header(UPGRADE, TCP_UPGRADE).body(Empty::<Bytes>::new())?;
        Ok(sender.send_request(request).await?)
    }

    async fn link(&self) -> Result<Arc<Link>> {
        let mut kept = self.link.lock().await;
        if let Some((link, _)) = kept.as_ref().filter(|(_, made)| made.elapsed() < RENEW_AFTER) {
            return Ok(Arc::clone(link));
        }
        let new = NewToken { ports: vec![self.port], ttl: Some(TOKEN_TTL), visitor: None };
        let link =
            self.client.send(Method::POST, &format!("/v1/sandboxes/{}/tokens", self.name), &new).await?;
        Ok(Arc::clone(&kept.insert((Arc::new(link), Instant::now())).0))
    }
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = text
        .strip_prefix("localhost:")
        .unwrap_or(text)
        .parse::<u16>()
        .map(|port| (Ipv4Addr::LOCALHOST, port).into());
    port.or_else(|_| text.parse()).map_err(|_| "write it as 127.0.0.1:5432, or as a port")
}
