//! The changes that a guest's answer undergoes on its way out.

use http::header::{
    ACCESS_CONTROL_ALLOW_ORIGIN, ALT_SVC, CACHE_CONTROL, CONTENT_SECURITY_POLICY, Entry, LOCATION, REFRESH,
    SET_COOKIE, VARY, X_FRAME_OPTIONS,
};
use http::{HeaderMap, HeaderName, HeaderValue};
use porthole_config::Port;
use porthole_config::preview::Origin;

use super::cookies;
use super::to_guest::localhost;
use super::visit::{Site, header_value, split_url};

const CLEAR_SITE_DATA: HeaderName = HeaderName::from_static("clear-site-data");

/// Keeps a guest from reaching past its own preview.
pub(super) fn confine(headers: &mut HeaderMap, is_framed: bool) {
    headers.remove(ALT_SVC);
    // Network error logging would report later URLs, and the tokens in links, to the guest.
    headers.remove("nel");
    map_values(headers, SET_COOKIE, |cookie| cookies::confine(cookie, is_framed));
    // Browsers clear cookies for the whole parent domain, and so for every sibling.
    map_values(headers, CLEAR_SITE_DATA, |kinds| {
        let kinds = kinds.to_str().ok()?.split(',').map(str::trim).filter_map(|kind| match kind {
            "\"cache\"" | "\"storage\"" | "\"executionContexts\"" => Some(kind),
            "\"*\"" => Some("\"cache\", \"storage\""),
            _ => None,
        });
        Some(header_value(kinds.collect::<Vec<_>>().join(", "))).filter(|kinds| !kinds.is_empty())
    });
}

/// Siblings share the browser's cache, and would be served from it without being checked. What was
/// asked for by another origin looks just like a sibling's request, so it is not kept at all.
pub(super) fn keep_from_siblings(headers: &mut HeaderMap, is_from_elsewhere: bool) {
    headers.append(VARY, HeaderValue::from_static("Sec-Fetch-Site"));
    if is_from_elsewhere {
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    }
}

/// Where the app names itself as localhost, the visitor is given its preview.
///
/// Only `ports` are mapped in a redirect: any other may be meant for the visitor's own machine.
/// `caller` is the port of the same sandbox whose page sent the request.
pub(super) fn leave_localhost(
    headers: &mut HeaderMap,
    site: &Site<'_>,
    ports: &[Port],
    caller: Option<Port>,
) {
    let as_preview = |url: &str| {
        let (origin, rest) = split_url(url);
        Some(site.origin_of(loopback_port(origin).filter(|port| ports.contains(port))?) + rest)
    };
    map_text(headers, LOCATION, as_preview);
    map_text(headers, REFRESH, |refresh| {
        let (delay, url) = refresh.split_at(refresh.find("http")?);
        Some(format!("{delay}{}", as_preview(url)?))
    });
    map_text(headers, ACCESS_CONTROL_ALLOW_ORIGIN, |allowed| {
        caller.filter(|port| allowed == localhost(*port)).map(|port| site.origin_of(port))
    });
}

fn loopback_port(origin: &str) -> Option<Port> {
    let authority = ["http://", "https://", "//"].iter().find_map(|scheme| origin.strip_prefix(scheme))?;
    let rest = ["localhost", "127.0.0.1", "0.0.0.0", "[::1]", "[::]"]
        .iter()
        .find_map(|host| authority.strip_prefix(host))?;
    if rest.is_empty() { Some(Port::HTTP) } else { rest.strip_prefix(':')?.parse().ok() }
}

/// Adds the embedding sites to whoever the app lets frame it.
pub(super) fn allow_framing(headers: &mut HeaderMap, embedders: &[Origin]) {
    let embedders = embedders.iter().map(Origin::as_str).collect::<Vec<_>>().join(" ");
    let mut has_directive = false;
    map_text(headers, CONTENT_SECURITY_POLICY, |policies| {
        let widened = policies.split_inclusive([';', ',']).map(|directive| {
            let (body, end) = directive.split_at(directive.trim_end_matches([';', ',']).len());
            let mut words = body.split_whitespace();
            if !words.next().is_some_and(|name| name.eq_ignore_ascii_case("frame-ancestors")) {
                return directive.to_owned();
            }
            has_directive = true;
            let sources: String = words
                .filter(|source| !source.eq_ignore_ascii_case("'none'"))
                .flat_map(|source| [source, " "])
                .collect();
            format!(" frame-ancestors {sources}{embedders}{end}")
        });
        Some(widened.collect::<String>().trim_start().to_owned())
    });
    if let Some(options) = headers.remove(X_FRAME_OPTIONS).filter(|_| !has_directive) {
        let own = if options.as_bytes().eq_ignore_ascii_case(b"sameorigin") { "'self' " } else { "" };
        headers.append(CONTENT_SECURITY_POLICY, header_value(format!("frame-ancestors {own}{embedders}")));
    }
}

/// Where `change` gives nothing, the value is dropped.
fn map_values(
    headers: &mut HeaderMap,
    name: HeaderName,
    change: impl FnMut(&HeaderValue) -> Option<HeaderValue>,
) {
    if headers.contains_key(&name) {
        let changed: Vec<_> = headers.get_all(&name).iter().filter_map(change).collect();
        headers.remove(&name);
        for value in changed {
            headers.append(&name, value);
        }
    }
}

/// Where `change` gives nothing, the value stays.
fn map_text(headers: &mut HeaderMap, name: HeaderName, mut change: impl FnMut(&str) -> Option<String>) {
    if headers.contains_key(&name)
        && let Entry::Occupied(mut entry) = headers.entry(name)
    {
        for value in entry.iter_mut() {
            if let Some(changed) = str::from_utf8(value.as_bytes()).ok().and_then(&mut change) {
                *value = header_value(changed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn embedders_join_those_whom_the_app_lets_frame_it() {
        let ide = ["https://ide.test".parse().unwrap()];
        for (name, sent, policy) in [
            (X_FRAME_OPTIONS, "DENY", "frame-ancestors https://ide.test"),
            (X_FRAME_OPTIONS, "SameOrigin", "frame-ancestors 'self' https://ide.test"),
            (CONTENT_SECURITY_POLICY, "frame-ancestors 'none'", "frame-ancestors https://ide.test"),
            (
                CONTENT_SECURITY_POLICY,
                "img-src *;  Frame-Ancestors 'self';x",
                "img-src *; frame-ancestors 'self' https://ide.test;x",
            ),
            (CONTENT_SECURITY_POLICY, "img-src *", "img-src *"),
        ] {
            let mut headers = HeaderMap::from_iter([(name, header_value(sent))]);
            allow_framing(&mut headers, &ide);
            assert_eq!(headers, HeaderMap::from_iter([(CONTENT_SECURITY_POLICY, header_value(policy))]));
        }
    }

    #[test]
    fn only_loopback_is_taken_for_the_app_itself() {
        assert_eq!(loopback_port("http://127.0.0.1:3000"), Port::new(3000));
        assert_eq!(loopback_port("//localhost"), Some(Port::HTTP));
        for other in
            ["http://localhost.evil.test", "http://localhost:3000@evil.test", "http://127.0.0.10:3000", ""]
        {
            assert_eq!(loopback_port(other), None, "{other}");
        }
    }
}
