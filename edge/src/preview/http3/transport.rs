//! Implements the h3 crate's QUIC traits over quinn. The `h3-quinn` crate does the same, but does not report that a
//! client has cancelled a request, and has no place for [`FrameSplitter`].

use std::pin::{Pin, pin};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use h3::error::Code;
use h3::quic::{self, ConnectionErrorIncoming, StreamErrorIncoming, StreamId, WriteBuf};
use quinn::{ConnectionError, ReadError, VarInt, WriteError};

use super::frames::{FrameSplitter, TooLong};

type Polled<T> = Poll<Result<T, StreamErrorIncoming>>;

/// Completes when the client no longer wants a request's response.
pub(super) type Cancellation = BoxFuture<'static, ()>;

pub(super) struct Connection {
    quic: quinn::Connection,
    requests: StreamSource<(quinn::SendStream, quinn::RecvStream)>,
    uni_streams: StreamSource<quinn::RecvStream>,
    opened_streams: StreamSource<quinn::SendStream>,
    cancellations: mpsc::Sender<Cancellation>,
}

impl Connection {
    /// Sends a [`Cancellation`] to `cancellations` for each accepted request, in order.
    pub(super) fn new(quic: quinn::Connection, cancellations: mpsc::Sender<Cancellation>) -> Self {
        Self {
            requests: StreamSource::new(&quic, |quic| async move { quic.accept_bi().await }),
            uni_streams: StreamSource::new(&quic, |quic| async move { quic.accept_uni().await }),
            opened_streams: StreamSource::new(&quic, |quic| async move { quic.open_uni().await }),
            cancellations,
            quic,
        }
    }
}

