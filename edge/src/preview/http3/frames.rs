//! Splits an HTTP/3 stream at frame boundaries before the h3 crate reads it, to work around three faults of that
//! crate.
//!
//! h3 buffers a whole frame whatever length the frame claims, reads ahead without bound when one chunk holds many
//! frames, and takes an empty DATA frame for the end of the body.

use bytes::{Buf, Bytes};

use crate::proxy::MAX_HEAD_BYTES;

const DATA_FRAME: u64 = 0;
const CONTROL_STREAM: u64 = 0;

pub(super) struct FrameSplitter {
    part: Part,
    /// The bytes received so far of the stream's type, or of a frame's type and length.
    header: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Part {
    StreamType,
    Header,
    Payload { left: u64 },
    Unframed,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct TooLong;

impl FrameSplitter {
    pub(super) fn of_request() -> Self {
        Self { part: Part::Header, header: Vec::new() }
    }

    pub(super) fn of_uni_stream() -> Self {
        Self { part: Part::StreamType, header: Vec::new() }
    }

    /// Takes one frame header, or part of one payload, from `input`. `None` once `input` is empty.
    pub(super) fn next_piece(&mut self, input: &mut Bytes) -> Result<Option<Bytes>, TooLong> {
        while !input.is_empty() {
            match self.part {
                Part::Unframed => return Ok(Some(std::mem::take(input))),
                Part::Payload { left } => {
                    let piece = input.split_to(left.min(input.len() as u64) as usize);
                    self.expect_payload(left - piece.len() as u64);
                    return Ok(Some(piece));
                }
                Part::StreamType | Part::Header => self.header.push(input.get_u8()),
            }
            let mut header = &self.header[..];
            match (self.part, read_varint(&mut header), read_varint(&mut header)) {
                (Part::StreamType, Some(CONTROL_STREAM), _) => self.part = Part::Header,
                (Part::StreamType, Some(_), _) => self.part = Part::Unframed,
                (_, Some(DATA_FRAME), Some(0)) => {
                    self.header.clear();
                    continue;
                }
                (_, Some(kind), Some(length)) if kind != DATA_FRAME && length > MAX_HEAD_BYTES as u64 => {
                    return Err(TooLong);
                }
                (_, Some(_), Some(length)) => self.expect_payload(length),
                _ => continue,
            }
            return Ok(Some(std::mem::take(&mut self.header).into()));
        }
        Ok(None)
    }

    fn expect_payload(&mut self, left: u64) {
        self.part = if left == 0 { Part::Header } else { Part::Payload { left } };
    }
}

/// Reads a QUIC variable-length integer, whose top two bits say whether it has 1, 2, 4 or 8 bytes.
fn read_varint(bytes: &mut &[u8]) -> Option<u64> {
    let first = *bytes.first()?;
    let rest = &bytes.split_off(..1 << (first >> 6))?[1..];
    Some(rest.iter().fold(u64::from(first & 0x3f), |value, byte| value << 8 | u64::from(*byte)))
}

#[cfg(any(test, fuzzing))]
pub(super) mod invariants {
    use super::*;

    /// The output does not depend on how the input is chunked, and splitting the output again changes nothing.
    pub(crate) fn check(bytes: &[u8]) {
        for start in [FrameSplitter::of_request, FrameSplitter::of_uni_stream] {
            let passed = |bytes: &[u8], size| {
                let pieces = split(start(), bytes, size)?;
                assert!(!pieces.iter().any(Bytes::is_empty));
                Ok::<_, TooLong>(pieces.concat())
            };
            let whole = passed(bytes, usize::MAX);
            assert!([1, 3, 16].into_iter().all(|size| passed(bytes, size) == whole));
            if let Ok(whole) = whole {
                let mut sent = bytes.iter();
                assert!(
                    whole.iter().all(|byte| sent.any(|sent| sent == byte)),
                    "bytes are only ever left out"
                );
                assert_eq!(passed(&whole, usize::MAX), Ok(whole));
            }
        }
    }

    pub(super) fn split(mut frames: FrameSplitter, bytes: &[u8], size: usize) -> Result<Vec<Bytes>, TooLong> {
        let mut pieces = Vec::new();
        for mut chunk in bytes.chunks(size).map(Bytes::copy_from_slice) {
            while let Some(piece) = frames.next_piece(&mut chunk)? {
                pieces.push(piece);
            }
        }
        Ok(pieces)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::invariants::split;
    use super::*;

    const MEBIBYTE: [u8; 4] = [0x80, 0x10, 0, 0];

    #[test]
    fn frames_are_split_and_empty_data_frames_are_dropped() {
        let pieces = split(FrameSplitter::of_request(), &[1, 2, 7, 7, 0, 0, 0, 1, 8, 0, 1, 9], 100).unwrap();
        assert_eq!(pieces, [&[1, 2][..], &[7, 7], &[0, 1], &[8], &[0, 1], &[9]]);
    }

    #[test]
    fn only_data_may_be_long_however_the_bytes_arrive() {
        // A short frame whose payload looks like the header of a long frame.
        let short = [1, 5, 1, 0x80, 0x10, 0, 0];
        for (start, bytes, is_admitted) in [
            (
                FrameSplitter::of_request as fn() -> FrameSplitter,
                [&short[..], &[0], &MEBIBYTE].concat(),
                true,
            ),
            (FrameSplitter::of_request, [&short[..], &[1], &MEBIBYTE].concat(), false),
            (FrameSplitter::of_uni_stream, [&[0, 4][..], &MEBIBYTE].concat(), false),
            (FrameSplitter::of_uni_stream, [&[2, 4][..], &MEBIBYTE].concat(), true),
        ] {
            for size in 1..=bytes.len() {
                assert_eq!(
                    split(start(), &bytes, size).ok().map(|pieces| pieces.concat()),
                    is_admitted.then(|| bytes.clone())
                );
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn splitting_does_not_depend_on_chunk_boundaries(
            bytes in vec(select(&[0, 0, 0, 1, 2, 0x40, 0x80, 0xc0]), 0..40),
        ) {
            invariants::check(&bytes);
        }
    }
}
