//! Serves HTTP/1.1 or HTTP/2 on a client's connection, with timeouts and a graceful shutdown when the process drains.

mod go_away;
mod http1_probe;
pub(super) mod rapid_reset;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use http::header::{CONNECTION, CONTENT_LENGTH};
use http::{HeaderValue, Method, Request, Response, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use porthole_runtime::drain;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep, timeout};

use self::go_away::GoAway;
use self::http1_probe::{ProbingStream, ResponseState};
use self::rapid_reset::{MAX_PENDING_RESETS, ResetLimiter};
use super::body::ObservedBody;
use super::interrupt::{Executor, interruptible};
use super::protocol::{MAX_HEAD_BYTES, Protocol, STREAM_WINDOW};
use super::socket::{Socket, client_reset_handle};
use super::{Body, BoxError};

/// How long a request's head may take to arrive, and therefore how long a connection may be idle.
pub(crate) const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
pub(crate) const MAX_STREAMS: u32 = 256;
/// The flow-control window of a connection. It is many times a stream's window, so that an upload that waits for a
/// sandbox to wake does not stall the other streams.
pub(crate) const CONNECTION_WINDOW: u32 = 32 << 20;
/// How long a draining process waits for a connection's next request. Closing after a response is safe, whereas
/// closing an idle connection can race a request.
pub(crate) const DRAIN_GRACE: Duration = Duration::from_secs(5);
/// How long an HTTP/2 client has, after the first GOAWAY, to send the requests that it has queued.
const GO_AWAY_GRACE: Duration = Duration::from_secs(2);
/// How much of one stream's response is buffered for a client that does not read.
const STREAM_BUFFER: usize = 128 << 10;

/// Counts the open streams of an HTTP/2 connection: each request holds an `Arc` until its response has ended.
#[derive(Default)]
struct OpenStreams {
    /// Whether a CONNECT has succeeded. Its stream outlives the response and cannot be counted, so the connection
    /// never counts as idle again.
    has_tunnelled: AtomicBool,
}

impl OpenStreams {
    fn are_all_closed(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1 && !self.has_tunnelled.load(Ordering::Relaxed)
    }
}

/// Detects HTTP/2 by its connection preface, for cleartext connections, which have no ALPN.
pub(crate) async fn sniff_protocol(stream: &Socket) -> Protocol {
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
    handler: impl Fn(Request<Body>) -> F,
) where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    // The handler's future is large, and hyper and tokio would copy it several times if it were not boxed.
    let handler = move |request: Request<Incoming>| Box::pin(handler(request.map(boxed)));
    let served = match protocol {
        Protocol::Http1 => serve_http1(stream, handler).await,
        Protocol::Http2 => serve_http2(stream, handler).await,
    };
    if let Err(error) = served {
        tracing::debug!(%error, "a connection ended with an error");
    }
}

async fn serve_http1<F: Future<Output = Response<Body>>>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    handler: impl Fn(Request<Incoming>) -> F,
) -> hyper::Result<()> {
    let socket = client_reset_handle();
    let state = &ResponseState::new(socket.clone());
    let stream = TokioIo::new(ProbingStream::new(stream, Arc::clone(state)));
    let service = service_fn(move |request: Request<Incoming>| {
        let (supports_chunked, response) = (request.version() != Version::HTTP_10, handler(request));
        state.set_due(true);
        async move {
            let mut response = response.await;
            state.set_due(false);
            let lacks_length = || !response.headers().contains_key(CONTENT_LENGTH);
            if !supports_chunked && lacks_length() && response.body().size_hint().exact().is_none() {
                state.end_with_connection();
            }
            if drain::is_draining() && response.status() != StatusCode::SWITCHING_PROTOCOLS {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        }
    });
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).preserve_header_case(true);
    let mut connection =
        pin!(server.max_buf_size(MAX_HEAD_BYTES).serve_connection(stream, service).with_upgrades());
    let served = interruptible(async {
        tokio::select! {
            biased;
            served = &mut connection => served,
            () = async { drain::draining().await; sleep(DRAIN_GRACE).await } => {
                connection.as_mut().graceful_shutdown();
                connection.as_mut().await
            }
        }
    });
    served.await.unwrap_or_else(|| {
        socket.reset();
        Ok(())
    })
}

