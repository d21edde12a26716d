//! Detects that an HTTP/1 client has disconnected while its upload is stalled.
//!
//! While an upload waits for the server, nobody reads the client's socket, and the client's FIN is queued behind its
//! unsent data. A closed socket does respond to new data with a reset, though, and every response starts with the
//! same bytes. So those bytes are sent early, one at a time, as probes.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use porthole_runtime::delegate_io;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::proxy::disconnect_monitor::ReadStall;
use crate::proxy::socket::ResetHandle;

const RESPONSE_PREFIX: &[u8] = b"HTTP/1.";
/// How many seconds of stall precede the first probe. The time doubles for each further probe.
const FIRST_PROBE: u32 = 2;

/// The progress of the current response, which the hyper service writes and the [`ProbingStream`] reads.
pub(super) struct ResponseState {
    socket: ResetHandle,
    is_due: AtomicBool,
    ends_with_connection: AtomicBool,
}

impl ResponseState {
    pub(super) fn new(socket: ResetHandle) -> Arc<Self> {
        Arc::new(Self { socket, is_due: false.into(), ends_with_connection: false.into() })
    }

    /// A response is due from the arrival of its request until its head is handed to hyper.
    pub(super) fn set_due(&self, is_due: bool) {
        self.is_due.store(is_due, Ordering::Relaxed);
    }

    /// For a body with neither a length nor chunks, where a normal close would look like a complete response. From
    /// this call on, any close but a clean shutdown sends a reset, even when this process dies.
    pub(super) fn end_with_connection(&self) {
        self.ends_with_connection.store(true, Ordering::Relaxed);
        self.socket.set_reset_on_close(true);
    }
}

/// Wraps a client's connection for hyper, and probes the client while hyper is not reading.
pub(super) struct ProbingStream<S> {
    stream: S,
    response: Arc<ResponseState>,
    stall: ReadStall,
    /// How many bytes of [`RESPONSE_PREFIX`] have gone out as probes, and must be skipped when hyper writes the
    /// response.
    sent_ahead: usize,
}

impl<S: AsyncWrite + Unpin> ProbingStream<S> {
    pub(super) fn new(stream: S, response: Arc<ResponseState>) -> Self {
        Self { stream, response, stall: ReadStall::default(), sent_ahead: 0 }
    }

    fn check_client(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        while let Poll::Ready(seconds) = self.stall.poll_second(context) {
            self.response.socket.check_peer()?;
            if let Some(probe) = RESPONSE_PREFIX.get(self.sent_ahead..=self.sent_ahead)
                && seconds >= FIRST_PROBE << self.sent_ahead
                && self.response.is_due.load(Ordering::Relaxed)
                && let Poll::Ready(written) = Pin::new(&mut self.stream).poll_write(context, probe)
            {
                self.sent_ahead += written?;
            }
        }
        Ok(())
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ProbingStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.stall.record_read(&read);
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for ProbingStream<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(buffer)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.sent_ahead > 0 {
            let skipped = self.sent_ahead.min(buffers.iter().map(|buffer| buffer.len()).sum());
            self.sent_ahead -= skipped;
            return Poll::Ready(Ok(skipped));
        }
        Pin::new(&mut self.stream).poll_write_vectored(context, buffers)
    }

    delegate_io!(stream: is_write_vectored);

    /// The place to probe from: hyper flushes on every poll, and only after writing all that it had buffered.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.check_client(context)?;
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_shutdown(context))?;
        if self.response.ends_with_connection.load(Ordering::Relaxed) {
            self.response.socket.set_reset_on_close(false);
        }
        Poll::Ready(Ok(()))
    }
}
