//! One stream of a tunnel, made to behave like a TCP connection.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use h2::client::ResponseFuture;
use h2::{Reason, RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Dropping it closes it cleanly, unless that is in the middle of a write.
pub struct Stream {
    outward: Arc<Outward>,
    inward: Inward,
    unread: Bytes,
    is_shut_down: bool,
}

/// Can cut a [`Stream`], but does not keep it open.
#[derive(Clone)]
pub struct Cutter(Weak<Outward>);

struct Outward {
    stream: Mutex<SendStream<Bytes>>,
    is_cut: AtomicBool,
    is_write_blocked: AtomicBool,
}

enum Inward {
    Awaited(ResponseFuture),
    Open(RecvStream),
}

impl Stream {
    pub(super) fn new(send: SendStream<Bytes>, receive: RecvStream) -> Self {
        Self::from_halves(send, Inward::Open(receive))
    }

    pub(super) fn awaiting(send: SendStream<Bytes>, response: ResponseFuture) -> Self {
        Self::from_halves(send, Inward::Awaited(response))
    }

    pub fn cutter(&self) -> Cutter {
        Cutter(Arc::downgrade(&self.outward))
    }

    fn from_halves(send: SendStream<Bytes>, inward: Inward) -> Self {
        let outward = Arc::new(Outward {
            stream: Mutex::new(send),
            is_cut: false.into(),
            is_write_blocked: false.into(),
        });
        Self { outward, inward, unread: Bytes::new(), is_shut_down: false }
    }

    /// `None` at the end.
    fn poll_chunk(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, h2::Error>> {
        loop {
            match &mut self.inward {
                Inward::Awaited(response) => {
                    self.inward = Inward::Open(ready!(Pin::new(response).poll(context))?.into_body());
                }
                Inward::Open(receive) => {
                    let chunk = ready!(receive.poll_data(context)).transpose()?;
                    let _ = receive.flow_control().release_capacity(chunk.as_ref().map_or(0, Bytes::len));
                    return Poll::Ready(Ok(chunk));
                }
            }
        }
    }

    fn shut_down(&mut self) -> Result<(), h2::Error> {
        match std::mem::replace(&mut self.is_shut_down, true) {
            true => Ok(()),
            false => self.outward.lock().send_data(Bytes::new(), true),
        }
    }
}

impl Cutter {
    /// Both ends see a reset, and what has not been read is lost.
    pub fn cut(&self) {
        if let Some(outward) = self.0.upgrade() {
            outward.is_cut.store(true, Ordering::SeqCst);
            outward.lock().send_reset(Reason::CONNECT_ERROR);
        }
    }

    /// Whether the last write is still waiting for the other end to read.
    pub fn is_write_blocked(&self) -> bool {
        self.0.upgrade().is_some_and(|outward| outward.is_write_blocked.load(Ordering::Relaxed))
    }
}

impl Outward {
    fn lock(&self) -> MutexGuard<'_, SendStream<Bytes>> {
        self.stream.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.outward.is_cut.load(Ordering::SeqCst) {
            return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
        }
        while self.unread.is_empty() {
            match ready!(self.poll_chunk(context)).map_err(reset)? {
                Some(chunk) => self.unread = chunk,
                None => break,
            }
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..length]);
        self.unread.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        let mut send = self.outward.lock();
        send.reserve_capacity(buffer.len());
        let mut room = send.capacity();
        while room == 0 && !buffer.is_empty() {
            self.outward.is_write_blocked.store(true, Ordering::Relaxed);
            room = ready!(send.poll_capacity(context)).ok_or(ErrorKind::BrokenPipe)?.map_err(reset)?;
        }
        self.outward.is_write_blocked.store(false, Ordering::Relaxed);
        let part = &buffer[..room.min(buffer.len())];
        Poll::Ready(send.send_data(Bytes::copy_from_slice(part), false).map(|()| part.len()).map_err(reset))
    }

    /// It fails after a reset, which is how whoever is not reading learns of one.
    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(match self.outward.lock().poll_reset(context) {
            Poll::Ready(Ok(Reason::NO_ERROR)) | Poll::Pending => Ok(()),
            Poll::Ready(Ok(reason)) => Err(reset(reason.into())),
            Poll::Ready(Err(error)) => Err(reset(error)),
        })
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.shut_down().map_err(reset))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        match self.outward.is_write_blocked.load(Ordering::Relaxed) {
            true => self.cutter().cut(),
            false => _ = self.shut_down(),
        }
    }
}

fn reset(error: h2::Error) -> io::Error {
    io::Error::new(ErrorKind::ConnectionReset, error)
}
