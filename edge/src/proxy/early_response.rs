//! Keeps an early response, such as a 413 that arrives before the upload has ended, from being lost on the client's
//! or the upstream's connection.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Body as _;
use porthole_runtime::delegate_io;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Body;
use super::body::{Observer, PolledFrame};

const LINGER: Duration = Duration::from_secs(5);

/// When a request body is dropped early, reads and discards the rest for up to [`LINGER`] (a lingering close). Many
/// clients ignore the response if their upload fails.
pub(super) struct Linger {
    /// Whether the client is sending the body. False while the client waits for `100 Continue`, which a read would
    /// trigger.
    pub(super) is_sending: bool,
}

impl Observer for Linger {
    fn on_poll(&mut self, frame: &PolledFrame) {
        self.is_sending = !matches!(frame, Poll::Ready(None | Some(Err(_))));
    }

    fn on_drop(&mut self, body: &mut Body) {
        if self.is_sending && !body.is_end_stream() {
            let mut rest = std::mem::take(body);
            let drain = async move { while let Some(Ok(_)) = rest.frame().await {} };
            tokio::spawn(tokio::time::timeout(LINGER, drain));
        }
    }
}

/// An upstream connection that hides write errors until everything that the server sent has been read.
pub(super) struct DeferredWriteErrors<S> {
    stream: S,
    write_failure: Option<io::ErrorKind>,
    is_at_eof: bool,
}

impl<S> DeferredWriteErrors<S> {
    pub(super) fn new(stream: S) -> Self {
        Self { stream, write_failure: None, is_at_eof: false }
    }

    fn defer_error<T>(&mut self, outcome: io::Result<T>, success: impl FnOnce() -> T) -> Poll<io::Result<T>> {
        Poll::Ready(match outcome {
            Err(error) if !self.is_at_eof => {
                self.write_failure = Some(error.kind());
                Ok(success())
            }
            outcome => outcome,
        })
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for DeferredWriteErrors<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let capacity = buffer.remaining();
        let outcome = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        self.is_at_eof = buffer.remaining() == capacity;
        // The kernel reports a reset only once, here to the write. The EOF that follows must not look like a clean
        // close.
        Poll::Ready(self.write_failure.filter(|_| self.is_at_eof).map_or(outcome, |kind| Err(kind.into())))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for DeferredWriteErrors<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(buffer)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = ready!(Pin::new(&mut self.stream).poll_write_vectored(context, buffers));
        self.defer_error(outcome, || buffers.iter().map(|buffer| buffer.len()).sum())
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outcome = ready!(Pin::new(&mut self.stream).poll_flush(context));
        self.defer_error(outcome, || ())
    }

    delegate_io!(stream: is_write_vectored, poll_shutdown);
}
