//! The API's connections, and how they end in a reload.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use porthole_wire::tenure;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::service::Service;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// And so also how long a connection may idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(600);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// In this time a busy connection is closed with an answer, which cannot cross a request. Newcomers wait it out.
const PARTING_GRACE: Duration = Duration::from_millis(300);

/// While a call has lasted this long, a retiring control goes on taking others, which would have to wait for it.
pub(crate) const SLOW_CALL: Duration = Duration::from_secs(1);
const LULL_PATIENCE: Duration = Duration::from_secs(420);

/// Returns when the process is retiring, and no call is left that could need the store.
pub(crate) async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, service: &Arc<Service>) {
    let router = crate::api::router(Arc::clone(service));
    let accept = async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    tokio::spawn(tenure::as_work(open(
                        stream,
                        tls.clone(),
                        router.clone(),
                        service.calls.token(),
                    )));
                }
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    };
    let lull = async {
        tenure::retirement().await;
        service.calls.close();
        service.slow_calls.close();
        if timeout(2 * SLOW_CALL, service.calls.wait()).await.is_err() {
            let _ = timeout(LULL_PATIENCE, service.slow_calls.wait()).await;
        }
    };
    tokio::select! {
        () = accept => {}
        () = lull => {}
    }
    service.calls.wait().await;
}

async fn open(stream: TcpStream, tls: Option<TlsAcceptor>, router: Router, may_call: TaskTrackerToken) {
    let Some(tls) = tls else { return converse(stream, router, may_call).await };
    if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await {
        converse(stream, router, may_call).await;
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router, may_call: TaskTrackerToken) {
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
    let mut connection =
        pin!(server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)));
    tokio::select! {
        biased;
        _ = &mut connection => {}
        () = async { tenure::retirement().await; sleep(PARTING_GRACE).await } => {
            connection.as_mut().graceful_shutdown();
            drop(may_call);
            let _ = connection.await;
        }
    }
}
