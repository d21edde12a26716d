//! Looks for headers that most messages lack. A message has few names, so comparing them all is faster than hashing
//! the name that is wanted.

use http::{HeaderMap, HeaderName, HeaderValue};

#[inline]
pub(crate) fn has_any<const N: usize>(headers: &HeaderMap, names: [&HeaderName; N]) -> bool {
    headers.keys().any(|own| names.contains(&own))
}

#[inline]
pub(crate) fn get<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a HeaderValue> {
    has_any(headers, [name]).then(|| headers.get(name))?
}

#[inline]
pub(crate) fn remove(headers: &mut HeaderMap, name: &HeaderName) -> Option<HeaderValue> {
    has_any(headers, [name]).then(|| headers.remove(name))?
}
