//! Builds SigV4's canonical request, the normalised text that both the client and AWS sign.

use percent_encoding::percent_decode_str;
use porthole_plugin::credentials::escape;
use porthole_plugin::{Request, Result};

/// `signed` holds the names of the signed headers, sorted.
pub fn request(
    request: &Request,
    normalizes: bool,
    headers: &[(String, Vec<u8>)],
    signed: &[&str],
    payload: &str,
) -> Vec<u8> {
    let mut query: Vec<_> =
        parameters(request).iter().map(|(name, value)| (escape(name), escape(value))).collect();
    query.sort();
    let query: Vec<_> = query.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let mut text =
        format!("{}\n{}\n{}\n", request.method(), path(&request.path(), normalizes), query.join("&"))
            .into_bytes();

    for name in signed {
        let values: Vec<_> = headers
            .iter()
            .filter(|(own, _)| own == name)
            .map(|(_, value)| collapse_whitespace(value))
            .collect();
        text.extend([name.as_bytes(), b":", &values.join(&b','), b"\n"].concat());
    }
    text.extend(format!("\n{}\n{payload}", signed.join(";")).bytes());
    text
}

/// The query's parameters, percent-decoded.
pub fn parameters(request: &Request) -> Vec<(Vec<u8>, Vec<u8>)> {
    decode_pairs(&request.query().unwrap_or_default()).collect()
}

/// The names and values of a query or a form.
pub fn decode_pairs(text: &str) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
    let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).collect();
    let pairs = text
        .split('&')
        .filter(|pair| !pair.is_empty())
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    pairs.map(move |(name, value)| (decode(name), decode(value)))
}

/// Leaves the other parameters as they were sent.
pub fn remove_parameters(request: &Request, is_removed: impl Fn(&str) -> bool) -> Result<()> {
    let query = request.query().unwrap_or_default();
    let is_kept =
        |pair: &&str| !decode_pairs(pair).any(|(name, _)| is_removed(&String::from_utf8_lossy(&name)));
    let rest = query.split('&').filter(is_kept).collect::<Vec<_>>().join("&");
    if rest == query { Ok(()) } else { request.set_query(Some(&*rest).filter(|rest| !rest.is_empty())) }
}

/// The canonical path. For S3 (`normalizes` is false), the path is percent-encoded once and keeps its dot segments.
/// Other services resolve dot segments, and encode the already encoded path again.
fn path(path: &str, normalizes: bool) -> String {
    if !normalizes {
        return escape(percent_decode_str(path).collect::<Vec<_>>()).replace("%2F", "/");
    }
    let mut kept = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(escape(segment)),
        }
    }
    format!("/{}{}", kept.join("/"), if path.ends_with('/') && !kept.is_empty() { "/" } else { "" })
}

fn collapse_whitespace(value: &[u8]) -> Vec<u8> {
    value.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(&b' ')
}
