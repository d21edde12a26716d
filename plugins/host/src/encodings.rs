//! The encodings in which an API might echo a secret, all of which are scrubbed.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use porthole_config::Secret;

/// Shorter strings would occur in responses by chance.
const MIN_BYTES: usize = 6;
const MIN_LINE_BYTES: usize = 32;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The forms of `value` to search for: plain, JSON-escaped, percent-encoded and base64, and each long line by itself.
pub fn secret_encodings(value: &Secret) -> Vec<String> {
    // A server trims a header's value before it echoes it.
    let value = value.expose().trim();
    if value.len() < MIN_BYTES {
        return Vec::new();
    }
    let in_json = serde_json::Value::from(value).to_string();
    let (in_json, in_url) =
        (&in_json[1..in_json.len() - 1], utf8_percent_encode(value, RESERVED).to_string());
    // Base64 padding is often escaped or dropped and reveals nothing, so trailing `=` is not matched.
    let mut encodings = vec![
        value.trim_end_matches('=').into(),
        in_json.replace('/', "\\/"),
        in_json.into(),
        in_url.replace("%2F", "/"),
        in_url,
    ];
    // Within a longer base64 text, the value can start at any of three byte offsets. The characters at either end,
    // which also encode neighbouring bytes, are left out.
    for offset in 0..3 {
        let shifted = [&[0; 2][..offset], value.as_bytes()].concat();
        let own = (offset * 8).div_ceil(6)..shifted.len() * 8 / 6;
        for base64 in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
            encodings.push(base64.encode(&shifted)[own.clone()].to_owned());
        }
    }
    // Match each long line separately: a response may split a PEM key between any two lines, and the scrubber buffers
    // at most one line.
    let lines = value.lines().filter(|line| line.len() >= MIN_LINE_BYTES && !line.contains(' '));
    encodings.extend(lines.map(String::from));
    encodings.retain(|encoding| encoding.len() >= MIN_BYTES);
    encodings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_matched_trimmed_and_by_each_long_line() {
        let line = "A".repeat(64);
        for (value, encoding) in
            [(" sk-padded ".into(), "sk-padded"), (format!("-----BEGIN KEY-----\n{line}\n"), &line)]
        {
            assert!(secret_encodings(&Secret::new(value)).contains(&encoding.into()), "{encoding}");
        }
    }
}
