//! Speaks HTTP on a connection.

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

use super::go_away::GoAway;
use super::http1_client::{Http1Client, ResponseState};
use super::interrupt::{Executor, interruptible};
use super::socket::client_cord;
use super::{Body, BoxError, MAX_HEAD_BYTES, Protocol, Resets, Socket, Watched, resets};

/// For a request's head to arrive, and so also for how long a connection may idle.
pub(crate) const HEAD_TIMEOUT: Duration = Duration::from_secs(75);
pub(crate) const MAX_STREAMS: u32 = 256;
/// Many times a stream's own, or one upload that is held for a wake would stall all the others.
pub(crate) const CONNECTION_WINDOW: u32 = 32 << 20;
/// Enough for a distant visitor, and little enough that a guest's many streams cannot hold much.
pub(super) const STREAM_WINDOW: u32 = 512 << 10;
/// A retiring process closes a connection with its next answer, since closing an idle one can cross a
/// request. It waits this long for that.
pub(crate) const PARTING_GRACE: Duration = Duration::from_secs(5);
/// For the requests that an HTTP/2 client has queued when it is told to go away.
const GO_AWAY_GRACE: Duration = Duration::from_secs(2);
/// What a stream's answer can get ahead of a client that does not read.
const STREAM_BUFFER: usize = 128 << 10;

/// Of an HTTP/2 connection. Each request holds it until its answer has ended.
#[derive(Default)]
struct Streams {
    /// A tunnel outlives its answer, unseen from here.
    has_tunnelled: AtomicBool,
}

impl Streams {
    fn are_over(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1 && !self.has_tunnelled.load(Ordering::Relaxed)
    }
}

/// Without TLS there is no ALPN, but HTTP/2 opens with a method of its own.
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
    answer: impl Fn(Request<Body>) -> F,
) where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    // Boxed, since hyper and the runtime would move all of it about.
    let answer = move |request: Request<Incoming>| Box::pin(answer(request.map(boxed)));
    let served = match protocol {
        Protocol::Http1 => serve_http1(stream, answer).await,
        Protocol::Http2 => serve_http2(stream, answer).await,
    };
    if let Err(error) = served {
        tracing::debug!(%error, "a connection ended badly");
    }
}

async fn serve_http1<F: Future<Output = Response<Body>>>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    answer: impl Fn(Request<Incoming>) -> F,
) -> hyper::Result<()> {
    let socket = client_cord();
    let state = &ResponseState::new(socket.clone());
    let stream = TokioIo::new(Http1Client::new(stream, Arc::clone(state)));
    let service = service_fn(move |request: Request<Incoming>| {
        let (has_chunks, response) = (request.version() != Version::HTTP_10, answer(request));
        state.set_due(true);
        async move {
            let mut response = response.await;
            state.set_due(false);
            if !has_chunks
                && !response.headers().contains_key(CONTENT_LENGTH)
                && response.body().size_hint().exact().is_none()
            {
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
            () = async { drain::draining().await; sleep(PARTING_GRACE).await } => {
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
    answer: impl Fn(Request<Incoming>) -> F,
) -> hyper::Result<()>
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let (requests, resets) = (AtomicU64::new(0), Resets::new());
    let (streams, goes_away) = (Arc::new(Streams::default()), Arc::new(AtomicBool::new(false)));
    let stream = TokioIo::new(GoAway::new(stream, Arc::clone(&goes_away)));
    let service = service_fn(|request: Request<Incoming>| {
        requests.fetch_add(1, Ordering::Relaxed);
        // Not before a request, since a client may fail the one that it is about to send.
        if drain::is_draining() {
            goes_away.store(true, Ordering::Relaxed);
        }
        // hyper sees to this only for HTTP/1.1.
        let drops_body = request.method() == Method::HEAD;
        let is_connect = request.method() == Method::CONNECT;
        let (response, asked, open) = (answer(request), resets.asked(), Arc::clone(&streams));
        async move {
            let response = response.await;
            if is_connect && response.status().is_success() {
                open.has_tunnelled.store(true, Ordering::Relaxed);
            }
            asked.answered();
            let keep_open = move || {
                let _open = &open;
            };
            Ok::<_, Infallible>(
                response.map(|body| Watched(if drops_body { super::empty() } else { body }, keep_open)),
            )
        }
    });
    let mut server = http2::Builder::new(Executor);
    server.timer(TokioTimer::new()).enable_connect_protocol().max_concurrent_streams(MAX_STREAMS);
    server
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .max_pending_accept_reset_streams(resets::AT_ONCE)
        .max_send_buf_size(STREAM_BUFFER)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW);
    let mut connection = pin!(server.serve_connection(stream, service));
    let (mut requests_before, mut was_idle, mut excess) = (0, false, pin!(resets.excess()));
    loop {
        tokio::select! {
            biased;
            served = timeout(HEAD_TIMEOUT, &mut connection) => if let Ok(served) = served {
                return served;
            },
            () = &mut excess => return Ok(()),
            () = drain::draining() => break,
        }
        match requests.load(Ordering::Relaxed) {
            0 => return Ok(()),
            count if count != requests_before => (requests_before, was_idle) = (count, false),
            // A graceful end waits for the client's consent, which a silent one never gives.
            _ if was_idle => return Ok(()),
            _ => {
                was_idle = streams.are_over();
                connection.as_mut().graceful_shutdown();
            }
        }
    }
    for grace in [PARTING_GRACE, GO_AWAY_GRACE] {
        if let Ok(served) = timeout(grace, &mut connection).await {
            return served;
        }
        goes_away.store(true, Ordering::Relaxed);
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

    /// By a clock that is paused.
    async fn is_closed_within(periods: u32, protocol: Protocol, said: &[u8], body: fn() -> Body) -> bool {
        let (mut client, server) = duplex(1 << 16);
        client.write_all(said).await.unwrap();
        let served = serve(server, protocol, |_| async move { Response::new(body()) });
        timeout(HEAD_TIMEOUT * periods + Duration::from_secs(1), served).await.is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_falls_silent_is_closed_unless_it_is_being_answered() {
        let (empty, asked) = (crate::proxy::empty, [OPENING, GET].concat());
        assert!(is_closed_within(1, Protocol::Http1, b"GET / HTTP/1.1\r\n", empty).await);
        assert!(is_closed_within(1, Protocol::Http2, &asked[..asked.len() - 1], empty).await);
        assert!(is_closed_within(3, Protocol::Http2, &asked, empty).await);

        let endless = || StreamBody::new(stream::pending()).boxed_unsync();
        assert!(!is_closed_within(9, Protocol::Http1, b"GET / HTTP/1.1\r\n\r\n", endless).await);
        assert!(!is_closed_within(9, Protocol::Http2, &asked, endless).await);
    }
}
