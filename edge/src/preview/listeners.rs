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

use super::visit::Client;
use super::{Shared, handler, http3, proxy_protocol, ssh};
use crate::forward::{self, Protocol, Socket};
use porthole_wire::tls;

const OPENING_TIMEOUT: Duration = Duration::from_secs(15);
const KEEPALIVE_AFTER: Duration = Duration::from_secs(120);
const BACKLOG: i32 = 4096;

pub(super) struct Listeners {
    https: net::TcpListener,
    http: net::TcpListener,
    ssh: net::TcpListener,
    quic: Option<net::UdpSocket>,
}

#[derive(Clone)]
enum Service {
    Https(TlsAcceptor),
    Http,
    Ssh,
}

impl Listeners {
    pub(super) fn bind(settings: &settings::Edge) -> Result<Self> {
        let (https, http) = (bind(settings.https, "https")?, bind(settings.http, "http")?);
        let quic = settings.http3.then(|| net::UdpSocket::bind(settings.https.0)).transpose().with_context(
            || {
                format!(
                    "cannot listen on {} over UDP; free that port, or set [edge] http3 = false",
                    settings.https
                )
            },
        )?;
        Ok(Self { https, http, ssh: bind(settings.ssh, "ssh")?, quic })
    }

    pub(super) fn serve(self, shared: &Arc<Shared>) -> Result<()> {
        let config = tls::server_config(Arc::clone(&shared.certificates) as _);
        let _on_a_worker = shared.workers.next().enter();
        if let Some(socket) = self.quic {
            tokio::spawn(http3::serve(http3::endpoint(socket, config.clone())?, Arc::clone(shared)));
        }
        let tls = TlsAcceptor::from(Arc::new(config));
        tokio::spawn(accept(TcpListener::from_std(self.https)?, Arc::clone(shared), Service::Https(tls)));
        tokio::spawn(accept(TcpListener::from_std(self.http)?, Arc::clone(shared), Service::Http));
        tokio::spawn(accept(TcpListener::from_std(self.ssh)?, Arc::clone(shared), Service::Ssh));
        Ok(())
    }
}

fn bind(Listen(address): Listen, key: &str) -> Result<net::TcpListener> {
    let listener = net::TcpListener::bind(address).with_context(|| {
        format!("cannot listen on {address}; free that port, or set [edge] {key} to another")
    })?;
    listener.set_nonblocking(true)?;
    rustix::net::listen(&listener, BACKLOG)?;
    // Each connection inherits these. Visitors who vanish must not hold theirs for ever.
    sockopt::set_tcp_nodelay(&listener, true)?;
    sockopt::set_socket_keepalive(&listener, true)?;
    sockopt::set_tcp_keepidle(&listener, KEEPALIVE_AFTER)?;
    Ok(listener)
}

async fn accept(listener: TcpListener, shared: Arc<Shared>, service: Service) {
    loop {
        let (stream, peer) = forward::accept(&listener).await;
        shared.workers.serve(stream, |stream| open(stream, peer, Arc::clone(&shared), service.clone()));
    }
}

async fn open(mut stream: TcpStream, peer: SocketAddr, shared: Arc<Shared>, service: Service) -> Option<()> {
    let mut address = peer.ip().to_canonical();
    if shared.settings.proxy_protocol_from.iter().any(|balancer| balancer.contains(address)) {
        address = timeout(OPENING_TIMEOUT, proxy_protocol::read_source(&mut stream))
            .await
            .ok()?
            .ok()?
            .unwrap_or(address);
    }
    let client = Client { address, is_https: matches!(service, Service::Https(_)) };
    match service {
        Service::Ssh => Box::pin(ssh::serve(stream, shared)).await,
        Service::Https(tls) => {
            let stream = timeout(OPENING_TIMEOUT, tls.accept(Socket::new(stream))).await.ok()?.ok()?;
            let protocol = Protocol::negotiated(stream.get_ref().1.alpn_protocol());
            serve(stream, protocol, shared, client).await;
        }
        Service::Http => {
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
