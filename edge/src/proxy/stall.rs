//! Notices that nobody is reading from a client, so that nobody would see it leave.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

use super::socket::{ResetHandle, client_cord};

const SECOND: Duration = Duration::from_secs(1);

/// Counts the seconds for which a stream has not been read. It costs no timer while a read is pending.
#[derive(Default)]
pub(super) struct ReadStall {
    is_stalled: bool,
    ticks: u32,
    timer: Option<Pin<Box<Sleep>>>,
}

impl ReadStall {
    pub(super) fn note_read<T>(&mut self, read: &Poll<T>) {
        (self.is_stalled, self.ticks) = (read.is_ready(), 0);
    }

    /// Ready once a second during a stall, with its length. Poll it after the reader, in the reader's task.
    pub(super) fn poll_second(&mut self, context: &mut Context<'_>) -> Poll<u32> {
        while self.is_stalled {
            let timer = self.timer.get_or_insert_with(|| Box::pin(sleep(SECOND)));
            ready!(timer.as_mut().poll(context));
            timer.as_mut().reset(Instant::now() + SECOND);
            self.ticks += 1;
            // Reads do not reset the timer, so the first tick may come at once.
            if self.ticks > 1 {
                return Poll::Ready(self.ticks - 1);
            }
        }
        Poll::Pending
    }
}

/// The client's end of a tunnel. A reference to it reads and writes, so each direction can have one.
pub(crate) struct TunnelClient<S> {
    stream: Mutex<(S, ReadStall)>,
    socket: ResetHandle,
}

impl<S: AsyncWrite + Unpin> TunnelClient<S> {
    /// The stream is on the socket of this task's client, or else its flush fails once it has been reset. That of
    /// an upgraded request does, in either version of HTTP.
    pub(crate) fn new(stream: S) -> Self {
        Self { stream: Mutex::new((stream, ReadStall::default())), socket: client_cord() }
    }

    /// Returns once a second while the client is not being read, and fails if it has gone. Poll it after the reader,
    /// in the reader's task.
    pub(crate) async fn stalled(&self) -> io::Result<()> {
        poll_fn(|context| self.lock().1.poll_second(context)).await;
        self.socket.check_peer()?;
        poll_fn(|context| Pin::new(&mut self.lock().0).poll_flush(context)).await
    }
}

impl<S> TunnelClient<S> {
    fn lock(&self) -> MutexGuard<'_, (S, ReadStall)> {
        self.stream.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for &TunnelClient<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (stream, stall) = &mut *self.lock();
        let read = Pin::new(stream).poll_read(context, buffer);
        stall.note_read(&read);
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for &TunnelClient<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.lock().0).poll_write(context, buffer)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.lock().0).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.lock().0).poll_shutdown(context)
    }
}
