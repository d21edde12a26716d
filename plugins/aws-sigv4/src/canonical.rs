//! Builds SigV4's canonical request, the normalised text that both the client and AWS sign.

use percent_encoding::percent_decode_str;
use porthole_plugin::credentials::escape;

use crate::head::Head;

/// Enough for a usual request, since growing a buffer is slow in wasm.
const USUAL_BYTES: usize = 1024;

/// `signed` holds the names of the signed headers, sorted.
pub fn request(head: &Head<'_>, normalizes: bool, signed: &[&str], payload: &str) -> Vec<u8> {
    let mut query = Vec::from_iter(head.parameters.iter().map(|(name, value)| [escape(name), escape(value)]));
    query.sort();
    let query = Vec::from_iter(query.iter().map(|pair| pair.join("="))).join("&");

    let mut text = Vec::with_capacity(USUAL_BYTES);
    for line in [&head.method, &path(head.request.path(), normalizes), &query] {
        text.extend_from_slice(line.as_bytes());
        text.push(b'\n');
    }
    for name in signed {
        text.extend_from_slice(name.as_bytes());
        for (position, value) in head.values(name).enumerate() {
            text.push(if position == 0 { b':' } else { b',' });
            push_collapsed(&mut text, value);
        }
        text.push(b'\n');
    }
    for line in [&signed.join(";"), payload] {
        text.push(b'\n');
        text.extend_from_slice(line.as_bytes());
    }
    text
}

/// The canonical path. For S3 (`normalizes` is false), the path is percent-encoded once and keeps its dot segments.
/// Other services resolve dot segments, and encode the already encoded path again.
fn path(path: String, normalizes: bool) -> String {
    if !normalizes {
        let is_plain = path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte));
        return if is_plain {
            path
        } else {
            escape(Vec::from_iter(percent_decode_str(&path))).replace("%2F", "/")
        };
    }
    let mut kept = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(escape(segment)),
        }
    }
    ["/", &kept.join("/"), if path.ends_with('/') && !kept.is_empty() { "/" } else { "" }].concat()
}

/// Appends `value` trimmed, and with one space between its words.
fn push_collapsed(text: &mut Vec<u8>, value: &[u8]) {
    for (position, word) in value.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).enumerate() {
        text.extend((position > 0).then_some(b' '));
        text.extend_from_slice(word);
    }
}
