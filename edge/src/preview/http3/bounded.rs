//! Limits the size of HTTP/3 frames as they arrive. The h3 crate buffers a frame whole, whatever length
//! it claims, and only then applies its own limit on headers.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h3::error::Code;
use h3::quic::{self, ConnectionErrorIncoming, StreamErrorIncoming, StreamId, WriteBuf};

use crate::forward::MAX_HEAD_BYTES;

const DATA_FRAME: u64 = 0;
const CONTROL_STREAM: u64 = 0;

/// A QUIC connection or stream, with a gauge on what is received.
pub(super) struct Bounded<T> {
    inner: T,
    gauge: Gauge,
}

impl<T> Bounded<T> {
    pub(super) fn connection(inner: T) -> Self {
        Self::expecting(Part::Unframed, inner)
    }

    fn expecting(part: Part, inner: T) -> Self {
        Self { inner, gauge: Gauge { part, number: 0, number_bytes_left: 0 } }
    }
}

/// Follows the framing of one stream.
struct Gauge {
    part: Part,
    /// The variable-length integer that is being read.
    number: u64,
    number_bytes_left: u8,
}

#[derive(Clone, Copy)]
enum Part {
    StreamType,
    FrameType,
    Length { is_data: bool },
    Payload { left: u64 },
    Unframed,
}

impl Gauge {
    /// Whether these bytes announce no frame that is too long. Data is streamed, and may have any length.
    fn admits(&mut self, mut bytes: &[u8]) -> bool {
        while let Some(&byte) = bytes.first() {
            let taken = match self.part {
                Part::Unframed => return true,
                Part::Payload { left } => {
                    let taken = left.min(bytes.len() as u64);
                    self.part =
                        if taken == left { Part::FrameType } else { Part::Payload { left: left - taken } };
                    taken as usize
                }
                part => {
                    self.part = match (part, self.read_number(byte)) {
                        (part, None) => part,
                        (Part::StreamType, Some(CONTROL_STREAM)) => Part::FrameType,
                        (Part::FrameType, Some(kind)) => Part::Length { is_data: kind == DATA_FRAME },
                        (Part::Length { is_data: false }, Some(length)) if length > MAX_HEAD_BYTES as u64 => {
                            return false;
                        }
                        (Part::Length { .. }, Some(left)) => Part::Payload { left },
                        _ => Part::Unframed,
                    };
                    1
                }
            };
            bytes = &bytes[taken..];
        }
        true
    }

    /// The top two bits of the first byte say whether a number has 1, 2, 4 or 8 bytes.
    fn read_number(&mut self, byte: u8) -> Option<u64> {
        (self.number, self.number_bytes_left) = match self.number_bytes_left {
            0 => (u64::from(byte & 0x3f), (1 << (byte >> 6)) - 1),
            left => (self.number << 8 | u64::from(byte), left - 1),
        };
        (self.number_bytes_left == 0).then_some(self.number)
    }
}

impl<T: quic::RecvStream<Buf = Bytes>> quic::RecvStream for Bounded<T> {
    type Buf = Bytes;

    fn poll_data(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, StreamErrorIncoming>> {
        Poll::Ready(match ready!(self.inner.poll_data(context))? {
            Some(bytes) if !self.gauge.admits(&bytes) => {
                self.inner.stop_sending(Code::H3_EXCESSIVE_LOAD.value());
                Err(StreamErrorIncoming::StreamTerminated { error_code: Code::H3_EXCESSIVE_LOAD.value() })
            }
            bytes => Ok(bytes),
        })
    }

    fn stop_sending(&mut self, code: u64) {
        self.inner.stop_sending(code);
    }

    fn recv_id(&self) -> StreamId {
        self.inner.recv_id()
    }
}

impl<T: quic::SendStream<Bytes>> quic::SendStream<Bytes> for Bounded<T> {
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        self.inner.poll_ready(context)
    }

    fn send_data<D: Into<WriteBuf<Bytes>>>(&mut self, data: D) -> Result<(), StreamErrorIncoming> {
        self.inner.send_data(data)
    }

    fn poll_finish(&mut self, context: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        self.inner.poll_finish(context)
    }

    fn reset(&mut self, code: u64) {
        self.inner.reset(code);
    }

    fn send_id(&self) -> StreamId {
        self.inner.send_id()
    }
}

impl quic::BidiStream<Bytes> for Bounded<h3_quinn::BidiStream<Bytes>> {
    type SendStream = h3_quinn::SendStream<Bytes>;
    type RecvStream = Bounded<h3_quinn::RecvStream>;

    fn split(self) -> (Self::SendStream, Self::RecvStream) {
        let (send, inner) = self.inner.split();
        (send, Bounded { inner, gauge: self.gauge })
    }
}

impl<T: quic::OpenStreams<Bytes, BidiStream: quic::RecvStream<Buf = Bytes>>> quic::OpenStreams<Bytes>
    for Bounded<T>
{
    type BidiStream = Bounded<T::BidiStream>;
    type SendStream = T::SendStream;

    fn poll_open_bidi(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Self::BidiStream, StreamErrorIncoming>> {
        self.inner.poll_open_bidi(context).map_ok(|stream| Bounded::expecting(Part::FrameType, stream))
    }

    fn poll_open_send(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Self::SendStream, StreamErrorIncoming>> {
        self.inner.poll_open_send(context)
    }

    fn close(&mut self, code: Code, reason: &[u8]) {
        self.inner.close(code, reason);
    }
}

impl quic::Connection<Bytes> for Bounded<h3_quinn::Connection> {
    type RecvStream = Bounded<h3_quinn::RecvStream>;
    type OpenStreams = Bounded<h3_quinn::OpenStreams>;

    fn poll_accept_recv(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Self::RecvStream, ConnectionErrorIncoming>> {
        quic::Connection::<Bytes>::poll_accept_recv(&mut self.inner, context)
            .map_ok(|stream| Bounded::expecting(Part::StreamType, stream))
    }

    fn poll_accept_bidi(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Result<Self::BidiStream, ConnectionErrorIncoming>> {
        self.inner.poll_accept_bidi(context).map_ok(|stream| Bounded::expecting(Part::FrameType, stream))
    }

    fn opener(&self) -> Self::OpenStreams {
        Bounded::connection(quic::Connection::<Bytes>::opener(&self.inner))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_data_may_be_long_however_the_bytes_are_cut() {
        // A length of 1 MiB, and a short frame whose payload looks like the start of a long one.
        let (long, short) = ([0x80, 0x10, 0, 0], [1, 5, 1, 0x80, 0x10, 0, 0]);
        for (part, bytes, is_admitted) in [
            (Part::FrameType, [&short[..], &[0, 0], &[0], &long].concat(), true),
            (Part::FrameType, [&short[..], &[0, 0], &[1], &long].concat(), false),
            (Part::StreamType, [&[0, 4][..], &long].concat(), false),
            (Part::StreamType, [&[2, 4][..], &long].concat(), true),
        ] {
            for size in 1..=bytes.len() {
                let mut gauge = Bounded::expecting(part, ()).gauge;
                assert_eq!(
                    bytes.chunks(size).all(|chunk| gauge.admits(chunk)),
                    is_admitted,
                    "{bytes:?} by {size}"
                );
            }
        }
    }
}
