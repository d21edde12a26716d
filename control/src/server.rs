//! The API's connections, and how they end in a reload or with the office.

use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use porthole_config::settings::Api;
use porthole_runtime::{StateDir, drain};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::connections::{Connection, Connections};
use crate::identity::Identity;
use crate::service::Service;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// And so also how long a connection may idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(600);
/// In this time a busy connection is closed with an answer, which cannot cross a request. Newcomers wait it out.
const PARTING_GRACE: Duration = Duration::from_millis(300);

/// While a call has lasted this long, a retiring control goes on taking others, which would have to wait for it.
pub(crate) const SLOW_CALL: Duration = Duration::from_secs(1);
const LULL_TIMEOUT: Duration = Duration::from_secs(420);

/// The API's port and its TLS, in office or not.
pub(crate) struct Entrance {
    listener: std::net::TcpListener,
    pub(crate) identity: Arc<Identity>,
    pub(crate) connections: Connections,
}

/// Answers the API for one term of office.
#[derive(Clone)]
pub(crate) struct Server {
    router: Router,
    service: Arc<Service>,
    connections: Connections,
}

impl Entrance {
    /// Reads the operator's certificate, while the process is still allowed to.
    pub(crate) fn new(listener: std::net::TcpListener, settings: &Api, state: &StateDir) -> io::Result<Self> {
        Ok(Self {
            listener,
            identity: Identity::new(settings, state)?.into(),
            connections: Connections::new(),
        })
    }

    pub(crate) fn listener(&self) -> io::Result<TcpListener> {
        TcpListener::from_std(self.listener.try_clone()?)
    }

    pub(crate) fn open(
        &self,
        stream: TcpStream,
    ) -> impl Future<Output = Option<Either<TcpStream, TlsStream<TcpStream>>>> + use<> {
        let identity = Arc::clone(&self.identity);
        let open = async move {
            if !identity.has_tls() {
                return Some(Either::Left(stream));
            }
            identity.accept(stream).await.map(Either::Right)
        };
        async { timeout(HANDSHAKE_TIMEOUT, open).await.ok()? }
    }
}

impl Server {
    pub(crate) fn new(service: &Arc<Service>, entrance: &Entrance) -> Self {
        Self {
            router: crate::api::router(Arc::clone(service)),
            service: Arc::clone(service),
            connections: entrance.connections.clone(),
        }
    }

    /// Returns when the process is retiring, and no call is left that could need the store. `others` brings further
    /// connections for as long as this takes any.
    pub(crate) async fn serve(
        &self,
        entrance: &Entrance,
        others: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let (listener, service) = (entrance.listener()?, &self.service);
        let accept = async move {
            loop {
                let (stream, client) = porthole_runtime::tcp::accept(&listener).await;
                let (opening, place) = (entrance.open(stream), self.connections.admit(client.ip()));
                let (server, may_call) = (self.clone(), service.calls.token());
                tokio::spawn(drain::as_work(async move {
                    if let Some(stream) = place.serve(opening).await.flatten() {
                        server.answer(stream, place, may_call).await;
                    }
                }));
            }
        };
        let idle = async {
            drain::draining().await;
            service.calls.close();
            service.slow_calls.close();
            if timeout(2 * SLOW_CALL, service.calls.wait()).await.is_err() {
                let _ = timeout(LULL_TIMEOUT, service.slow_calls.wait()).await;
            }
        };
        tokio::select! {
            () = accept => {}
            () = others => {}
            () = idle => {}
        }
        service.calls.wait().await;
        Ok(())
    }

    /// For a connection that another control relays. Its clients all count as that control's address.
    pub(crate) async fn converse(&self, stream: impl AsyncRead + AsyncWrite + Unpin, relay: IpAddr) {
        drain::as_work(self.answer(stream, self.connections.admit(relay), self.service.calls.token())).await;
    }

    async fn answer(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        place: Connection,
        may_call: TaskTrackerToken,
    ) {
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
        let router = TowerToHyperService::new(self.router.clone());
        let route = service_fn(|mut request: http::Request<Incoming>| {
            request.extensions_mut().insert(place.clone());
            router.call(request)
        });
        let mut connection = pin!(server.serve_connection(TokioIo::new(stream), route));
        tokio::select! {
            biased;
            _ = place.serve(&mut connection) => return,
            () = async { drain::draining().await; sleep(PARTING_GRACE).await } => {}
            () = self.service.released.cancelled() => {}
        }
        connection.as_mut().graceful_shutdown();
        drop(may_call);
        place.serve(connection).await;
    }
}
