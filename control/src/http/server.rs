//! Serves the API's connections, and drains them on a reload or at the end of the leadership.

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
use porthole_runtime::drain;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::connections::{Connection, Connections};
use super::listener::ApiListener;
use super::middleware::{Calls, Guards, SLOW_CALL};
use super::router;
use crate::leader::Leader;

/// The wait for a request's header, and so also the idle timeout of a connection.
const HEADER_TIMEOUT: Duration = Duration::from_secs(600);
/// While draining, a busy connection gets this long to be closed by `Connection: close` on a response, which cannot
/// race with a request. New clients wait meanwhile.
const CLOSE_GRACE: Duration = Duration::from_millis(300);

const SLOW_CALL_TIMEOUT: Duration = Duration::from_secs(420);

/// Serves the API for one term of leadership.
#[derive(Clone)]
pub(crate) struct Server {
    router: Router,
    calls: Calls,
    /// Cancelled when the leadership ends.
    closed: CancellationToken,
    connections: Connections,
}

impl Server {
    pub(crate) fn new(
        leader: &Arc<Leader>,
        listener: &ApiListener,
        more_routes: impl FnOnce(&Guards<'_>) -> Router,
    ) -> Self {
        let calls = Calls::default();
        let router = router::router(Arc::clone(leader), &calls, more_routes);
        Self { router, calls, closed: leader.queue.closed.clone(), connections: listener.connections.clone() }
    }

    /// Returns when the process is draining and no call can still need the store. `serve_members` is polled for as
    /// long as this accepts connections.
    pub(crate) async fn serve(
        &self,
        listener: &ApiListener,
        serve_members: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let (tcp, calls) = (listener.tcp()?, &self.calls);
        let accept = async move {
            loop {
                let (stream, client) = porthole_runtime::tcp::accept(&tcp).await;
                let (handshake, tracked) = (listener.handshake(stream), self.connections.admit(client.ip()));
                let (server, may_call) = (self.clone(), calls.all.token());
                tokio::spawn(drain::as_work(async move {
                    if let Some(stream) = tracked.serve(handshake).await.flatten() {
                        server.serve_connection(stream, tracked, may_call).await;
                    }
                }));
            }
        };
        let idle = async {
            drain::draining().await;
            calls.all.close();
            calls.slow.close();
            if timeout(2 * SLOW_CALL, calls.all.wait()).await.is_err() {
                let _ = timeout(SLOW_CALL_TIMEOUT, calls.slow.wait()).await;
            }
        };
        tokio::select! {
            () = accept => {}
            () = serve_members => {}
            () = idle => {}
        }
        calls.all.wait().await;
        Ok(())
    }

    /// Serves a connection that a standby relays. All of a standby's clients count against the standby's address.
    pub(crate) async fn serve_relayed(&self, stream: impl AsyncRead + AsyncWrite + Unpin, relay: IpAddr) {
        drain::as_work(self.serve_connection(stream, self.connections.admit(relay), self.calls.all.token()))
            .await;
    }

    async fn serve_connection(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        tracked: Connection,
        may_call: TaskTrackerToken,
    ) {
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
        let router = TowerToHyperService::new(self.router.clone());
        let route = service_fn(|mut request: http::Request<Incoming>| {
            request.extensions_mut().insert(tracked.clone());
            router.call(request)
        });
        let mut connection = pin!(server.serve_connection(TokioIo::new(stream), route));
        tokio::select! {
            biased;
            _ = tracked.serve(&mut connection) => return,
            () = async { drain::draining().await; sleep(CLOSE_GRACE).await } => {}
            () = self.closed.cancelled() => {}
        }
        connection.as_mut().graceful_shutdown();
        drop(may_call);
        tracked.serve(connection).await;
    }
}
