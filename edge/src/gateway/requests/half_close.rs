//! Lets a client such as `nc`, which half-closes its connection after the request, still receive the
//! response.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use porthole_runtime::delegate_io;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

/// A half-close looks the same as a client that has left, so the EOF is delivered once nothing has been
/// written for this long.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Withholds EOF from hyper while a response is pending, since hyper would cancel the request.
pub(super) struct HalfCloseable<S> {
    stream: S,
    pending_responses: Weak<()>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl<S> HalfCloseable<S> {
    /// The caller holds one more clone of `pending_responses` for each response that is not finished.
    pub(super) fn new(stream: S, pending_responses: &Arc<()>) -> Self {
        Self { stream, pending_responses: Arc::downgrade(pending_responses), timer: None }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for HalfCloseable<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let capacity = buffer.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        if buffer.remaining() == capacity && self.pending_responses.strong_count() > 1 {
            ready!(self.timer.get_or_insert_with(|| Box::pin(sleep(TIMEOUT))).as_mut().poll(context));
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for HalfCloseable<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(buffer)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write_vectored(context, buffers));
        if self.timer.take().is_some() {
            // Wake the reader, since this write may have finished the response.
            context.waker().wake_by_ref();
        }
        Poll::Ready(written)
    }

    delegate_io!(stream: is_write_vectored, poll_flush, poll_shutdown);
}