/// Turns one of quinn's async methods that accept or open a stream into a poll function.
struct StreamSource<T>(BoxStream<'static, Result<T, ConnectionError>>);

impl<T> StreamSource<T> {
    fn new<F>(quic: &quinn::Connection, next: fn(quinn::Connection) -> F) -> Self
    where
        F: Future<Output = Result<T, ConnectionError>> + Send + 'static,
    {
        Self(stream::repeat(quic.clone()).then(next).boxed())
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<T, ConnectionErrorIncoming>> {
        let next = ready!(self.0.poll_next_unpin(context));
        Poll::Ready(next.unwrap_or(Err(ConnectionError::LocallyClosed)).map_err(connection_error))
    }
}

impl quic::Connection<Bytes> for Connection {
    type RecvStream = Receiver;
    type OpenStreams = Self;

    fn poll_accept_recv(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Receiver, ConnectionErrorIncoming>> {
        self.uni_streams.poll(context).map_ok(|stream| Receiver::new(stream, FrameSplitter::of_uni_stream()))
    }

    fn poll_accept_bidi(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<BidiStream, ConnectionErrorIncoming>> {
        self.requests.poll(context).map_ok(|(send, receive)| {
            let _ = self.cancellations.send(send.stopped().map(drop).boxed());
            let receiver = Receiver::new(receive, FrameSplitter::of_request());
            BidiStream(Sender { stream: send, writing: None }, receiver)
        })
    }

    fn opener(&self) -> Self {
        Self::new(self.quic.clone(), self.cancellations.clone())
    }
}

impl quic::OpenStreams<Bytes> for Connection {
    type BidiStream = BidiStream;
    type SendStream = Sender;

    fn poll_open_bidi(&mut self, _: &mut Context<'_>) -> Polled<BidiStream> {
        Poll::Ready(Err(StreamErrorIncoming::Unknown("a server makes no requests".into())))
    }

    fn poll_open_send(&mut self, context: &mut Context<'_>) -> Polled<Sender> {
        let opened = self.opened_streams.poll(context).map_ok(|stream| Sender { stream, writing: None });
        opened.map_err(|connection_error| StreamErrorIncoming::ConnectionErrorIncoming { connection_error })
    }

    fn close(&mut self, code: Code, reason: &[u8]) {
        self.quic.close(varint(code.value()), reason);
    }
}

pub(super) struct Receiver {
    stream: quinn::RecvStream,
    frames: FrameSplitter,
    unread: Bytes,
}

impl Receiver {
    fn new(stream: quinn::RecvStream, frames: FrameSplitter) -> Self {
        Self { stream, frames, unread: Bytes::new() }
    }
}

impl quic::RecvStream for Receiver {
    type Buf = Bytes;

    fn poll_data(&mut self, context: &mut Context<'_>) -> Polled<Option<Bytes>> {
        loop {
            match self.frames.next_piece(&mut self.unread) {
                Ok(None) => {}
                Ok(piece) => return Poll::Ready(Ok(piece)),
                Err(TooLong) => {
                    let error_code = Code::H3_EXCESSIVE_LOAD.value();
                    self.stop_sending(error_code);
                    return Poll::Ready(Err(StreamErrorIncoming::StreamTerminated { error_code }));
                }
            }
            // `read_chunk` keeps no state between polls, so each poll can use a new future.
            self.unread = match ready!(pin!(self.stream.read_chunk(usize::MAX, true)).poll(context)) {
                Ok(Some(chunk)) => chunk.bytes,
                Ok(None) => return Poll::Ready(Ok(None)),
                Err(ReadError::Reset(code)) => return terminated(code),
                Err(ReadError::ConnectionLost(error)) => return lost(error),
                Err(error) => return Poll::Ready(Err(StreamErrorIncoming::Unknown(error.into()))),
            };
        }
    }

    fn stop_sending(&mut self, code: u64) {
        let _ = self.stream.stop(varint(code));
    }

    fn recv_id(&self) -> StreamId {
        stream_id(self.stream.id())
    }
}

pub(super) struct Sender {
    stream: quinn::SendStream,
    writing: Option<WriteBuf<Bytes>>,
}

impl quic::SendStream<Bytes> for Sender {
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Polled<()> {
        while let Some(data) = self.writing.as_mut().filter(|data| data.has_remaining()) {
            match ready!(Pin::new(&mut self.stream).poll_write(context, data.chunk())) {
                Ok(written) => data.advance(written),
                Err(WriteError::Stopped(code)) => return terminated(code),
                Err(WriteError::ConnectionLost(error)) => return lost(error),
                Err(error) => return Poll::Ready(Err(StreamErrorIncoming::Unknown(error.into()))),
            }
        }
        self.writing = None;
        Poll::Ready(Ok(()))
    }

    fn send_data<D: Into<WriteBuf<Bytes>>>(&mut self, data: D) -> Result<(), StreamErrorIncoming> {
        match self.writing.replace(data.into()) {
            None => Ok(()),
            Some(_) => Err(StreamErrorIncoming::Unknown("the last write had not ended".into())),
        }
    }

    fn poll_finish(&mut self, _: &mut Context<'_>) -> Polled<()> {
        Poll::Ready(self.stream.finish().map_err(|error| StreamErrorIncoming::Unknown(error.into())))
    }

    fn reset(&mut self, code: u64) {
        let _ = self.stream.reset(varint(code));
    }

    fn send_id(&self) -> StreamId {
        stream_id(self.stream.id())
    }
}

pub(super) struct BidiStream(Sender, Receiver);

impl quic::BidiStream<Bytes> for BidiStream {
    type SendStream = Sender;
    type RecvStream = Receiver;

    fn split(self) -> (Sender, Receiver) {
        (self.0, self.1)
    }
}

impl quic::SendStream<Bytes> for BidiStream {
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Polled<()> {
        self.0.poll_ready(context)
    }

    fn send_data<D: Into<WriteBuf<Bytes>>>(&mut self, data: D) -> Result<(), StreamErrorIncoming> {
        self.0.send_data(data)
    }

    fn poll_finish(&mut self, context: &mut Context<'_>) -> Polled<()> {
        self.0.poll_finish(context)
    }

    fn reset(&mut self, code: u64) {
        self.0.reset(code);
    }

    fn send_id(&self) -> StreamId {
        self.0.send_id()
    }
}

impl quic::RecvStream for BidiStream {
    type Buf = Bytes;

    fn poll_data(&mut self, context: &mut Context<'_>) -> Polled<Option<Bytes>> {
        self.1.poll_data(context)
    }

    fn stop_sending(&mut self, code: u64) {
        self.1.stop_sending(code);
    }

    fn recv_id(&self) -> StreamId {
        self.1.recv_id()
    }
}

fn terminated<T>(code: VarInt) -> Polled<T> {
    Poll::Ready(Err(StreamErrorIncoming::StreamTerminated { error_code: code.into_inner() }))
}

fn lost<T>(error: ConnectionError) -> Polled<T> {
    let connection_error = connection_error(error);
    Poll::Ready(Err(StreamErrorIncoming::ConnectionErrorIncoming { connection_error }))
}

fn connection_error(error: ConnectionError) -> ConnectionErrorIncoming {
    match error {
        ConnectionError::ApplicationClosed(close) => {
            ConnectionErrorIncoming::ApplicationClose { error_code: close.error_code.into_inner() }
        }
        ConnectionError::TimedOut => ConnectionErrorIncoming::Timeout,
        error => ConnectionErrorIncoming::Undefined(Arc::new(error)),
    }
}

fn varint(code: u64) -> VarInt {
    VarInt::from_u64(code).unwrap_or(VarInt::MAX)
}

fn stream_id(id: quinn::StreamId) -> StreamId {
    u64::from(id).try_into().expect("QUIC and HTTP/3 have the same stream ids")
}
