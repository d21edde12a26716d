//! Accepts connections on the edge's ports, and takes each through the PROXY header, admission control and the TLS
//! handshake.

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

use super::admission::HANDSHAKE_TIMEOUT;
use super::connection::VisitorConnection;
use super::http3::{self, QuicSocket};
use super::state::EdgeState;
use super::visitor_address::VisitorAddress;
use super::{handler, proxy_protocol, ssh};
use crate::proxy::{self, Body, Protocol, ReadGate, Socket};

/// How long a rejected connection stays open to receive its error response.
const REJECTION_TIMEOUT: Duration = Duration::from_secs(5);

/// The edge's listening sockets. The supervisor keeps them open across a restart or reload, so that visitors wait and
/// are not refused.
pub struct Listeners {
    pub https: net::TcpListener,
    pub http: net::TcpListener,
    pub ssh: net::TcpListener,
    pub quic: Option<QuicSocket>,
}

#[derive(Clone)]
enum Service {
    Https(TlsAcceptor),
    Http,
    Ssh,
}

impl Listeners {
    pub(super) fn serve(self, state: &Arc<EdgeState>) -> Result<()> {
        let config = tls::server_config(Arc::clone(&state.certificates) as _);
        let _on_a_worker = state.workers.next().enter();
        if let Some(socket) = self.quic {
            let endpoint = http3::endpoint(socket, config.clone())?;
            tokio::spawn(drain::as_work(http3::serve(endpoint, Arc::clone(state))));
        }
        let https = Service::Https(TlsAcceptor::from(Arc::new(config)));
        let services = [(self.https, https), (self.http, Service::Http), (self.ssh, Service::Ssh)];
        for (listener, service) in services {
            proxy::limit_unsent(&listener);
            let listener = TcpListener::from_std(listener)?;
            tokio::spawn(drain::until_draining(accept(listener, Arc::clone(state), service)));
        }
        Ok(())
    }
}

async fn accept(listener: TcpListener, state: Arc<EdgeState>, service: Service) {
    loop {
        let (stream, peer) = porthole_runtime::tcp::accept(&listener).await;
        let serve = |stream| serve_connection(stream, peer, Arc::clone(&state), service.clone());
        state.workers.serve(stream, serve);
    }
}

async fn serve_connection(
    mut stream: TcpStream,
    peer: SocketAddr,
    state: Arc<EdgeState>,
    service: Service,
) -> Option<()> {
    let mut address = peer.ip().to_canonical();
    if state.settings.proxy_protocol_from.iter().any(|balancer| balancer.contains(address)) {
        let source = timeout(HANDSHAKE_TIMEOUT, proxy_protocol::read_source(&mut stream)).await;
        address = source.ok()?.ok()?.unwrap_or(address);
    }
    let client = VisitorAddress { address, is_https: matches!(service, Service::Https(_)) };
    match (state.admission.check_new_client(&stream).and_then(|()| state.admission.admit(address)), service) {
        (Ok(_permit), Service::Ssh) => Box::pin(ssh::serve(stream, state)).await,
        (Ok(permit), service) => {
            let connection = VisitorConnection::new(state, client);
            let handle = |request| handler::handle(Arc::clone(&connection), request);
            let visitor = Socket::new(stream).with_permit(permit);
            proxy::with_client(visitor, |visitor| serve_http(visitor, service, handle)).await?
        }
        (Err(_), Service::Ssh) => {}
        (Err(failure), service) => {
            let _permit = state.admission.rejection_permit(&stream)?;
            let refuse = |request| ready(handler::refuse_connection(&state, &failure, &request));
            let serving = Box::pin(serve_http(Socket::new(stream), service, refuse));
            timeout(REJECTION_TIMEOUT, serving).await.ok()??
        }
    }
    Some(())
}

async fn serve_http<F>(stream: Socket, service: Service, handle: impl Fn(Request<Body>) -> F) -> Option<()>
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    if let Service::Https(tls) = service {
        let mut first = [0];
        timeout(HANDSHAKE_TIMEOUT, stream.peek(&mut first)).await.ok()?.ok()?;
        if first[0].is_ascii_uppercase() {
            let redirect = |request| ready(handler::redirect_on_https_port(request));
            return timeout(HANDSHAKE_TIMEOUT, Box::pin(proxy::serve(stream, Protocol::Http1, redirect)))
                .await
                .ok();
        }
        let stream = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await.ok()?.ok()?;
        let protocol = Protocol::negotiated(stream.get_ref().1.alpn_protocol());
        proxy::serve(ReadGate::new(stream), protocol, handle).await;
    } else {
        let protocol = timeout(HANDSHAKE_TIMEOUT, proxy::sniff_protocol(&stream)).await.ok()?;
        proxy::serve(stream, protocol, handle).await;
    }
    Some(())
}
