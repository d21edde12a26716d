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

/// A QUIC stream's sending and receiving halves, with `()` for a half that it lacks.
pub(super) struct Stream<S, R>(S, R);
type BidiStream = Stream<SendHalf, ReceiveHalf>;
pub(super) type Sender = Stream<SendHalf, ()>;
pub(super) type Receiver = Stream<(), ReceiveHalf>;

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
        let receiver = |stream| Stream((), ReceiveHalf::new(stream, FrameSplitter::of_uni_stream()));
        self.uni_streams.poll(context).map_ok(receiver)
    }

    fn poll_accept_bidi(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<BidiStream, ConnectionErrorIncoming>> {
        self.requests.poll(context).map_ok(|(send, receive)| {
            let _ = self.cancellations.send(send.stopped().map(drop).boxed());
            let receiver = ReceiveHalf::new(receive, FrameSplitter::of_request());
            Stream(SendHalf { stream: send, writing: None }, receiver)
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
        let opened =
            self.opened_streams.poll(context).map_ok(|stream| Stream(SendHalf { stream, writing: None }, ()));
        opened.map_err(|connection_error| StreamErrorIncoming::ConnectionErrorIncoming { connection_error })
    }

    fn close(&mut self, code: Code, reason: &[u8]) {
        self.quic.close(varint(code.value()), reason);
    }
}

pub(super) struct ReceiveHalf {
    stream: quinn::RecvStream,
    frames: FrameSplitter,
    unread: Bytes,
}

impl ReceiveHalf {
    fn new(stream: quinn::RecvStream, frames: FrameSplitter) -> Self {
        Self { stream, frames, unread: Bytes::new() }
    }
}

impl<S> quic::RecvStream for Stream<S, ReceiveHalf> {
    type Buf = Bytes;

    fn poll_data(&mut self, context: &mut Context<'_>) -> Polled<Option<Bytes>> {
        loop {
            match self.1.frames.next_piece(&mut self.1.unread) {
                Ok(None) => {}
                Ok(piece) => return Poll::Ready(Ok(piece)),
                Err(TooLong) => {
                    let error_code = Code::H3_EXCESSIVE_LOAD.value();
                    self.stop_sending(error_code);
                    return Poll::Ready(Err(StreamErrorIncoming::StreamTerminated { error_code }));
                }
            }
            // `read_chunk` keeps no state between polls, so each poll can use a new future.
            self.1.unread = match ready!(pin!(self.1.stream.read_chunk(usize::MAX, true)).poll(context)) {
                Ok(Some(chunk)) => chunk.bytes,
                Ok(None) => return Poll::Ready(Ok(None)),
                Err(ReadError::Reset(code)) => return terminated(code),
                Err(ReadError::ConnectionLost(error)) => return lost(error),
                Err(error) => return Poll::Ready(Err(StreamErrorIncoming::Unknown(error.into()))),
            };
        }
    }

    fn stop_sending(&mut self, code: u64) {
        let _ = self.1.stream.stop(varint(code));
    }

    fn recv_id(&self) -> StreamId {
        stream_id(self.1.stream.id())
    }
}

pub(super) struct SendHalf {
    stream: quinn::SendStream,
    writing: Option<WriteBuf<Bytes>>,
}

impl<R> quic::SendStream<Bytes> for Stream<SendHalf, R> {
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Polled<()> {
        while let Some(data) = self.0.writing.as_mut().filter(|data| data.has_remaining()) {
            match ready!(Pin::new(&mut self.0.stream).poll_write(context, data.chunk())) {
                Ok(written) => data.advance(written),
                Err(WriteError::Stopped(code)) => return terminated(code),
                Err(WriteError::ConnectionLost(error)) => return lost(error),
                Err(error) => return Poll::Ready(Err(StreamErrorIncoming::Unknown(error.into()))),
            }
        }
        self.0.writing = None;
        Poll::Ready(Ok(()))
    }

    fn send_data<D: Into<WriteBuf<Bytes>>>(&mut self, data: D) -> Result<(), StreamErrorIncoming> {
        match self.0.writing.replace(data.into()) {
            None => Ok(()),
            Some(_) => Err(StreamErrorIncoming::Unknown("the last write had not ended".into())),
        }
    }

    fn poll_finish(&mut self, _: &mut Context<'_>) -> Polled<()> {
        Poll::Ready(self.0.stream.finish().map_err(|error| StreamErrorIncoming::Unknown(error.into())))
    }

    fn reset(&mut self, code: u64) {
        let _ = self.0.stream.reset(varint(code));
    }

    fn send_id(&self) -> StreamId {
        stream_id(self.0.stream.id())
    }
}

impl quic::BidiStream<Bytes> for BidiStream {
    type SendStream = Sender;
    type RecvStream = Receiver;

    fn split(self) -> (Sender, Receiver) {
        (Stream(self.0, ()), Stream((), self.1))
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
