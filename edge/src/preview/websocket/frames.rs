//! Scans a WebSocket stream without buffering it, and recognises the frames that only keep a connection alive.

const TEXT: u8 = 1;
pub(super) const CLOSE: u8 = 8;
const PING: u8 = 9;
pub(super) const PONG: u8 = 10;
const FINAL: u8 = 0x80;
const OPCODE: u8 = 0x0f;

const MAX_HEADER_BYTES: usize = 14;
const MAX_CONTROL_PAYLOAD: u64 = 125;
const MAX_HEARTBEAT_PAYLOAD: u64 = 4096;
const HEARTBEAT_WORDS: [&str; 4] = ["ping", "pong", "heartbeat", "keepalive"];
const HEARTBEAT_KEYS: [&str; 4] = ["type", "event", "op", "action"];

/// What a run of scanned bytes is. Any payload here has been unmasked.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Piece {
    /// Application data. A frame that spans reads also counts as data, because the scanner holds nothing back.
    Data,
    Ping(Vec<u8>),
    Pong,
    Close(Vec<u8>),
    /// An application-level heartbeat: one of [`HEARTBEAT_WORDS`], either bare or as the value of one of
    /// [`HEARTBEAT_KEYS`] in a JSON object.
    Heartbeat(Vec<u8>),
}

#[derive(Default)]
pub(super) struct Scanner {
    /// The bytes received so far of the next frame's header.
    header: Vec<u8>,
    payload_left: u64,
    is_in_message: bool,
    has_closed: bool,
}

struct Header {
    first: u8,
    length: usize,
    payload_length: u64,
    mask: [u8; 4],
}

impl Scanner {
    /// Classifies the start of `bytes`, which must not be empty, and returns how many bytes the piece covers.
    pub(super) fn next(&mut self, bytes: &[u8]) -> (Piece, usize) {
        if self.payload_left > 0 {
            let length = self.payload_left.min(bytes.len() as u64);
            self.payload_left -= length;
            return (Piece::Data, length as usize);
        }
        let known = self.header.len();
        self.header.extend(&bytes[..bytes.len().min(MAX_HEADER_BYTES - known)]);
        let Some(header) = Header::parse(&self.header) else { return (Piece::Data, bytes.len()) };
        self.header.clear();
        self.has_closed |= header.first & OPCODE == CLOSE;
        if header.first & CLOSE == 0 {
            self.is_in_message = header.first & FINAL == 0;
        }
        match header.piece(bytes).filter(|_| known == 0) {
            Some(piece) => (piece, header.length + header.payload_length as usize),
            None => {
                self.payload_left = header.payload_length;
                (Piece::Data, header.length - known)
            }
        }
    }

    /// Whether a close frame has begun. No frame may follow it.
    pub(super) fn has_closed(&self) -> bool {
        self.has_closed
    }

    /// Whether the stream is at a message boundary, where the edge can insert a frame.
    pub(super) fn is_between_messages(&self) -> bool {
        self.header.is_empty() && self.payload_left == 0 && !self.is_in_message
    }
}

impl Header {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (&[first, second], rest) = bytes.split_first_chunk()?;
        let (payload_length, rest) = match second & 0x7f {
            126 => {
                rest.split_first_chunk().map(|(length, rest)| (u16::from_be_bytes(*length).into(), rest))?
            }
            127 => rest.split_first_chunk().map(|(length, rest)| (u64::from_be_bytes(*length), rest))?,
            length => (length.into(), rest),
        };
        let (mask, rest) = if second & 0x80 == 0 { (&[0; 4], rest) } else { rest.split_first_chunk()? };
        Some(Self { first, length: bytes.len() - rest.len(), payload_length, mask: *mask })
    }

    /// Classifies a complete frame. `None` for data, which includes fragments and compressed messages, since their
    /// first byte has other flags.
    fn piece(&self, frame: &[u8]) -> Option<Piece> {
        let payload = |limit: u64| -> Option<Vec<u8>> {
            let length = Some(self.payload_length).filter(|length| *length <= limit)? as usize;
            let masked = frame.get(self.length..self.length + length)?;
            Some(masked.iter().zip(self.mask.iter().cycle()).map(|(byte, mask)| byte ^ mask).collect())
        };
        match self.first ^ FINAL {
            TEXT => payload(MAX_HEARTBEAT_PAYLOAD).filter(|text| is_heartbeat(text)).map(Piece::Heartbeat),
            CLOSE => payload(MAX_CONTROL_PAYLOAD).map(Piece::Close),
            PING => payload(MAX_CONTROL_PAYLOAD).map(Piece::Ping),
            PONG => payload(MAX_CONTROL_PAYLOAD).map(|_| Piece::Pong),
            _ => None,
        }
    }
}

fn is_heartbeat(text: &[u8]) -> bool {
    let is_word = |text: &[u8]| HEARTBEAT_WORDS.iter().any(|word| text.eq_ignore_ascii_case(word.as_bytes()));
    // A cheap test that spares most messages the JSON parser.
    if !text.split(|byte| *byte == b'"').any(is_word) {
        return false;
    }
    is_word(text)
        || serde_json::from_slice::<serde_json::Value>(text).is_ok_and(|message| {
            HEARTBEAT_KEYS
                .iter()
                .any(|key| message[key].as_str().is_some_and(|kind| is_word(kind.as_bytes())))
        })
}

