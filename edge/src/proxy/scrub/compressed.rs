//! Scrubs a compressed response. The body is decoded only to be searched, and the original bytes are forwarded, so
//! that a downloaded file keeps its checksum.
//!
//! If a secret is found before the response's head has been sent, the body is forwarded decoded and masked. If a
//! secret is found later, the response is aborted before the compressed bytes that hold the secret.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::stream::{self, StreamExt};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap};
use http::{StatusCode, response};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Frame;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::coop::consume_budget;

use super::{Framing, Scrubber, SecretFinder};
use crate::proxy::decoder::{ContentEncoding, Decoder};
use crate::proxy::{Body, BoxError};

/// The response's head is held back until this much of the body has been searched, or until [`LOOKAHEAD_TIMEOUT`].
const LOOKAHEAD_BYTES: usize = 256 << 10;
const LOOKAHEAD_TIMEOUT: Duration = Duration::from_secs(1);
/// Zstandard yields nothing of a block until it has all of it, and a block takes up to 128 KiB.
const ZSTD_HOLD_BYTES: usize = 160 << 10;
const MAX_HELD_BYTES: usize = 2 << 20;

/// Returns the body to send in place of `body`. `permit` is held for as long as a decoder exists.
pub(super) async fn body(
    head: &mut response::Parts,
    body: Body,
    encodings: &[ContentEncoding],
    finder: SecretFinder,
    permit: Option<OwnedSemaphorePermit>,
) -> Result<Body, &'static str> {
    let (headers, is_range) = (&mut head.headers, head.status == StatusCode::PARTIAL_CONTENT);
    // Server-sent events have no checksum to keep and must not be delayed, so they are always decoded.
    let is_live =
        headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
    let mut search = Search::new(body, encodings, finder, is_range);
    if !is_live {
        let _ = tokio::time::timeout(LOOKAHEAD_TIMEOUT, search.look_ahead()).await;
    }
    if is_live || search.scrubber.has_found() {
        headers.remove(CONTENT_ENCODING);
        headers.remove(CONTENT_LENGTH);
        return Ok(decoded(search.rewind(), Decoder::new(encodings), permit));
    } else if let Some(Err(_)) = search.end {
        return Err("its compressed response is incomplete, or cannot be decoded for scrubbing");
    }
    let frames = stream::try_unfold((search, permit), async |(mut search, permit)| {
        Ok::<_, BoxError>(search.next_frame().await?.map(|frame| (frame, (search, permit))))
    });
    Ok(StreamBody::new(frames).boxed_unsync())
}

/// Reads a compressed body, and holds back its bytes until their decoded form is known to hold no secret.
struct Search {
    body: Body,
    /// `None` after a tolerated decoding error. The rest of the body is then forwarded unsearched.
    decoder: Option<Decoder>,
    /// Whether a decoding error is tolerated. It is for a range, which may start anywhere, and for gzip, where no
    /// client can decode more than this decoder. Clients do decode raw deflate and larger Zstandard windows, so
    /// errors there must abort the response.
    may_be_undecodable: bool,
    /// Whether the decoder has more to yield.
    is_decoding: bool,
    scrubber: Scrubber,
    held: BytesMut,
    /// How many compressed bytes have been forwarded. `held` starts at this offset.
    sent: usize,
    /// How many bytes the decoder has yielded.
    decoded: usize,
    /// How many of the decoded bytes the scrubber has released as free of secrets.
    cleared: usize,
    /// Pairs of an offset in the compressed body and the decoded length of the body up to that offset.
    checkpoints: VecDeque<(usize, usize)>,
    /// How many compressed bytes before a checkpoint the decoder may have buffered without decoding them.
    lag: usize,
    /// Set when the body has ended: its trailers, if any, or its error.
    end: Option<Result<Option<HeaderMap>, BoxError>>,
}

impl Search {
    fn new(body: Body, encodings: &[ContentEncoding], finder: SecretFinder, is_range: bool) -> Self {
        Self {
            body,
            decoder: Some(Decoder::new(encodings)),
            may_be_undecodable: is_range || encodings == [ContentEncoding::Gzip],
            is_decoding: false,
            scrubber: Scrubber::new(finder, Framing::None),
            held: BytesMut::new(),
            sent: 0,
            decoded: 0,
            cleared: 0,
            checkpoints: VecDeque::new(),
            lag: if encodings.contains(&ContentEncoding::Zstd) { ZSTD_HOLD_BYTES } else { 0 },
            end: None,
        }
    }

    /// Searches the start of the body. Cancel safe.
    async fn look_ahead(&mut self) {
        while self.end.is_none()
            && !self.scrubber.has_found()
            && (self.is_decoding || self.held.len() < LOOKAHEAD_BYTES)
        {
            self.step().await;
        }
    }

