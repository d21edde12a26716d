//! Sends an HTTP/2 client the first GOAWAY of a graceful shutdown, which announces the shutdown but refuses no
//! stream.
//!
//! hyper sends its own GOAWAY together with a PING, and refuses every stream that arrives after the PING's
//! acknowledgement. Clients acknowledge ahead of the requests that they have queued, so those requests would be
//! refused.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use porthole_runtime::delegate_io;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// GOAWAY, with the highest stream id and NO_ERROR.
const FRAME: &[u8] = b"\0\0\x08\x07\0\0\0\0\0\x7f\xff\xff\xff\0\0\0\0";

pub(super) struct GoAway<S> {
    stream: S,
    is_due: Arc<AtomicBool>,
    written: usize,
}

impl<S: AsyncWrite + Unpin> GoAway<S> {
    /// The frame is sent at the first flush after `is_due` is set. That is safe because h2 flushes on every poll, and
    /// only between frames.
    pub(super) fn new(stream: S, is_due: Arc<AtomicBool>) -> Self {
        Self { stream, is_due, written: 0 }
    }

    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.written < FRAME.len() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, &FRAME[self.written..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                length => self.written += length,
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for GoAway<S> {
    delegate_io!(stream: poll_read);
}

impl<S: AsyncWrite + Unpin> AsyncWrite for GoAway<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(buffer)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.written > 0 {
            ready!(self.poll_frame(context))?;
        }
        Pin::new(&mut self.stream).poll_write_vectored(context, buffers)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_due.load(Ordering::Relaxed) {
            ready!(self.poll_frame(context))?;
        }
        Pin::new(&mut self.stream).poll_flush(context)
    }

    delegate_io!(stream: is_write_vectored, poll_shutdown);
}
