//! Text handling for header values.

use http::HeaderValue;

/// Splits an absolute URL into its origin and the rest.
pub(crate) fn split_url(url: &str) -> (&str, &str) {
    let host = url.find("//").map_or(0, |slashes| slashes + 2);
    url.split_at(url[host..].find(['/', '?', '#']).map_or(url.len(), |end| host + end))
}

/// Makes a header value from text that is built of other header values and validated names. Invalid text gives an
/// empty value.
pub(crate) fn header_value(text: impl Into<Vec<u8>>) -> HeaderValue {
    HeaderValue::try_from(text.into()).unwrap_or(HeaderValue::from_static(""))
}
