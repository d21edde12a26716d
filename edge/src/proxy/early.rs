//! Keeps an answer that comes before its upload has ended, such as a 413, from being lost on either hop.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Body, BoxError};

const LINGER: Duration = Duration::from_secs(5);

/// An upload that is read on for a while when nobody wants it any more. Many clients look at no answer
/// once they have been cut off.
pub(super) struct Lingering {
    pub(super) body: Body,
    /// False while the client waits for `100 Continue`, which reading would send.
    pub(super) is_coming: bool,
}

impl hyper::body::Body for Lingering {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        self.is_coming = !matches!(frame, Poll::Ready(None | Some(Err(_))));
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if self.is_coming && !self.body.is_end_stream() {
            let mut rest = std::mem::take(&mut self.body);
            let drain = async move { while let Some(Ok(_)) = rest.frame().await {} };
            tokio::spawn(tokio::time::timeout(LINGER, drain));
        }
    }
}

/// A connection to a server, on which a failure to write is put off until all that it said has been read.
pub(super) struct ReadFirst<S> {
    stream: S,
    write_failure: Option<io::ErrorKind>,
    is_read_out: bool,
}

impl<S> ReadFirst<S> {
    pub(super) fn new(stream: S) -> Self {
        Self { stream, write_failure: None, is_read_out: false }
    }

    fn excuse<T>(&mut self, outcome: io::Result<T>, pretence: impl FnOnce() -> T) -> Poll<io::Result<T>> {
        Poll::Ready(match outcome {
            Err(error) if !self.is_read_out => {
                self.write_failure = Some(error.kind());
                Ok(pretence())
            }
            outcome => outcome,
        })
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ReadFirst<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        let outcome = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        self.is_read_out = buffer.remaining() == room;
        // The kernel tells of a reset only once, so what follows it would pass for a clean end.
        Poll::Ready(self.write_failure.filter(|_| self.is_read_out).map_or(outcome, |kind| Err(kind.into())))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for ReadFirst<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(buffer)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = ready!(Pin::new(&mut self.stream).poll_write_vectored(context, buffers));
        self.excuse(outcome, || buffers.iter().map(|buffer| buffer.len()).sum())
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outcome = ready!(Pin::new(&mut self.stream).poll_flush(context));
        self.excuse(outcome, || ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