/// Encodes a short frame unmasked, as a server sends it.
pub(super) fn control(opcode: u8, payload: &[u8]) -> Vec<u8> {
    [&[FINAL | opcode, payload.len() as u8], payload].concat()
}

#[cfg(any(test, fuzzing))]
pub(super) mod invariants {
    use std::ops::Range;

    use super::*;

    /// However the input is chunked, the scanner agrees with a simple parser that sees all the bytes at once.
    pub(crate) fn check(bytes: &[u8]) {
        let frames: Vec<_> =
            std::iter::successors(frame_at(bytes, 0), |(last, _)| frame_at(bytes, last.end)).collect();
        let (mut gaps, mut is_in_message) = (Vec::new(), false);
        for (span, _) in &frames {
            if bytes[span.start] & 0x0f < 8 {
                is_in_message = bytes[span.start] < FINAL;
            }
            gaps.extend((!is_in_message).then_some(span.end));
        }
        for size in [usize::MAX, 1, 3, 16] {
            let (mut scanner, mut start) = (Scanner::default(), 0);
            for mut chunk in bytes.chunks(size) {
                while !chunk.is_empty() {
                    let (piece, length) = scanner.next(chunk);
                    let whole = frames.iter().find(|(span, _)| *span == (start..start + length));
                    let found = whole.map(|(_, payload)| (bytes[start], payload));
                    match &piece {
                        Piece::Data => assert!(length > 0),
                        Piece::Ping(payload) => assert_eq!(found, Some((0x89, payload))),
                        Piece::Pong => assert!(matches!(found, Some((0x8a, _)))),
                        Piece::Close(payload) => assert_eq!(found, Some((0x88, payload))),
                        Piece::Heartbeat(payload) => assert_eq!(found, Some((0x81, payload))),
                    }
                    (start, chunk) = (start + length, &chunk[length..]);
                    assert_eq!(scanner.is_between_messages(), gaps.binary_search(&start).is_ok());
                }
            }
        }
    }

    /// The byte range and the unmasked payload of the frame at `start`.
    fn frame_at(bytes: &[u8], start: usize) -> Option<(Range<usize>, Vec<u8>)> {
        let mut rest = &bytes[start..];
        let second = rest.split_off(..2)?[1];
        let length = match second & 0x7f {
            126 => rest.split_off(..2)?,
            127 => rest.split_off(..8)?,
            short => &[short],
        };
        let length = length.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
        let mask = if second < 0x80 { &[0; 4] } else { rest.split_off(..4)? };
        let payload = rest.split_off(..length)?.iter().enumerate().map(|(at, byte)| byte ^ mask[at % 4]);
        Some((start..bytes.len() - rest.len(), payload.collect()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::string::bytes_regex;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn scan(scanner: &mut Scanner, mut bytes: &[u8]) -> Vec<Piece> {
        let mut pieces = Vec::new();
        while !bytes.is_empty() {
            let (piece, length) = scanner.next(bytes);
            pieces.push(piece);
            bytes = &bytes[length..];
        }
        pieces
    }

    #[test]
    fn only_a_message_that_says_nothing_else_is_a_heartbeat() {
        for text in ["ping", "PONG", r#"{"type":"ping"}"#, r#"{"event":"ping","page":"/"}"#] {
            assert_eq!(
                scan(&mut Scanner::default(), &control(TEXT, text.as_bytes())),
                [Piece::Heartbeat(text.into())]
            );
        }
        for text in ["ping 1.2.3.4", r#"{"type":"chat","text":"ping"}"#, r#"["ping"]"#, ""] {
            assert!(!is_heartbeat(text.as_bytes()), "{text}");
        }
    }

    #[test]
    fn however_the_bytes_are_divided_the_scanner_keeps_its_place() {
        let ping = [0x89, 0x82, 1, 2, 3, 4, b'h' ^ 1, b'i' ^ 2];
        let frames = [
            &[0x01, 126, 1, 0][..],
            &[0x89; 256],
            &ping,
            &[0x80, 0xff, 0, 0, 0, 0, 0, 0, 0, 1, 9, 9, 9, 9, 0x89],
        ]
        .concat();
        for size in 1..frames.len() {
            let mut scanner = Scanner::default();
            for chunk in frames.chunks(size) {
                assert!(scanner.is_between_messages() == std::ptr::eq(&chunk[0], &frames[0]));
                assert!(
                    scan(&mut scanner, chunk)
                        .iter()
                        .all(|piece| [Piece::Data, Piece::Ping(b"hi".into())].contains(piece))
                );
            }
            assert_eq!(scan(&mut scanner, &ping), [Piece::Ping(b"hi".into())]);
            assert!(scanner.is_between_messages());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn any_frames_are_followed_however_they_arrive(
            frames in vec(bytes_regex(
                r"(?s-u)[\x00\x01\x80\x81\x88-\x8a\xc1](\x00|\x04ping|\x82.{6}|\x7e\x00\x03...|\xff\x00{7}\x01.{5}|.)"
            ).unwrap(), 0..8),
        ) {
            invariants::check(&frames.concat());
        }
    }
}
