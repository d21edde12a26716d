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

/// Splits a URL into the value of the query parameter `name` and the remainder, which is otherwise unchanged byte for
/// byte.
pub(crate) fn take_parameter(url: &str, name: &str) -> Option<(String, String)> {
    let (start, query) = url.split_once('?')?;
    let value_in = |pair: &str| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned());
    let value = query.split('&').find_map(value_in)?;
    let rest: Vec<_> = query.split('&').filter(|pair| value_in(pair).is_none()).collect();
    Some((value, if rest.is_empty() { start.to_owned() } else { format!("{start}?{}", rest.join("&")) }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_parameter_is_removed_from_a_query() {
        for (url, rest) in [
            ("/?token=T", Some("/")),
            ("/a?x=%20+&&token=T&y&token=U", Some("/a?x=%20+&&y")),
            ("/a?my_token=T&tokens=T", None),
            ("/token=T", None),
        ] {
            assert_eq!(
                take_parameter(url, "token"),
                rest.map(|rest| ("T".to_owned(), rest.to_owned())),
                "{url}"
            );
        }
    }
}
