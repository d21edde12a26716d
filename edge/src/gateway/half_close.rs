//! Lets a client such as `nc`, which closes its half once it has sent a request, still get the answer.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

/// A client that has gone looks the same, and is given up on when nothing has been written for this long.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Keeps the end of the input from hyper, which would take it for a cancellation, while an answer is due.
pub(super) struct HalfCloseable<S> {
    stream: S,
    answers: Weak<()>,
    waiting: Option<Pin<Box<Sleep>>>,
}

impl<S> HalfCloseable<S> {
    /// Each answer that is due holds a further clone of `answers`.
    pub(super) fn new(stream: S, answers: &Arc<()>) -> Self {
        Self { stream, answers: Arc::downgrade(answers), waiting: None }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for HalfCloseable<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        if buffer.remaining() == room && self.answers.strong_count() > 1 {
            ready!(self.waiting.get_or_insert_with(|| Box::pin(sleep(TIMEOUT))).as_mut().poll(context));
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
        if self.waiting.take().is_some() {
            // The reader has to look again, since this may have been the answer's end.
            context.waker().wake_by_ref();
        }
        Poll::Ready(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