    async fn next_frame(&mut self) -> Result<Option<Frame<Bytes>>, BoxError> {
        loop {
            if self.scrubber.has_found() {
                return Err("it holds a secret".into());
            }
            let clean = self.take_clean();
            if !clean.is_empty() {
                return Ok(Some(Frame::data(clean)));
            } else if let Some(end) = &mut self.end {
                return Ok(std::mem::replace(end, Ok(None))?.map(Frame::trailers));
            } else if self.held.len() > MAX_HELD_BYTES {
                return Err("a long part of it decodes to nothing".into());
            }
            self.step().await;
        }
    }

    /// Searches one decoded piece, or else reads one frame.
    async fn step(&mut self) {
        if let Some(decoder) = self.decoder.as_mut().filter(|_| self.is_decoding) {
            match decoder.next() {
                Ok(Some(piece)) => {
                    self.decoded += piece.len();
                    self.cleared += self.scrubber.scrub_chunk(piece, false).map_or(0, |clean| clean.len());
                }
                Ok(None) => self.add_checkpoint(),
                Err(_) if self.may_be_undecodable => (self.decoder, self.is_decoding) = (None, false),
                Err(error) => {
                    self.end = Some(Err(format!("it cannot be decoded for scrubbing: {error}").into()))
                }
            }
            return consume_budget().await;
        }
        match self.body.frame().await.transpose().map(|frame| frame.map(Frame::into_data)) {
            Ok(Some(Ok(chunk))) => {
                self.held.extend_from_slice(&chunk);
                self.decoder.iter_mut().for_each(|decoder| decoder.feed(chunk.clone()));
                self.is_decoding = self.decoder.is_some();
            }
            Ok(last) => self.end = Some(Ok(last.and_then(|last| last.err()?.into_trailers().ok()))),
            Err(error) => self.end = Some(Err(error)),
        }
    }

    fn add_checkpoint(&mut self) {
        self.is_decoding = false;
        self.checkpoints.pop_back_if(|(_, decoded)| *decoded == self.decoded);
        self.checkpoints.push_back((self.sent + self.held.len(), self.decoded));
    }

    fn take_clean(&mut self) -> Bytes {
        let mut end = self.sent;
        while let Some((offset, _)) = self.checkpoints.pop_front_if(|(_, decoded)| *decoded <= self.cleared) {
            end = end.max(offset.saturating_sub(self.lag));
        }
        if self.decoder.is_none() || matches!(self.end, Some(Ok(_))) {
            end = self.sent + self.held.len();
        }
        self.held.split_to(end - std::mem::replace(&mut self.sent, end)).freeze()
    }

    /// The whole body, from its first byte. Valid only while no bytes have been forwarded.
    fn rewind(self) -> Body {
        let start = stream::iter([Ok(Frame::data(self.held.freeze()))]);
        match self.end {
            Some(end) => {
                let end = end.transpose().map(|trailers| trailers.map(Frame::trailers));
                StreamBody::new(start.chain(stream::iter(end))).boxed_unsync()
            }
            None => StreamBody::new(start.chain(BodyStream::new(self.body))).boxed_unsync(),
        }
    }
}

fn decoded(body: Body, decoder: Decoder, permit: Option<OwnedSemaphorePermit>) -> Body {
    let frames = stream::try_unfold((body, decoder, permit), async |(mut body, mut decoder, permit)| {
        loop {
            consume_budget().await;
            let frame = match decoder.next()? {
                Some(piece) if piece.is_empty() => continue,
                Some(piece) => Frame::data(piece),
                None => match body.frame().await.transpose()?.map(Frame::into_data) {
                    Some(Ok(chunk)) => {
                        decoder.feed(chunk);
                        continue;
                    }
                    _ if !decoder.is_complete() => {
                        return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
                    }
                    Some(Err(trailers)) => trailers,
                    None => return Ok::<_, BoxError>(None),
                },
            };
            return Ok(Some((frame, (body, decoder, permit))));
        }
    });
    StreamBody::new(frames).boxed_unsync()
}

#[cfg(test)]
mod tests {
    use compression_codecs::core::Level;
    use compression_codecs::core::util::{PartialBuffer, WriteBuffer};
    use compression_codecs::{BrotliEncoder, EncodeV2, GzipEncoder, ZlibEncoder, ZstdEncoder, brotli};
    use porthole_config::Secret;

    use super::*;

    const KEY: &str = "sk-live-4f9a1c7e52b8d306";
    const ENCODINGS: [&[ContentEncoding]; 5] = [
        &[ContentEncoding::Gzip],
        &[ContentEncoding::Deflate],
        &[ContentEncoding::Brotli],
        &[ContentEncoding::Zstd],
        &[ContentEncoding::Zstd, ContentEncoding::Gzip],
    ];

