//! Adapts one HTTP/2 stream of a tunnel to behave like a TCP connection.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use h2::client::ResponseFuture;
use h2::{Reason, RecvStream, SendStream};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Dropping the stream closes it cleanly, or resets it if a write is still blocked.
pub struct Stream {
    send_half: Arc<SendHalf>,
    receive_half: ReceiveHalf,
    unread: Bytes,
    is_shut_down: bool,
}

/// A handle that can reset a [`Stream`] from another task, without keeping the stream open.
#[derive(Clone)]
pub struct StreamResetHandle(Weak<SendHalf>);

struct SendHalf {
    stream: Mutex<SendStream<Bytes>>,
    is_reset: AtomicBool,
    is_write_blocked: AtomicBool,
}

pub(super) enum ReceiveHalf {
    AwaitingResponse(ResponseFuture),
    Open(RecvStream),
}

impl Stream {
    pub(super) fn new(send: SendStream<Bytes>, receive_half: ReceiveHalf) -> Self {
        let (is_reset, is_write_blocked) = (AtomicBool::new(false), AtomicBool::new(false));
        let send_half = Arc::new(SendHalf { stream: Mutex::new(send), is_reset, is_write_blocked });
        Self { send_half, receive_half, unread: Bytes::new(), is_shut_down: false }
    }

    pub fn reset_handle(&self) -> StreamResetHandle {
        StreamResetHandle(Arc::downgrade(&self.send_half))
    }

    /// Polls for the next chunk of data. Yields `None` at the end of the stream.
    fn poll_chunk(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, h2::Error>> {
        loop {
            match &mut self.receive_half {
                ReceiveHalf::AwaitingResponse(response) => {
                    self.receive_half =
                        ReceiveHalf::Open(ready!(Pin::new(response).poll(context))?.into_body());
                }
                ReceiveHalf::Open(receive) => {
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
            false => self.send_half.stream.lock().send_data(Bytes::new(), true),
        }
    }
}

impl StreamResetHandle {
    /// Resets the stream. Both ends see a connection reset, and unread data is lost.
    pub fn cut(&self) {
        if let Some(send_half) = self.0.upgrade() {
            send_half.is_reset.store(true, Ordering::SeqCst);
            send_half.stream.lock().send_reset(Reason::CONNECT_ERROR);
        }
    }

    /// Whether the last write is blocked by flow control, because the peer is not reading.
    pub fn is_write_blocked(&self) -> bool {
        self.0.upgrade().is_some_and(|send_half| send_half.is_write_blocked.load(Ordering::Relaxed))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.send_half.is_reset.load(Ordering::SeqCst) {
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
        let mut send = self.send_half.stream.lock();
        send.reserve_capacity(buffer.len());
        let mut capacity = send.capacity();
        while capacity == 0 && !buffer.is_empty() {
            self.send_half.is_write_blocked.store(true, Ordering::Relaxed);
            capacity = ready!(send.poll_capacity(context)).ok_or(ErrorKind::BrokenPipe)?.map_err(reset)?;
        }
        self.send_half.is_write_blocked.store(false, Ordering::Relaxed);
        let part = &buffer[..capacity.min(buffer.len())];
        Poll::Ready(send.send_data(Bytes::copy_from_slice(part), false).map(|()| part.len()).map_err(reset))
    }

    /// Fails if the stream has been reset, which lets a task that is not reading detect the reset.
    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(match self.send_half.stream.lock().poll_reset(context) {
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
        match self.send_half.is_write_blocked.load(Ordering::Relaxed) {
            true => self.reset_handle().cut(),
            false => _ = self.shut_down(),
        }
    }
}

fn reset(error: h2::Error) -> io::Error {
    io::Error::new(ErrorKind::ConnectionReset, error)
}
