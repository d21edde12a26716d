//! A TCP socket that another task can reset at once, as a policy change or a revocation requires.

use std::io::ErrorKind::WouldBlock;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use porthole_cluster::tunnel::StreamResetHandle;
use porthole_runtime::metrics::Metric;
use porthole_runtime::tcp::ClientPermit;
use rustix::net::sockopt;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

/// When TCP keepalives start on a connection that nobody is reading, so that a vanished client is soon detected.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(10);
const MAX_UNSENT_BYTES: u32 = 256 << 10;

/// Sets `TCP_NOTSENT_LOWAT`, so that a peer that does not read cannot pin megabytes of kernel memory. Data in flight
/// is not limited, so a distant peer loses no throughput. Accepted connections inherit the option from their
/// listener.
pub(crate) fn limit_unsent(socket: &impl AsFd) {
    let _ = SockRef::from(socket).set_tcp_notsent_lowat(MAX_UNSENT_BYTES);
}

tokio::task_local! {
    static CLIENT: ResetHandle;
}

/// Runs `serve` with the client's [`ResetHandle`] in a task-local. Code in the same task can then check and reset the
/// socket, whatever TLS or buffering has been layered over it.
pub(crate) fn with_client<F: Future>(
    client: Socket,
    serve: impl FnOnce(Socket) -> F,
) -> impl Future<Output = F::Output> {
    CLIENT.scope(client.reset_handle(), serve(client))
}

/// The handle that [`with_client`] has set for this task, or else a handle that does nothing.
pub(super) fn client_reset_handle() -> ResetHandle {
    CLIENT.try_with(ResetHandle::clone).unwrap_or_else(|_| ResetHandle::Socket(Weak::new()))
}

/// A TCP connection that is reset if dropped in the middle of a write. A normal close would look like a complete
/// stream to the peer, and would leave the queued data in the kernel for minutes.
pub(crate) struct Socket {
    shared: Arc<SharedSocket>,
    /// Counts written bytes as `in` (to the guest) and read bytes as `out`.
    metric: Option<&'static Metric>,
    _permit: Option<ClientPermit>,
}

pub(crate) struct SharedSocket {
    stream: TcpStream,
    is_write_blocked: AtomicBool,
    has_keepalive: AtomicBool,
    has_fixed_receive_buffer: AtomicBool,
}

/// A weak handle that can reset a connection, but does not keep the connection open.
#[derive(Clone)]
pub(crate) enum ResetHandle {
    Socket(Weak<SharedSocket>),
    Tunnel(StreamResetHandle),
}

impl Socket {
    pub(crate) fn new(stream: TcpStream) -> Self {
        let _ = stream.set_nodelay(true);
        let shared = SharedSocket {
            stream,
            is_write_blocked: false.into(),
            has_keepalive: false.into(),
            has_fixed_receive_buffer: false.into(),
        };
        Self { shared: Arc::new(shared), metric: None, _permit: None }
    }

    pub(crate) fn with_metric(mut self, metric: &'static Metric) -> Self {
        self.metric = Some(metric);
        self
    }

    /// Holds the client's connection permit until the socket closes, even after an upgrade has taken the socket from
    /// hyper.
    pub(crate) fn with_permit(mut self, permit: Option<ClientPermit>) -> Self {
        self._permit = permit;
        self
    }

    pub(crate) fn reset_handle(&self) -> ResetHandle {
        ResetHandle::Socket(Arc::downgrade(&self.shared))
    }

    /// Returns when the peer has sent data or closed the connection.
    pub(crate) async fn peek(&self, start: &mut [u8]) -> io::Result<usize> {
        self.shared.stream.peek(start).await
    }

    /// Returns when either end has reset the connection, even if nobody is reading it.
    pub(crate) fn wait_for_reset(&self) -> impl Future<Output = ()> + use<> {
        let shared = Arc::clone(&self.shared);
        async move { drop(shared.stream.ready(Interest::ERROR).await) }
    }

    /// The size of the kernel's receive buffer, which the kernel grows when the socket is read quickly.
    pub(super) fn receive_buffer(&self) -> usize {
        sockopt::socket_recv_buffer_size(&self.shared.stream).unwrap_or(0)
    }