    fn encode(text: &[u8], encodings: &[ContentEncoding]) -> Vec<u8> {
        encode_with(text, encodings, Level::Fastest)
    }

    fn encode_with(text: &[u8], encodings: &[ContentEncoding], deflate_level: Level) -> Vec<u8> {
        encodings.iter().fold(text.to_vec(), |text, encoding| {
            let mut encoder: Box<dyn EncodeV2> = match encoding {
                ContentEncoding::Gzip => Box::new(GzipEncoder::new(deflate_level.into())),
                ContentEncoding::Deflate => Box::new(ZlibEncoder::new(deflate_level.into())),
                ContentEncoding::Brotli => Box::new(BrotliEncoder::new(
                    brotli::params::EncoderParams::default().quality(Level::Fastest),
                )),
                ContentEncoding::Zstd => Box::new(ZstdEncoder::new(1)),
            };
            let mut encoded = vec![0; 2 * text.len() + 1024];
            let (mut input, mut output) =
                (PartialBuffer::new(&text[..]), WriteBuffer::new_initialized(&mut encoded));
            while !input.unwritten().is_empty() {
                encoder.encode(&mut input, &mut output).unwrap();
            }
            while !encoder.finish(&mut output).unwrap() {}
            output.written().to_vec()
        })
    }

    /// Pseudo-random bytes, which do not compress and hold no long word.
    fn noise(length: usize) -> Vec<u8> {
        let states =
            std::iter::successors(Some(1_u64), |state| Some(state.wrapping_mul(6364136223846793005) + 1));
        states.map(|state| (state >> 56) as u8).take(length).collect()
    }

    /// Returns the bytes that the guest receives, whether they are still compressed, and whether the body ends
    /// without an error.
    async fn pass(
        status: u16,
        sent: &[u8],
        size: usize,
        encodings: &[ContentEncoding],
    ) -> (Vec<u8>, bool, bool) {
        let chunks: Vec<_> =
            sent.chunks(size).map(|chunk| Ok(Frame::data(Bytes::copy_from_slice(chunk)))).collect();
        let head = http::Response::builder().status(status).header(CONTENT_ENCODING, "any");
        let (mut head, ()) = head.body(()).unwrap().into_parts();
        let finder = SecretFinder::of(&[Secret::new(KEY.into())]).unwrap();
        let sent = StreamBody::new(stream::iter(chunks)).boxed_unsync();
        let Ok(mut body) = body(&mut head, sent, encodings, finder, None).await else {
            return Default::default();
        };
        let mut passed = Vec::new();
        loop {
            match body.frame().await {
                Some(Ok(frame)) => passed.extend(frame.into_data().unwrap()),
                end => return (passed, head.headers.contains_key(CONTENT_ENCODING), end.is_none()),
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_clean_file_passes_byte_for_byte_and_so_does_any_range_of_it() {
        for encodings in ENCODINGS {
            for (length, size) in [(0, 1), (300, 1), (600_000, 16_001)] {
                let file = encode(&noise(length), encodings);
                for sent in [&file[..], &file[..file.len() / 2], &file[file.len() / 2..], &file.repeat(2)] {
                    assert!(
                        pass(206, sent, size, encodings).await == (sent.to_vec(), true, true),
                        "{encodings:?} {length}"
                    );
                }
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn raw_deflate_is_refused_because_clients_can_decode_it() {
        let raw = &encode(KEY.as_bytes(), &[ContentEncoding::Deflate])[2..];
        assert_eq!(pass(200, raw, 1000, &[ContentEncoding::Deflate]).await, (Vec::new(), false, false));
    }

    #[tokio::test(start_paused = true)]
    async fn a_response_with_an_early_secret_is_decoded() {
        for encodings in ENCODINGS {
            for text in [format!("before {KEY} after"), format!("at the end {KEY}")] {
                for size in [1, 1000] {
                    let passed = pass(200, &encode(text.as_bytes(), encodings), size, encodings).await;
                    assert_eq!(passed, (text.clone().into_bytes(), false, true), "{encodings:?}");
                }
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_response_with_a_late_secret_is_aborted_before_the_secret() {
        for encodings in ENCODINGS {
            let text = [&noise(500_000), KEY.as_bytes(), &noise(200_000)].concat();
            // The key must be found in the compressed file. Brotli and Zstandard store noise verbatim, whereas
            // deflate's fastest level may Huffman-code it.
            let file = encode_with(&text, encodings, Level::Default);
            let start = memchr::memmem::find(&file, KEY.as_bytes()).unwrap();
            for size in [4096, (start + 10) / 2] {
                let (passed, is_compressed, is_whole) = pass(200, &file, size, encodings).await;
                assert!(!is_compressed || (!is_whole && passed.len() <= start), "{encodings:?} by {size}");
                assert!(is_compressed || size > 4096);
            }
        }
    }
}
