//! The encodings in which an API might echo a secret, all of which are scrubbed.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use percent_encoding::percent_encode_byte;
use porthole_config::Secret;

/// Shorter strings would occur in responses by chance.
const MIN_BYTES: usize = 6;
const MIN_LINE_BYTES: usize = 32;
const ANCHOR_BYTES: usize = 16;
/// What common encoders leave unescaped besides `-._~`: for a query, for a path or a part of one, and in JavaScript.
const UNESCAPED: [&str; 9] = ["", "/", ":", ":/", ":@", ":/@", "$&+=:@", "!$&'()*+,;=:@/", "!'()*"];

/// The value as a server would echo it: servers trim a header's value, and may drop a byte order mark. `None` if it is
/// too short to search for.
pub fn trimmed_secret(value: &Secret) -> Option<&str> {
    Some(value.expose().trim_start_matches('\u{feff}').trim()).filter(|value| value.len() >= MIN_BYTES)
}

/// Four short texts, of which each of the [`secret_encodings`] contains one. They are a run of letters and digits, which
/// no encoder escapes, and its base64, which is the same in both alphabets. `None` if `value` has no such run, or has
/// several lines.
pub fn secret_anchors(value: &Secret) -> Option<[String; 4]> {
    let value = trimmed_secret(value).filter(|value| !value.contains('\n'))?;
    // A value's end is its most random part.
    let mut runs = value.as_bytes().rsplit(|byte| !byte.is_ascii_alphanumeric());
    let run = runs.find_map(|run| run.last_chunk::<ANCHOR_BYTES>())?;
    let in_base64 = |offset| within_base64(run, offset, &BASE64_STANDARD_NO_PAD);
    Some([String::from_utf8_lossy(run).into_owned(), in_base64(0), in_base64(1), in_base64(2)])
}

/// The forms of `value` to search for: plain, JSON-escaped, percent-encoded and base64, and each long line by itself.
pub fn secret_encodings(value: &Secret) -> Vec<String> {
    let Some(value) = trimmed_secret(value) else { return Vec::new() };
    let in_json = serde_json::Value::from(value).to_string();
    let in_json = &in_json[1..in_json.len() - 1];
    // Base64 padding is often escaped or dropped and reveals nothing, so trailing `=` is not matched.
    let mut encodings = vec![
        value.trim_end_matches('=').into(),
        in_json.into(),
        in_json.replace('/', "\\/"),
        // As Python and Go write JSON.
        escape_as_utf16(in_json, |char| !char.is_ascii()),
        escape_as_utf16(in_json, |char| "<>&".contains(char)),
        percent_encode(value, "").replace("%20", "+"),
    ];
    encodings.extend(UNESCAPED.map(|unescaped| percent_encode(value, unescaped)));
    for base64 in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
        encodings.extend((0..3).map(|offset| within_base64(value.as_bytes(), offset, &base64)));
    }
    // Match each long line separately: a response may split a PEM key between any two lines, and the scrubber buffers
    // at most one line.
    let lines = value.lines().filter(|line| line.len() >= MIN_LINE_BYTES && !line.contains(' '));
    encodings.extend(lines.map(String::from));
    encodings.retain(|encoding| encoding.len() >= MIN_BYTES);
    encodings.sort_unstable();
    encodings.dedup();
    encodings
}

/// How `value` appears within a longer base64 text, where it can start at any of three byte offsets. The characters at
/// either end, which also encode neighbouring bytes, are left out.
fn within_base64(value: &[u8], offset: usize, base64: &impl Engine) -> String {
    let shifted = [&[0; 2][..offset], value].concat();
    base64.encode(&shifted)[(offset * 8).div_ceil(6)..shifted.len() * 8 / 6].to_owned()
}

fn percent_encode(value: &str, unescaped: &str) -> String {
    let mut encoded = String::with_capacity(value.len());
    for byte in value.bytes() {
        match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) || unescaped.as_bytes().contains(&byte)
        {
            true => encoded.push(byte.into()),
            false => encoded.push_str(percent_encode_byte(byte)),
        }
    }
    encoded
}

fn escape_as_utf16(json: &str, is_escaped: fn(char) -> bool) -> String {
    let mut escaped = String::with_capacity(json.len());
    for char in json.chars() {
        match is_escaped(char) {
            true => {
                escaped.extend(char.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")))
            }
            false => escaped.push(char),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_matched_as_common_encoders_write_it() {
        let encodings = secret_encodings(&Secret::new("\u{feff}12:a/b c&é!".into()));
        for encoding in [
            "12:a/b c&é!",
            "12%3Aa%2Fb%20c%26%C3%A9%21",
            "12%3Aa%2Fb+c%26%C3%A9%21",
            "12%3Aa%2Fb%20c%26%C3%A9!",
            "12:a%2Fb%20c%26%C3%A9%21",
            "12:a/b%20c&%C3%A9!",
            r"12:a/b c&\u00e9!",
            r"12:a/b c\u0026é!",
        ] {
            assert!(encodings.contains(&encoding.into()), "{encoding}");
        }
    }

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
