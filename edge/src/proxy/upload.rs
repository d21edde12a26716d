//! Ends an upload that its server does not read, once no client is waiting for the response. hyper would wait for
//! ever to write it, and the request would count against its sandbox's limits for as long.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};

use super::exchange::{Exchange, Part, UploadState};
use super::{Body, BoxError, interrupt};

/// A server may answer first and read afterwards. It is cut off after one to two such periods without reading.
const STALL_PERIOD: Duration = Duration::from_secs(5);

/// Reports the progress of a request's body to its exchange. `held` is dropped with the body.
pub(super) fn tracked(body: Body, exchange: &Arc<Exchange>, held: impl Send + Unpin + 'static) -> Body {
    exchange.set_upload(UploadState::WaitingForServer);
    Tracked { body, exchange: Arc::clone(exchange), is_registered: false, _held: held }.boxed_unsync()
}

/// Held for as long as a client waits for the response to a request that has a body, or reads that response.
pub(super) struct UploadGuard {
    pub(super) exchange: Arc<Exchange>,
    /// Whether other requests may be using the same connection.
    pub(super) is_shared: bool,
    /// Whether only the end of the connection can cancel the request, as before the response in HTTP/1.1.
    pub(super) cancels_by_disconnecting: bool,
}

impl Drop for UploadGuard {
    fn drop(&mut self) {
        if !self.exchange.has_upload_left() {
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
        if !exchange.has_upload_left() {
            return;
        } else if exchange.has_upload_stalled() {
            return if is_shared { exchange.interrupt(Part::Upload) } else { exchange.disconnect() };
        }
    }
}

struct Tracked<H> {
    body: Body,
    exchange: Arc<Exchange>,
    is_registered: bool,
    _held: H,
}

impl<H: Unpin> hyper::body::Body for Tracked<H> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        // After the inner poll, since a request that is sent again has the wrapper of its first attempt inside.
        if !std::mem::replace(&mut self.is_registered, true) {
            interrupt::register(&self.exchange, Part::Upload);
        }
        self.exchange.set_upload(match frame {
            Poll::Pending => UploadState::WaitingForClient,
            Poll::Ready(_) => UploadState::WaitingForServer,
        });
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<H> Drop for Tracked<H> {
    fn drop(&mut self) {
        self.exchange.set_upload(UploadState::Ended);
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::Weak;

    use futures_util::stream;
    use http::{Request, Response};
    use http_body_util::StreamBody;
    use hyper_util::rt::{TokioExecutor, TokioIo};

    use super::*;
    use crate::proxy::{self, Pool, Protocol, ResetHandle, UpstreamConnection};

    /// Answers at once with a body that never ends, and reads nothing.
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
            let (upstream, held) =
                (upstream.take().or_else(|| pool.take(&(), &request)).unwrap(), Arc::new(()));
            calls.push((pool.send((), upstream, request, &held).await.ok().unwrap(), Arc::downgrade(&held)));
        }
        let [(left, abandoned), (_waiting, wanted)] = calls.try_into().unwrap();
        drop(left);
        tokio::time::sleep(3 * STALL_PERIOD).await;
        assert_eq!([abandoned.strong_count(), wanted.strong_count()], [0, 1]);
    }
}
