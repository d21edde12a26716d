//! Connections that a change of policy or a revocation can cut at once, whatever is using them.

use std::io::ErrorKind::WouldBlock;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, ready};

use porthole_wire::Place;
use porthole_wire::cluster::tunnel::Cutter;
use porthole_wire::meters::Meter;
use slab::Slab;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

pub(crate) struct Socket {
    stream: Arc<TcpStream>,
    /// Counts what is written as `in`, and what is read as `out`.
    meter: Option<&'static Meter>,
    _place: Option<Place>,
}

/// Can cut a connection, but does not keep it open.
#[derive(Clone)]
pub(crate) enum Cord {
    Socket(Weak<TcpStream>),
    Tunnel(Cutter),
}

impl Socket {
    pub(crate) fn new(stream: TcpStream) -> Self {
        let _ = stream.set_nodelay(true);
        Self { stream: Arc::new(stream), meter: None, _place: None }
    }

    pub(crate) fn metered_by(self, meter: &'static Meter) -> Self {
        Self { meter: Some(meter), ..self }
    }

    /// It keeps its client's place for as long as it is open, also after an upgrade has taken it from its server.
    pub(crate) fn taking(self, place: Option<Place>) -> Self {
        Self { _place: place, ..self }
    }

    pub(crate) fn cord(&self) -> Cord {
        Cord::Socket(Arc::downgrade(&self.stream))
    }

    /// Returns when the other end has said something or hung up.
    pub(crate) async fn peek(&self, start: &mut [u8]) -> io::Result<usize> {
        self.stream.peek(start).await
    }

    /// Ready when the connection has been reset or cut, though nobody is reading it.
    pub(crate) fn broken(&self) -> impl Future<Output = ()> + use<> {
        let stream = Arc::clone(&self.stream);
        async move { drop(stream.ready(Interest::ERROR).await) }
    }

    fn count(&self, direction: usize, bytes: usize) {
        self.meter.inspect(|meter| meter.add(direction, bytes as u64));
    }

    fn poll_send(&self, context: &mut Context<'_>, buffers: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.stream.poll_write_ready(context))?;
            // The call for one buffer takes a shorter way through the kernel.
            let written = match buffers {
                [only] => self.stream.try_write(only),
                _ => self.stream.try_write_vectored(buffers),
            };
            match written {
                Err(error) if error.kind() == WouldBlock => {}
                written => return Poll::Ready(written.inspect(|length| self.count(0, *length))),
            }
        }
    }
}

impl Cord {
    /// Resets the connection and discards what is queued, so that a cut never looks like a clean end.
    pub(crate) fn cut(&self) {
        match self {
            Self::Socket(stream) => _ = stream.upgrade().map(rustix::net::connect_unspec),
            Self::Tunnel(cutter) => cutter.cut(),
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
            ready!(self.stream.poll_read_ready(context))?;
            // A read that leaves room has emptied the socket. Told so, the runtime spares the next one.
            let mut length = None;
            let outcome = self.stream.try_io(Interest::READABLE, || {
                length = Some(self.stream.try_read_buf(buffer).inspect(|length| self.count(1, *length))?);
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
        Poll::Ready(Ok(rustix::net::shutdown(&self.stream, rustix::net::Shutdown::Write)?))
    }
}

/// One sandbox's connections, each with what it is being used for.
///
/// Enter a connection first and judge it afterwards: then a change either is seen by that judgement
/// or finds the entry.
pub(crate) struct Ledger<T>(Arc<Mutex<Slab<(T, Cord)>>>);

/// Dropping it strikes the connection from the ledger.
pub(crate) struct Entry<T> {
    ledger: Ledger<T>,
    key: usize,
}

impl<T> Default for Ledger<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Ledger<T> {
    pub(crate) fn enter(&self, cord: Cord, purpose: T) -> Entry<T> {
        Entry { key: self.lock().insert((purpose, cord)), ledger: Self(Arc::clone(&self.0)) }
    }

    pub(crate) fn len(&self) -> usize {
        self.lock().len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.lock().is_empty()
    }

    pub(crate) fn cut(&self, is_forbidden: impl Fn(&T) -> bool) {
        self.lock()
            .iter()
            .filter(|(_, (purpose, _))| is_forbidden(purpose))
            .for_each(|(_, (_, cord))| cord.cut());
    }

    fn lock(&self) -> MutexGuard<'_, Slab<(T, Cord)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Drop for Entry<T> {
    fn drop(&mut self) {
        self.ledger.lock().remove(self.key);
    }
}
