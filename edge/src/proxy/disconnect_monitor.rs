//! Detects that a client's connection is not being read. Without reads a disconnect goes unnoticed, so the caller
//! must check for one in another way.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

use super::socket::{ResetHandle, client_reset_handle};

const SECOND: Duration = Duration::from_secs(1);

/// Counts the seconds since a stream was last read. No timer runs while a read is pending.
#[derive(Default)]
pub(super) struct ReadStall {
    is_stalled: bool,
    ticks: u32,
    timer: Option<Pin<Box<Sleep>>>,
}

impl ReadStall {
    pub(super) fn record_read<T>(&mut self, read: &Poll<T>) {
        (self.is_stalled, self.ticks) = (read.is_ready(), 0);
    }

    /// Ready once a second during a stall, with the stall's length in seconds. Poll this after the reader, in the
    /// reader's task.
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

/// The client's end of an upgraded or spliced connection, checked for a disconnect while reads are stalled. A shared
/// reference can read and write, so each direction can hold one.
pub(crate) struct MonitoredClient<S> {
    stream: Mutex<(S, ReadStall)>,
    socket: ResetHandle,
}

impl<S: AsyncWrite + Unpin> MonitoredClient<S> {
    /// A reset is detected in two ways, of which at least one must work: by checking the socket that `with_client` set
    /// for this task, and by flushing `stream`. hyper's upgraded streams fail to flush after a reset, in both HTTP/1.1
    /// and HTTP/2.
    pub(crate) fn new(stream: S) -> Self {
        Self { stream: Mutex::new((stream, ReadStall::default())), socket: client_reset_handle() }
    }

    /// Returns once a second while the client is not being read, and fails if the client has disconnected. Poll this
    /// after the reader, in the reader's task.
    pub(crate) async fn stalled(&self) -> io::Result<()> {
        poll_fn(|context| self.stream.lock().1.poll_second(context)).await;
        self.socket.check_peer()?;
        poll_fn(|context| Pin::new(&mut self.stream.lock().0).poll_flush(context)).await
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for &MonitoredClient<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (stream, stall) = &mut *self.stream.lock();
        let read = Pin::new(stream).poll_read(context, buffer);
        stall.record_read(&read);
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for &MonitoredClient<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream.lock().0).poll_write(context, buffer)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream.lock().0).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream.lock().0).poll_shutdown(context)
    }
}
