//! Speaks HTTP on a connection.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use http::header::CONNECTION;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use porthole_wire::tenure;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::{Asked, Body, BoxError, MAX_HEAD_BYTES, Protocol, Resets, resets};

/// For a request's head to arrive, and so also for how long a connection may idle.
pub(crate) const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
pub(crate) const MAX_STREAMS: u32 = 256;
/// Many times a stream's own, or one upload that is held for a wake would stall all the others.
pub(crate) const CONNECTION_WINDOW: u32 = 32 << 20;
/// Enough for a distant visitor, and little enough that a guest's many streams cannot hold much.
const STREAM_WINDOW: u32 = 512 << 10;
/// A retiring process closes a connection with its next answer, since closing an idle one can cross a
/// request. It waits this long for that.
pub(crate) const PARTING_GRACE: Duration = Duration::from_secs(5);
/// What a stream's answer can get ahead of a client that does not read.
const STREAM_BUFFER: usize = 128 << 10;

/// Without TLS there is no ALPN, but HTTP/2 opens with a method of its own.
pub(crate) async fn sniff_protocol(stream: &TcpStream) -> Protocol {
    let mut start = [0; 4];
    let _ = stream.peek(&mut start).await;
    if &start == b"PRI " { Protocol::Http2 } else { Protocol::Http1 }
}

fn boxed(body: Incoming) -> Body {
    if body.is_end_stream() { super::empty() } else { body.map_err(BoxError::from).boxed_unsync() }
}

pub(crate) async fn serve<F>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    protocol: Protocol,
    answer: impl Fn(Request<Body>) -> F,
) where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let stream = TokioIo::new(stream);
    let (requests, resets) = (AtomicU64::new(0), Resets::new());
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        requests.fetch_add(1, Ordering::Relaxed);
        // hyper sees to this only for HTTP/1.1.
        let drops_body = protocol == Protocol::Http2 && request.method() == Method::HEAD;
        // Boxed, since hyper and the runtime would move all of it about.
        let response = Box::pin(answer(request.map(boxed)));
        let asked = (protocol == Protocol::Http2).then(|| resets.asked());
        async move {
            let mut response = response.await;
            asked.into_iter().for_each(Asked::answered);
            if tenure::is_retiring()
                && protocol == Protocol::Http1
                && response.status() != StatusCode::SWITCHING_PROTOCOLS
            {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response.map(|body| if drops_body { super::empty() } else { body }))
        }
    });
    let served = match protocol {
        Protocol::Http1 => {
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).preserve_header_case(true);
            let mut connection =
                pin!(server.max_buf_size(MAX_HEAD_BYTES).serve_connection(stream, service).with_upgrades());
            tokio::select! {
                biased;
                served = &mut connection => served,
                () = async { tenure::retirement().await; sleep(PARTING_GRACE).await } => {
                    connection.as_mut().graceful_shutdown();
                    connection.await
                }
            }
        }
        Protocol::Http2 => {
            let mut server = http2::Builder::new(TokioExecutor::new());
            server.timer(TokioTimer::new()).enable_connect_protocol().max_concurrent_streams(MAX_STREAMS);
            server
                .max_header_list_size(MAX_HEAD_BYTES as u32)
                .max_pending_accept_reset_streams(resets::AT_ONCE)
                .max_send_buf_size(STREAM_BUFFER)
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW);
            let mut connection = pin!(server.serve_connection(stream, service));
            let (mut requests_before, mut excess) = (0, pin!(resets.excess()));
            loop {
                tokio::select! {
                    biased;
                    served = timeout(HEAD_TIMEOUT, &mut connection) => if let Ok(served) = served {
                        break served;
                    },
                    () = &mut excess => break Ok(()),
                    () = tenure::retirement() => {
                        connection.as_mut().graceful_shutdown();
                        break connection.await;
                    }
                }
                match requests.load(Ordering::Relaxed) {
                    0 => break Ok(()),
                    // Streams that are open go on.
                    count if count == requests_before => connection.as_mut().graceful_shutdown(),
                    count => requests_before = count,
                }
            }
        }
    };
    if let Err(error) = served {
        tracing::debug!(%error, "a connection ended badly");
    }
}
