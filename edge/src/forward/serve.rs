//! Accepts connections and speaks HTTP on them.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

use super::{Body, BoxError, MAX_HEAD_BYTES, Protocol};

/// For a request's head to arrive, and so also for how long an HTTP/1 connection may idle.
pub(crate) const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
pub(crate) const MAX_STREAMS: u32 = 256;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Waits out errors, such as a lack of descriptors, since each of them passes.
pub(crate) async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                let _ = stream.set_nodelay(true);
                return (stream, peer);
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Without TLS there is no ALPN, but HTTP/2 opens with a method of its own.
pub(crate) async fn sniff_protocol(stream: &TcpStream) -> Protocol {
    let mut start = [0; 4];
    let _ = stream.peek(&mut start).await;
    if &start == b"PRI " { Protocol::Http2 } else { Protocol::Http1 }
}

pub(crate) async fn serve<F>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    protocol: Protocol,
    answer: impl Fn(Request<Body>) -> F,
) where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let stream = TokioIo::new(stream);
    let has_asked = AtomicBool::new(false);
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        has_asked.store(true, Ordering::Relaxed);
        let response = answer(request.map(|body| body.map_err(BoxError::from).boxed_unsync()));
        async move { Ok::<_, Infallible>(response.await) }
    });
    let served = match protocol {
        Protocol::Http1 => {
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).preserve_header_case(true);
            server.max_buf_size(MAX_HEAD_BYTES).serve_connection(stream, service).with_upgrades().await
        }
        Protocol::Http2 => {
            let mut server = http2::Builder::new(TokioExecutor::new());
            server.timer(TokioTimer::new()).enable_connect_protocol().max_concurrent_streams(MAX_STREAMS);
            let mut connection =
                pin!(server.max_header_list_size(MAX_HEAD_BYTES as u32).serve_connection(stream, service));
            match tokio::time::timeout(HEAD_TIMEOUT, &mut connection).await {
                Ok(served) => served,
                Err(_) if has_asked.load(Ordering::Relaxed) => connection.await,
                Err(_) => Ok(()),
            }
        }
    };
    if let Err(error) = served {
        tracing::debug!(%error, "a connection ended badly");
    }
}
