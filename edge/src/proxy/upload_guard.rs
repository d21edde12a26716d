//! Aborts an upload that the server has stopped reading, once no client is waiting for the response. Otherwise hyper
//! would wait for ever to write the body, and the request would keep counting against its sandbox's limits.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use http_body_util::BodyExt;

use super::body::{ObservedBody, Observer, PolledFrame};
use super::exchange::{Exchange, Part, UploadState};
use super::{Body, interrupt};

/// A server may respond first and read the body afterwards, so an upload is aborted only after one to two of these
/// periods without progress.
const STALL_PERIOD: Duration = Duration::from_secs(5);

/// Reports the progress of a request's body to its exchange. `held` is dropped with the body.
pub(super) fn tracked(body: Body, exchange: &Arc<Exchange>, held: impl Send + Unpin + 'static) -> Body {
    exchange.set_upload(UploadState::WaitingForServer);
    let tracker = Tracker { exchange: Arc::clone(exchange), is_registered: false, _held: held };
    ObservedBody(body, tracker).boxed_unsync()
}

/// Held while a client waits for, or reads, the response to a request with a body. Dropping the guard aborts an
/// unfinished upload, at once or when the upload stalls.
pub(super) struct UploadGuard {
    pub(super) exchange: Arc<Exchange>,
    /// Whether other requests may be using the same connection.
    pub(super) is_shared: bool,
    /// Whether closing the connection is the only way to cancel the request, as in HTTP/1.1 before the response has
    /// begun.
    pub(super) cancels_by_disconnecting: bool,
}

impl Drop for UploadGuard {
    fn drop(&mut self) {
        if !self.exchange.has_pending_upload() {
            return;
        }
        if self.cancels_by_disconnecting {
            self.exchange.disconnect();
        } else {
            tokio::spawn(end_when_stalled(Arc::clone(&self.exchange), self.is_shared));
        }
    }
}

async fn end_when_stalled(exchange: Arc<Exchange>, is_shared: bool) {
    loop {
        tokio::time::sleep(STALL_PERIOD).await;
        if !exchange.has_pending_upload() {
            return;
        } else if exchange.has_upload_stalled() {
            return if is_shared { exchange.interrupt(Part::Upload) } else { exchange.disconnect() };
        }
    }
}

struct Tracker<H> {
    exchange: Arc<Exchange>,
    is_registered: bool,
    _held: H,
}

impl<H: Unpin> Observer for Tracker<H> {
    fn on_poll(&mut self, frame: &PolledFrame) {
        // Register after the body's poll: a retried request wraps the tracked body of its first attempt, and the last
        // registration wins.
        if !std::mem::replace(&mut self.is_registered, true) {
            interrupt::register(&self.exchange, Part::Upload);
        }
        self.exchange.set_upload(match frame {
            Poll::Pending => UploadState::WaitingForClient,
            Poll::Ready(_) => UploadState::WaitingForServer,
        });
    }

    fn on_drop(&mut self, _: &mut Body) {
        self.exchange.set_upload(UploadState::Ended);
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::Weak;

    use bytes::Bytes;
    use futures_util::stream;
    use http::{Request, Response};
    use http_body_util::StreamBody;
    use hyper::body::Frame;
    use hyper_util::rt::{TokioExecutor, TokioIo};

    use super::*;
    use crate::proxy::{self, BoxError, Pool, Protocol, ResetHandle, UpstreamConnection};

    /// The server responds at once with an endless body, and never reads the request's body.
    async fn connect_to_http2_server() -> UpstreamConnection {
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let service = hyper::service::service_fn(async |request: Request<_>| {
            let endless = StreamBody::new(stream::pending::<Result<Frame<Bytes>, BoxError>>());
            Ok::<_, Infallible>(Response::new(proxy::body_with_guard(endless, request)))
        });
        let mut server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        server.initial_stream_window_size(1 << 16);
        tokio::spawn(server.serve_connection(TokioIo::new(theirs), service));
        UpstreamConnection::handshake(ours, ResetHandle::Socket(Weak::new()), Protocol::Http2, ())
            .await
            .unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_upload_on_a_shared_connection_ends_alone_once_its_client_has_left() {
        let (pool, mut upstream) = (Pool::default(), Some(connect_to_http2_server().await));
        let mut calls = Vec::new();
        for _ in 0..2 {
            let chunks = stream::repeat_with(|| Ok(Frame::data(Bytes::from_static(&[0; 4096]))));
            let request = Request::post("http://app/").body(StreamBody::new(chunks).boxed_unsync()).unwrap();
            let (upstream, held) = (
                upstream.take().or_else(|| pool.take(&(), proxy::is_retryable(&request))).unwrap(),
                Arc::new(()),
            );
            calls.push((pool.send((), upstream, request, &held).await.ok().unwrap(), Arc::downgrade(&held)));
        }
        let [(left, abandoned), (_waiting, wanted)] = calls.try_into().unwrap();
        drop(left);
        tokio::time::sleep(3 * STALL_PERIOD).await;
        assert_eq!([abandoned.strong_count(), wanted.strong_count()], [0, 1]);
    }
}
