//! The edge's ports, and what happens on a connection before its first request.

use std::future::ready;
use std::net::{self, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use http::{Request, Response};
use porthole_runtime::{drain, tls};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::visit::Client;
use super::{Lane, Shared, handler, http3, proxy_protocol, ssh};
use crate::proxy::{self, Body, Protocol, Socket};

pub(super) const OPENING_TIMEOUT: Duration = Duration::from_secs(15);
/// For a visitor who is refused to hear why.
const EXCUSE_TIMEOUT: Duration = Duration::from_secs(5);

/// They outlast this process, so that visitors wait and are not refused while one edge follows another.
pub struct Listeners {
    pub https: net::TcpListener,
    pub http: net::TcpListener,
    pub ssh: net::TcpListener,
    pub quic: Option<Lane>,
}

#[derive(Clone)]
enum Service {
    Https(TlsAcceptor),
    Http,
    Ssh,
}

impl Listeners {
    pub(super) fn serve(self, shared: &Arc<Shared>) -> Result<()> {
        let config = tls::server_config(Arc::clone(&shared.certificates) as _);
        let _on_a_worker = shared.workers.next().enter();
        if let Some(lane) = self.quic {
            tokio::spawn(drain::as_work(http3::serve(
                http3::endpoint(lane, config.clone())?,
                Arc::clone(shared),
            )));
        }
        let tls = TlsAcceptor::from(Arc::new(config));
        for (listener, service) in
            [(self.https, Service::Https(tls)), (self.http, Service::Http), (self.ssh, Service::Ssh)]
        {
            proxy::limit_unsent(&listener);
            tokio::spawn(drain::until_draining(accept(
                TcpListener::from_std(listener)?,
                Arc::clone(shared),
                service,
            )));
        }
        Ok(())
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>, service: Service) {
    loop {
        let (stream, peer) = porthole_runtime::tcp::accept(&listener).await;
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
    match (shared.admission.check_newcomer(&stream).and_then(|()| shared.admission.admit(address)), service) {
        (Ok(_place), Service::Ssh) => Box::pin(ssh::serve(stream, shared)).await,
        (Ok(place), service) => {
            let answer = |request| handler::answer(Arc::clone(&shared), client, request);
            let visitor = Socket::new(stream).taking(place);
            proxy::with_client(visitor, |visitor| speak_http(visitor, service, answer)).await?
        }
        (Err(_), Service::Ssh) => {}
        (Err(failure), service) => {
            let _seat = shared.admission.excuse(&stream)?;
            let refuse = |request| ready(handler::refuse_connection(&shared, &failure, &request));
            timeout(EXCUSE_TIMEOUT, Box::pin(speak_http(Socket::new(stream), service, refuse)))
                .await
                .ok()??
        }
    }
    Some(())
}

async fn speak_http<F>(stream: Socket, service: Service, answer: impl Fn(Request<Body>) -> F) -> Option<()>
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    if let Service::Https(tls) = service {
        let stream = timeout(OPENING_TIMEOUT, tls.accept(stream)).await.ok()?.ok()?;
        let protocol = Protocol::negotiated(stream.get_ref().1.alpn_protocol());
        proxy::serve(stream, protocol, answer).await;
    } else {
        let protocol = timeout(OPENING_TIMEOUT, proxy::sniff_protocol(&stream)).await.ok()?;
        proxy::serve(stream, protocol, answer).await;
    }
    Some(())
}
