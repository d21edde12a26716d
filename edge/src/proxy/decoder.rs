//! Decodes a body's `Content-Encoding`, in pieces of bounded size.

use std::io;

use bytes::{Buf, Bytes};
use compression_codecs::core::util::{PartialBuffer, WriteBuffer};
use compression_codecs::zstd::params::DParameter;
use compression_codecs::{BrotliDecoder, DecodeV2, GzipDecoder, ZlibDecoder, ZstdDecoder};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;

const PIECE_BYTES: usize = 32 * 1024;
const MAX_ENCODINGS: usize = 2;
/// 16 MiB, which is also Brotli's largest window.
const MAX_ZSTD_WINDOW_LOG: u32 = 24;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ContentEncoding {
    Gzip,
    Deflate,
    Brotli,
    Zstd,
}

impl ContentEncoding {
    /// The response's encodings, in the order in which they were applied. Unknown names are ignored: object stores
    /// return whatever the uploader declared, such as `aws-chunked` or `UTF-8`, for uncompressed bytes.
    pub(crate) fn all_of(response: &HeaderMap) -> Result<Vec<Self>, &'static str> {
        let lists = response.get_all(CONTENT_ENCODING);
        let words = lists.iter().flat_map(|list| list.as_bytes().split(|byte| *byte == b','));
        let known: Vec<_> = words.filter_map(Self::named).collect();
        (known.len() <= MAX_ENCODINGS)
            .then_some(known)
            .ok_or("the response is compressed too many times to be scrubbed")
    }

    pub(crate) fn named(name: &[u8]) -> Option<Self> {
        match &name.trim_ascii().to_ascii_lowercase()[..] {
            b"gzip" | b"x-gzip" => Some(Self::Gzip),
            b"deflate" => Some(Self::Deflate),
            b"br" => Some(Self::Brotli),
            b"zstd" => Some(Self::Zstd),
            _ => None,
        }
    }

    /// Whether the decoder for this encoding may need many MiB of memory.
    pub(crate) fn has_large_window(self) -> bool {
        matches!(self, Self::Brotli | Self::Zstd)
    }
}

/// One stage for each encoding, the outermost first.
pub(crate) struct Decoder(Vec<Stage>);

struct Stage {
    codec: Box<dyn DecodeV2 + Send>,
    input: Bytes,
    /// Whether a gzip member or a Zstandard frame has just ended. Another member or frame may follow.
    is_at_end: bool,
}

impl Decoder {
    pub(crate) fn new(encodings: &[ContentEncoding]) -> Self {
        let stage = |encoding: &ContentEncoding| {
            let codec: Box<dyn DecodeV2 + Send> = match encoding {
                ContentEncoding::Gzip => Box::new(GzipDecoder::new()),
                ContentEncoding::Deflate => Box::new(ZlibDecoder::new()),
                ContentEncoding::Brotli => Box::new(BrotliDecoder::new()),
                ContentEncoding::Zstd => {
                    Box::new(ZstdDecoder::new_with_params(&[DParameter::window_log_max(MAX_ZSTD_WINDOW_LOG)]))
                }
            };
            Stage { codec, input: Bytes::new(), is_at_end: false }
        };
        Self(encodings.iter().rev().map(stage).collect())
    }

    /// Supplies more input. Call this only after [`Self::next`] has returned `None`.
    pub(crate) fn feed(&mut self, chunk: Bytes) {
        self.0[0].input = chunk;
    }

    /// The next decoded piece, or `None` when all input has been decoded. A piece may be empty, which keeps each call
    /// short.
    pub(crate) fn next(&mut self) -> io::Result<Option<Bytes>> {
        for position in (0..self.0.len()).rev() {
            let Some(piece) = self.0[position].next()? else { continue };
            let Some(inner) = self.0.get_mut(position + 1) else { return Ok(Some(piece)) };
            inner.input = piece;
            return Ok(Some(Bytes::new()));
        }
        Ok(None)
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.0.iter().all(|stage| stage.is_at_end)
    }
}

impl Stage {
    fn next(&mut self) -> io::Result<Option<Bytes>> {
        if self.is_at_end {
            if self.input.is_empty() {
                return Ok(None);
            }
            self.codec.reinit()?;
        }
        let mut piece = vec![0; PIECE_BYTES];
        let (mut input, mut output) =
            (PartialBuffer::new(&self.input[..]), WriteBuffer::new_initialized(&mut piece));
        let outcome = self.codec.decode(&mut input, &mut output);
        let (consumed, written) = (input.written_len(), output.written_len());
        self.is_at_end = match outcome {
            Ok(is_at_end) => is_at_end,
            // zlib reports an error when it has no input. After a real error, the output so far must still be
            // returned.
            Err(_) if self.input.is_empty() || written > 0 => false,
            Err(error) => return Err(error),
        };
        self.input.advance(consumed);
        piece.truncate(written);
        match (consumed + written, self.input.is_empty()) {
            (0, true) => Ok(None),
            (0, false) => Err(io::Error::other("the decoder makes no progress")),
            _ => Ok(Some(piece.into())),
        }
    }
}
