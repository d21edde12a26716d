//! Masks secrets in a stream, even where a secret spans chunks.
//!
//! The scrubber always holds back a chunk's last word. If it held back only text that starts like a secret, a guest
//! could guess the secret one character at a time, through any API that echoes its input.

use std::io;

use bytes::Bytes;

use super::message_boundaries::MessageBoundaries;
use super::pattern::{is_in_line, is_in_token};
use super::{Framing, SecretFinder};

/// The limit on held-back bytes is rounded up to a multiple of this, so that the limit does not reveal a secret's
/// length.
const HOLD_STEP: usize = 256;

pub(crate) struct Scrubber {
    pub(super) finder: SecretFinder,
    messages: MessageBoundaries,
    is_in_word: fn(&u8) -> bool,
    longest_hold: usize,
    /// The held-back bytes, not yet masked.
    held: Bytes,
    /// How many bytes at the start of `held` belong to a secret whose beginning has already been sent masked.
    held_masked: usize,
    has_found: bool,
}

impl Scrubber {
    pub(crate) fn new(finder: SecretFinder, framing: Framing) -> Self {
        let patterns = || finder.patterns.iter();
        Self {
            is_in_word: if patterns().all(|pattern| pattern.is_token) { is_in_token } else { is_in_line },
            longest_hold: patterns()
                .map(|pattern| pattern.max_length)
                .max()
                .unwrap_or(0)
                .next_multiple_of(HOLD_STEP),
            messages: MessageBoundaries::new(framing),
            held: Bytes::new(),
            held_masked: 0,
            has_found: false,
            finder,
        }
    }

    /// Whether a secret has been found, even in bytes that are still held back.
    pub(super) fn has_found(&self) -> bool {
        self.has_found
    }

    /// Takes the next chunk, and returns the masked bytes that are safe to forward.
    pub(super) fn scrub_chunk(&mut self, chunk: Bytes, is_last: bool) -> io::Result<Bytes> {
        let longest = if self.messages.advance(&chunk)? || is_last { 0 } else { self.longest_hold };
        let mut text = if self.held.is_empty() { chunk } else { [&self.held[..], &chunk].concat().into() };
        let end =
            text.len() - text.iter().rev().take(longest).take_while(|byte| (self.is_in_word)(byte)).count();

        let mut found = self.finder.find(&text);
        self.has_found |= !found.is_empty();
        found.extend((self.held_masked > 0).then_some(0..self.held_masked));
        found.retain(|found| found.start <= end);
        self.held_masked = found.iter().map(|found| found.end.saturating_sub(end)).max().unwrap_or(0);
        self.held = text.split_off(end);
        if found.is_empty() {
            return Ok(text);
        }
        Ok(self.finder.redact(&text, found).into())
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::prelude::BASE64_STANDARD;
    use porthole_config::Secret;

    use super::*;

    const KEY: &str = "sk-live/4f9a+1c7e52";

    fn scrubber(values: &[&str], framing: Framing) -> Scrubber {
        let values: Vec<_> = values.iter().map(|value| Secret::new(value.to_string())).collect();
        Scrubber::new(SecretFinder::of(&values).unwrap(), framing)
    }

    fn pass(scrubber: &mut Scrubber, chunk: &[u8]) -> Bytes {
        scrubber.scrub_chunk(Bytes::copy_from_slice(chunk), false).unwrap()
    }

    #[test]
    fn a_secret_is_masked_in_each_encoding_across_chunk_boundaries() {
        let mut encodings = vec![
            KEY.into(),
            format!("{KEY}longer"),
            "sk-live%2F4f9a%2B1c7e52".into(),
            r"sk-live\/4f9a+1c7e52".into(),
            "pass word!".into(),
        ];
        encodings.extend(["", "a", "ab"].map(|start| BASE64_STANDARD.encode(format!("{start}{KEY}"))));
        for encoding in encodings {
            let text = format!("{}{encoding}{}", "x".repeat(300), "y".repeat(300));
            for size in [1, 2, 7, 255, 256, 257, 305, 1000] {
                let mut scrubber = scrubber(&[KEY, &format!("{KEY}longer"), "pass word!"], Framing::None);
                let mut clean: Vec<u8> =
                    text.as_bytes().chunks(size).flat_map(|chunk| pass(&mut scrubber, chunk)).collect();
                clean.extend(scrubber.scrub_chunk(Bytes::new(), true).unwrap());
                let left = String::from_utf8(clean).unwrap();
                assert_eq!(left.len(), text.len());
                let edges = if encoding.len() == 28 { 600..=606 } else { 600..=600 };
                assert!(edges.contains(&left.replace('*', "").len()), "{encoding} by {size}: {left}");
            }
        }
    }

    #[test]
    fn the_held_back_bytes_do_not_depend_on_the_secret() {
        for guess in ["echo: sk-liv", "echo: zz-zzz"] {
            assert_eq!(pass(&mut scrubber(&[KEY], Framing::None), guess.as_bytes()), "echo: ");
        }
    }

    #[test]
    fn a_whole_event_or_message_passes_at_once_and_a_compressed_one_not_at_all() {
        let long = [&[0x81, 126, 1, 0][..], &[b'a'; 256]].concat();
        for (framing, message) in [
            (Framing::None, &b"data: sk\n\n"[..]),
            (Framing::Grpc, b"\0\0\0\0\x02sk"),
            (Framing::WebSocket, b"\x81\x02sk"),
            (Framing::WebSocket, &long),
        ] {
            let mut scrubber = scrubber(&[KEY], framing);
            for split in 0..message.len() {
                assert_eq!(
                    [pass(&mut scrubber, &message[..split]), pass(&mut scrubber, &message[split..])].concat(),
                    message
                );
            }
        }
        for (framing, message) in
            [(Framing::Grpc, &b"\x01\0\0\0\x01x"[..]), (Framing::WebSocket, b"\xc1\x01x")]
        {
            assert!(scrubber(&[KEY], framing).scrub_chunk(Bytes::from_static(message), false).is_err());
        }
    }
}
