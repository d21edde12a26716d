//! The spellings in which an API might give a value back.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use porthole_config::Secret;

/// Anything shorter turns up in answers by chance.
const MIN_BYTES: usize = 6;
const MIN_LINE_BYTES: usize = 32;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub fn spellings(value: &Secret) -> Vec<String> {
    // A server trims a header's value before it echoes it.
    let value = value.expose().trim();
    if value.len() < MIN_BYTES {
        return Vec::new();
    }
    let in_json = serde_json::Value::from(value).to_string();
    let (in_json, in_url) =
        (&in_json[1..in_json.len() - 1], utf8_percent_encode(value, RESERVED).to_string());
    // Padding is often escaped or dropped, and tells nothing.
    let mut spellings = vec![
        value.trim_end_matches('=').into(),
        in_json.replace('/', "\\/"),
        in_json.into(),
        in_url.replace("%2F", "/"),
        in_url,
    ];
    // Inside a longer text, base64 has three ways to fall. The characters that it shares with its neighbours are left out.
    for offset in 0..3 {
        let shifted = [&[0; 2][..offset], value.as_bytes()].concat();
        let own = (offset * 8).div_ceil(6)..shifted.len() * 8 / 6;
        spellings.extend(
            [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD]
                .map(|base64| base64.encode(&shifted)[own.clone()].to_owned()),
        );
    }
    // A key in PEM may be divided at any line, and only a line is ever held back.
    let lines = value.lines().filter(|line| line.len() >= MIN_LINE_BYTES && !line.contains(' '));
    spellings.extend(lines.map(String::from));
    spellings.retain(|spelling| spelling.len() >= MIN_BYTES);
    spellings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_known_trimmed_and_by_its_long_lines() {
        let line = "A".repeat(64);
        for (value, spelling) in
            [(" sk-padded ".into(), "sk-padded"), (format!("-----BEGIN KEY-----\n{line}\n"), &line)]
        {
            assert!(spellings(&Secret::new(value)).contains(&spelling.into()), "{spelling}");
        }
    }
}
