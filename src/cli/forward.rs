//! `porthole forward`: tunnels local TCP connections to a sandbox's port, as HTTP upgrades at the edge.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use clap::Args;
use http::header::{CONNECTION, UPGRADE};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use porthole_api::client::Client;
use porthole_api::model::{Link, NewToken, Problem, RootCertificate, SystemStatus};
use porthole_config::{Name, Period, Port};
use porthole_runtime::tls;
use porthole_runtime::token::TCP_UPGRADE;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;

use super::context::Context;
use crate::edge_client::EdgeClient;

const TOKEN_TTL: Period = Period::Seconds(3600);
const RENEW_AFTER: Duration = Duration::from_secs(1800);
const MAX_PROBLEM_BYTES: usize = 16 * 1024;

#[derive(Args)]
pub(super) struct Forward {
    /// The sandbox, which a connection wakes
    name: Name,
    /// The sandbox's port
    port: Port,
    /// Where to listen: an address and port, or a port on 127.0.0.1. Port 0 picks a free port [default: the sandbox's port]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_listen_address)]
    listen: Option<SocketAddr>,
}

impl Forward {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let Self { name, port, listen } = self;
        let forwarder = Arc::new(Forwarder::new(context.client()?, name.clone(), port).await?);
        let address = listen.unwrap_or((Ipv4Addr::LOCALHOST, port.get()).into());
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
        let address = listener.local_addr()?;
        context.output.show(&serde_json::json!({ "listen": address }), |_| {
            format!("forwarding {address} to port {port} of {name}")
        })?;
        loop {
            let ((mut local, _), forwarder) = (listener.accept().await?, Arc::clone(&forwarder));
            tokio::spawn(async move {
                if let Err(error) = forwarder.forward(&mut local).await {
                    eprintln!("porthole: {error:#}");
                    // Reset the connection, since the local client would take a FIN for the server's clean close.
                    let _ = rustix::net::connect_unspec(&local);
                }
            });
        }
    }
}

struct Forwarder {
    client: Client,
    name: Name,
    port: Port,
    edge: EdgeClient,
    /// The cached preview link, and when its token was issued.
    link: Mutex<Option<(Arc<Link>, Instant)>>,
}

impl Forwarder {
    async fn new(client: Client, name: Name, port: Port) -> Result<Self> {
        let root: RootCertificate = client.call(Method::GET, "/v1/ca").await?;
        let status: SystemStatus = client.call(Method::GET, "/v1/status").await?;
        // On the edge's own machine, connect by address: preview names may not resolve there.
        let address = client.is_local().then_some(status.edge_address);
        let edge = EdgeClient::new(tls::roots_with(&[])?, &root.pem, address)?;
        let forwarder = Self { client, name, port, edge, link: Mutex::default() };
        forwarder.link().await.map(|_| forwarder)
    }

    async fn forward(&self, local: &mut TcpStream) -> Result<()> {
        let mut response = self.request_upgrade().await?;
        // The token has been revoked. The API key may still be valid, so retry once with a new token.
        if response.status() == StatusCode::UNAUTHORIZED {
            self.link.lock().await.take();
            response = self.request_upgrade().await?;
        }
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            let (status, body) =
                (response.status(), Limited::new(response.into_body(), MAX_PROBLEM_BYTES).collect().await);
            match body.ok().and_then(|body| serde_json::from_slice(&body.to_bytes()).ok()) {
                Some(Problem { title, detail, .. }) => bail!("{title}. {detail}"),
                None => bail!(
                    "the edge responded with {status}; does a proxy in front of the edge pass upgrades on?"
                ),
            }
        }
        local.set_nodelay(true)?;
        let mut tunnel = TokioIo::new(hyper::upgrade::on(response).await?);
        let copied = tokio::io::copy_bidirectional(local, &mut tunnel).await;
        copied.ok().context("a connection was reset").map(drop)
    }

    async fn request_upgrade(&self) -> Result<Response<Incoming>> {
        let link = self.link().await?;
        let request = Request::get("/").header(CONNECTION, "upgrade").header(UPGRADE, TCP_UPGRADE);
        self.edge.send(&link.url, Some(&link.token), request).await
    }

    async fn link(&self) -> Result<Arc<Link>> {
        let mut cached = self.link.lock().await;
        if let Some((link, _)) = cached.as_ref().filter(|(_, issued)| issued.elapsed() < RENEW_AFTER) {
            return Ok(Arc::clone(link));
        }
        let new = NewToken { ports: vec![self.port], ttl: Some(TOKEN_TTL), visitor: None };
        let link =
            self.client.send(Method::POST, &format!("/v1/sandboxes/{}/tokens", self.name), &new).await?;
        Ok(Arc::clone(&cached.insert((Arc::new(link), Instant::now())).0))
    }
}

fn parse_listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
    let address = port.map(|port| (Ipv4Addr::LOCALHOST, port).into());
    address.or_else(|_| text.parse()).map_err(|_| "expected an address such as 127.0.0.1:5432, or a port")
}
