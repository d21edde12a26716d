//! Connections that a change of policy or a revocation can cut at once, whatever is using them.

use std::io::ErrorKind::WouldBlock;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use porthole_cluster::tunnel::Cutter;
use porthole_runtime::metrics::Meter;
use porthole_runtime::tcp::ClientPermit;
use rustix::net::sockopt;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

/// Of a connection that nobody reads, so that a client which has gone without a word is found soon.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(10);
const MAX_UNSENT_BYTES: u32 = 256 << 10;

/// Keeps a peer that does not read from pinning megabytes of the kernel's memory. What is in flight is not limited,
/// so a distant peer loses no throughput. A listener passes this on to its connections.
pub(crate) fn limit_unsent(socket: &impl AsFd) {
    let _ = SockRef::from(socket).set_tcp_notsent_lowat(MAX_UNSENT_BYTES);
}

tokio::task_local! {
    static CLIENT: ResetHandle;
}

/// Runs `serve` on a client's connection. Whatever TLS or buffering it puts on top, the code that carries the
/// connection in the same task can still reach the socket, to see whether the client has gone and to reset it.
pub(crate) fn with_client<F: Future>(
    client: Socket,
    serve: impl FnOnce(Socket) -> F,
) -> impl Future<Output = F::Output> {
    CLIENT.scope(client.reset_handle(), serve(client))
}

/// Outside of [`with_client`] it leads nowhere, like that of a connection which has closed.
pub(super) fn client_cord() -> ResetHandle {
    CLIENT.try_with(ResetHandle::clone).unwrap_or_else(|_| ResetHandle::Socket(Weak::new()))
}

/// Dropping it in the middle of a write resets it. A close would pass for a clean end, and would leave the queued
/// data in the kernel for minutes.
pub(crate) struct Socket {
    shared: Arc<SharedSocket>,
    /// Counts what is written as `in`, and what is read as `out`.
    meter: Option<&'static Meter>,
    _place: Option<ClientPermit>,
}

pub(crate) struct SharedSocket {
    stream: TcpStream,
    is_write_blocked: AtomicBool,
    has_keepalive: AtomicBool,
    has_fixed_receive_buffer: AtomicBool,
}

/// Can cut a connection, but does not keep it open.
#[derive(Clone)]
pub(crate) enum ResetHandle {
    Socket(Weak<SharedSocket>),
    Tunnel(Cutter),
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
        Self { shared: Arc::new(shared), meter: None, _place: None }
    }

    pub(crate) fn metered_by(mut self, meter: &'static Meter) -> Self {
        self.meter = Some(meter);
        self
    }

    /// It keeps its client's place for as long as it is open, also after an upgrade has taken it from its server.
    pub(crate) fn taking(mut self, place: Option<ClientPermit>) -> Self {
        self._place = place;
        self
    }

    pub(crate) fn reset_handle(&self) -> ResetHandle {
        ResetHandle::Socket(Arc::downgrade(&self.shared))
    }

    /// Returns when the other end has said something or hung up.
    pub(crate) async fn peek(&self, start: &mut [u8]) -> io::Result<usize> {
        self.shared.stream.peek(start).await
    }

    /// Ready when the connection has been reset or cut, though nobody is reading it.
    pub(crate) fn wait_for_reset(&self) -> impl Future<Output = ()> + use<> {
        let shared = Arc::clone(&self.shared);
        async move { drop(shared.stream.ready(Interest::ERROR).await) }
    }

    /// How much the kernel may hold of what has not been read. It grows this with the speed of reading.
    pub(super) fn receive_buffer(&self) -> usize {
        sockopt::socket_recv_buffer_size(&self.shared.stream).unwrap_or(0)
    }

    /// This cannot be undone, so the connection serves no further request.
    pub(super) fn fix_receive_buffer(&self, bytes: usize) {
        // The kernel doubles the value.
        let _ = sockopt::set_socket_recv_buffer_size(&self.shared.stream, bytes / 2);
        self.shared.has_fixed_receive_buffer.store(true, Ordering::Relaxed);
    }

    fn count(&self, direction: usize, bytes: usize) {
        self.meter.inspect(|meter| meter.add(direction, bytes as u64));
    }

    fn poll_send(&self, context: &mut Context<'_>, buffers: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let sent = self.poll_write_buffers(context, buffers);
        self.shared.is_write_blocked.store(sent.is_pending(), Ordering::Relaxed);
        sent
    }

    fn poll_write_buffers(
        &self,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.shared.stream.poll_write_ready(context))?;
            // The call for one buffer takes a shorter way through the kernel.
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
    /// Resets the connection and discards what is queued, so that a cut never looks like a clean end.
    pub(crate) fn reset(&self) {
        match self {
            Self::Socket(_) => _ = self.socket().map(|socket| rustix::net::connect_unspec(&socket.stream)),
            Self::Tunnel(cutter) => cutter.cut(),
        }
    }

    /// Whether the last write is still waiting for the peer to read.
    pub(super) fn is_write_blocked(&self) -> bool {
        match self {
            Self::Socket(_) => {
                self.socket().is_some_and(|socket| socket.is_write_blocked.load(Ordering::Relaxed))
            }
            Self::Tunnel(cutter) => cutter.is_write_blocked(),
        }
    }

    pub(super) fn is_reusable(&self) -> bool {
        self.socket().map_or_else(
            || !self.is_write_blocked(),
            |socket| {
                !socket.is_write_blocked.load(Ordering::Relaxed)
                    && !socket.has_fixed_receive_buffer.load(Ordering::Relaxed)
            },
        )
    }

    /// For a connection that nobody reads: it fails if the peer has reset it, or has ceased to answer keepalives.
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
            // A read that leaves room has emptied the socket. Told so, the runtime spares the next one.
            let mut length = None;
            let outcome = self.shared.stream.try_io(Interest::READABLE, || {
                length =
                    Some(self.shared.stream.try_read_buf(buffer).inspect(|length| self.count(1, *length))?);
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
        self.poll_send(context, &[IoSlice::new(buffer)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_send(context, buffers)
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