    /// Sets the receive buffer's size. That turns off the kernel's autotuning for good, so the connection is not
    /// reused.
    pub(super) fn fix_receive_buffer(&self, bytes: usize) {
        // Linux doubles the value of `SO_RCVBUF`.
        let _ = sockopt::set_socket_recv_buffer_size(&self.shared.stream, bytes / 2);
        self.shared.has_fixed_receive_buffer.store(true, Ordering::Relaxed);
    }

    fn count(&self, direction: usize, bytes: usize) {
        self.metric.inspect(|metric| metric.add(direction, bytes as u64));
    }

    fn poll_send(&self, context: &mut Context<'_>, buffers: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.shared.stream.poll_write_ready(context))?;
            // For a single buffer, a plain write is cheaper in the kernel than a vectored write.
            let written = match buffers {
                [only] => self.shared.stream.try_write(only),
                _ => self.shared.stream.try_write_vectored(buffers),
            };
            match written {
                Err(error) if error.kind() == WouldBlock => {}
                written => return Poll::Ready(written.inspect(|length| self.count(0, *length))),
            }
        }
    }
}

impl ResetHandle {
    /// Resets the connection and discards queued data, so that the peer never mistakes the reset for a clean close.
    pub(crate) fn reset(&self) {
        match self {
            Self::Socket(_) => _ = self.socket().map(|socket| rustix::net::connect_unspec(&socket.stream)),
            Self::Tunnel(reset_handle) => reset_handle.cut(),
        }
    }

    /// Whether the last write is still waiting for the peer to read.
    pub(super) fn is_write_blocked(&self) -> bool {
        match self {
            Self::Socket(_) => {
                self.socket().is_some_and(|socket| socket.is_write_blocked.load(Ordering::Relaxed))
            }
            Self::Tunnel(reset_handle) => reset_handle.is_write_blocked(),
        }
    }

    pub(super) fn is_reusable(&self) -> bool {
        let Some(socket) = self.socket() else { return !self.is_write_blocked() };
        !socket.is_write_blocked.load(Ordering::Relaxed)
            && !socket.has_fixed_receive_buffer.load(Ordering::Relaxed)
    }

    /// Checks a connection that nobody is reading. Fails if the peer has reset the connection, or has stopped
    /// responding to keepalives.
    pub(super) fn check_peer(&self) -> io::Result<()> {
        let Some(socket) = self.socket() else { return Ok(()) };
        if !socket.has_keepalive.swap(true, Ordering::Relaxed) {
            sockopt::set_tcp_keepidle(&socket.stream, KEEPALIVE_AFTER)?;
            sockopt::set_socket_keepalive(&socket.stream, true)?;
        }
        socket.stream.take_error()?.map_or(Ok(()), Err)
    }

    pub(super) fn set_reset_on_close(&self, resets: bool) {
        let linger = resets.then_some(Duration::ZERO);
        let _ = self.socket().map(|socket| sockopt::set_socket_linger(&socket.stream, linger));
    }

    fn socket(&self) -> Option<Arc<SharedSocket>> {
        match self {
            Self::Socket(socket) => socket.upgrade(),
            Self::Tunnel(_) => None,
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.shared.is_write_blocked.load(Ordering::Relaxed) {
            self.reset_handle().reset();
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.shared.stream.poll_read_ready(context))?;
            // A short read has emptied the socket. Reporting `WouldBlock` clears tokio's readiness, which saves a
            // system call that would read nothing.
            let (stream, mut length) = (&self.shared.stream, None);
            let outcome = stream.try_io(Interest::READABLE, || {
                length = Some(stream.try_read_buf(buffer).inspect(|length| self.count(1, *length))?);
                if length > Some(0) && buffer.remaining() > 0 { Err(WouldBlock.into()) } else { Ok(()) }
            });
            match outcome {
                Err(error) if error.kind() != WouldBlock => return Poll::Ready(Err(error)),
                _ if length.is_some() => return Poll::Ready(Ok(())),
                _ => {}
            }
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(buffer)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let sent = self.poll_send(context, buffers);
        self.shared.is_write_blocked.store(sent.is_pending(), Ordering::Relaxed);
        sent
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(&self.shared.stream, rustix::net::Shutdown::Write)?))
    }
}