async fn serve_http2<F>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    handler: impl Fn(Request<Incoming>) -> F,
) -> hyper::Result<()>
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let (requests, resets) = (AtomicU64::new(0), ResetLimiter::new());
    let (streams, is_go_away_due) = (Arc::new(OpenStreams::default()), Arc::new(AtomicBool::new(false)));
    let stream = TokioIo::new(GoAway::new(stream, Arc::clone(&is_go_away_due)));
    let service = service_fn(|request: Request<Incoming>| {
        requests.fetch_add(1, Ordering::Relaxed);
        // Send GOAWAY only after a request has arrived: an idle client may fail the request that it is about to send.
        if drain::is_draining() {
            is_go_away_due.store(true, Ordering::Relaxed);
        }
        // hyper drops the body of a response to HEAD only in HTTP/1.1.
        let drops_body = request.method() == Method::HEAD;
        let is_connect = request.method() == Method::CONNECT;
        let (response, pending, open) = (handler(request), resets.track_stream(), Arc::clone(&streams));
        async move {
            let response = response.await;
            if is_connect && response.status().is_success() {
                open.has_tunnelled.store(true, Ordering::Relaxed);
            }
            pending.mark_responded();
            let keep_open = move || {
                let _open = &open;
            };
            let response = if drops_body { response.map(|_| super::empty()) } else { response };
            Ok::<_, Infallible>(response.map(|body| ObservedBody(body, keep_open)))
        }
    });
    let mut server = http2::Builder::new(Executor);
    server.timer(TokioTimer::new()).enable_connect_protocol().max_concurrent_streams(MAX_STREAMS);
    server
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .max_pending_accept_reset_streams(MAX_PENDING_RESETS)
        .max_send_buf_size(STREAM_BUFFER)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW);
    let mut connection = pin!(server.serve_connection(stream, service));
    let (mut requests_before, mut was_idle, mut exceeded) = (0, false, pin!(resets.exceeded()));
    loop {
        tokio::select! {
            biased;
            served = timeout(HEAD_TIMEOUT, &mut connection) => if let Ok(served) = served {
                return served;
            },
            () = &mut exceeded => return Ok(()),
            () = drain::draining() => break,
        }
        match requests.load(Ordering::Relaxed) {
            0 => return Ok(()),
            count if count != requests_before => (requests_before, was_idle) = (count, false),
            // A graceful shutdown waits for the client's acknowledgement, which a silent client never sends.
            _ if was_idle => return Ok(()),
            _ => {
                was_idle = streams.are_all_closed();
                connection.as_mut().graceful_shutdown();
            }
        }
    }
    for grace in [DRAIN_GRACE, GO_AWAY_GRACE] {
        if let Ok(served) = timeout(grace, &mut connection).await {
            return served;
        }
        is_go_away_due.store(true, Ordering::Relaxed);
    }
    connection.as_mut().graceful_shutdown();
    connection.await
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use http_body_util::StreamBody;
    use tokio::io::{AsyncWriteExt, duplex};

    use super::*;

    const OPENING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    /// The head of `GET /`, on stream 1.
    const GET: &[u8] = b"\0\0\x06\x01\x05\0\0\0\x01\x82\x86\x84\x01\x01a";

    /// Whether the server closes the connection within `periods` head timeouts. Needs tokio's paused clock.
    async fn is_closed_within(periods: u32, protocol: Protocol, sent: &[u8], body: fn() -> Body) -> bool {
        let (mut client, server) = duplex(1 << 16);
        client.write_all(sent).await.unwrap();
        let served = serve(server, protocol, |_| async move { Response::new(body()) });
        timeout(HEAD_TIMEOUT * periods + Duration::from_secs(1), served).await.is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_client_is_closed_unless_a_response_is_in_progress() {
        let (empty, request) = (crate::proxy::empty, [OPENING, GET].concat());
        assert!(is_closed_within(1, Protocol::Http1, b"GET / HTTP/1.1\r\n", empty).await);
        assert!(is_closed_within(1, Protocol::Http2, &request[..request.len() - 1], empty).await);
        assert!(is_closed_within(3, Protocol::Http2, &request, empty).await);

        let endless = || StreamBody::new(stream::pending()).boxed_unsync();
        assert!(!is_closed_within(9, Protocol::Http1, b"GET / HTTP/1.1\r\n\r\n", endless).await);
        assert!(!is_closed_within(9, Protocol::Http2, &request, endless).await);
    }
}
