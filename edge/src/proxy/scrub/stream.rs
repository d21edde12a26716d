//! Masks values in a stream, wherever its chunks divide them.
//!
//! It holds back a chunk's last word, whatever that is. To hold back only what begins like a secret would
//! let a guest, through any API that echoes its input, guess that secret a character at a time.

use std::io;

use bytes::Bytes;

use super::finder::{is_in_line, is_in_token};
use super::framing::Messages;
use super::{Framing, SecretFinder};

/// What is held back is rounded up to this, so that it does not tell a secret's length either.
const HOLD_STEP: usize = 256;

pub(crate) struct Scrubber {
    forms: SecretFinder,
    messages: Messages,
    is_in_word: fn(&u8) -> bool,
    longest_hold: usize,
    /// As it came.
    held: Bytes,
    /// How much of it belongs to a value whose start has already gone.
    held_masked: usize,
    has_found: bool,
}

impl Scrubber {
    pub(crate) fn new(forms: SecretFinder, framing: Framing) -> Self {
        Self {
            is_in_word: if forms.are_tokens { is_in_token } else { is_in_line },
            longest_hold: forms.longest.next_multiple_of(HOLD_STEP),
            messages: Messages::new(framing),
            held: Bytes::new(),
            held_masked: 0,
            has_found: false,
            forms,
        }
    }

    pub(super) fn forms(&self) -> &SecretFinder {
        &self.forms
    }

    /// Whether any value has been seen, if only in what is held back.
    pub(super) fn has_found(&self) -> bool {
        self.has_found
    }

    /// Returns all that can safely go on now.
    pub(super) fn pass(&mut self, chunk: Bytes, is_last: bool) -> io::Result<Bytes> {
        let longest = if self.messages.end_with(&chunk)? || is_last { 0 } else { self.longest_hold };
        let mut text = if self.held.is_empty() { chunk } else { [&self.held[..], &chunk].concat().into() };
        let end =
            text.len() - text.iter().rev().take(longest).take_while(|byte| (self.is_in_word)(byte)).count();

        let found = self.forms.find(&text).inspect(|_| self.has_found = true);
        let found = found.chain(std::iter::once(0..self.held_masked));
        let found: Vec<_> = found.filter(|found| !found.is_empty() && found.start <= end).collect();
        self.held_masked = found.iter().map(|found| found.end.saturating_sub(end)).max().unwrap_or(0);
        self.held = text.split_off(end);
        if found.is_empty() {
            return Ok(text);
        }
        let mut masked = text.to_vec();
        found.into_iter().for_each(|found| masked[found.start..found.end.min(end)].fill(b'*'));
        Ok(masked.into())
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
        scrubber.pass(Bytes::copy_from_slice(chunk), false).unwrap()
    }

    #[test]
    fn a_value_is_masked_in_each_form_wherever_chunks_divide_it() {
        let mut forms = vec![
            KEY.into(),
            format!("{KEY}longer"),
            "sk-live%2F4f9a%2B1c7e52".into(),
            r"sk-live\/4f9a+1c7e52".into(),
            "pass word!".into(),
        ];
        forms.extend(["", "a", "ab"].map(|start| BASE64_STANDARD.encode(format!("{start}{KEY}"))));
        for form in forms {
            let text = format!("{}{form}{}", "x".repeat(300), "y".repeat(300));
            for size in [1, 2, 7, 255, 256, 257, 305, 1000] {
                let mut scrubber = scrubber(&[KEY, &format!("{KEY}longer"), "pass word!"], Framing::None);
                let mut clean: Vec<u8> =
                    text.as_bytes().chunks(size).flat_map(|chunk| pass(&mut scrubber, chunk)).collect();
                clean.extend(scrubber.pass(Bytes::new(), true).unwrap());
                let left = String::from_utf8(clean).unwrap();
                assert_eq!(left.len(), text.len());
                let edges = if form.len() == 28 { 600..=606 } else { 600..=600 };
                assert!(edges.contains(&left.replace('*', "").len()), "{form} by {size}: {left}");
            }
        }
    }

    #[test]
    fn what_is_held_back_tells_nothing_of_the_secret() {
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
            for cut in 0..message.len() {
                assert_eq!(
                    [pass(&mut scrubber, &message[..cut]), pass(&mut scrubber, &message[cut..])].concat(),
                    message
                );
            }
        }
        for (framing, message) in
            [(Framing::Grpc, &b"\x01\0\0\0\x01x"[..]), (Framing::WebSocket, b"\xc1\x01x")]
        {
            assert!(scrubber(&[KEY], framing).pass(Bytes::from_static(message), false).is_err());
        }
    }
}
