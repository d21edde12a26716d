//! Rewrites the headers of a guest's response before the visitor gets it.

use http::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, ALT_SVC,
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, Entry, LOCATION, REFRESH, SET_COOKIE, VARY, X_FRAME_OPTIONS,
};
use http::{HeaderMap, HeaderName, HeaderValue};
use porthole_config::Port;
use porthole_config::preview::Origin;

use super::cookies;
use super::request::localhost;
use super::text::{header_value, split_url};
use crate::preview::address::PreviewAddress;
use crate::proxy::headers::has_any;

const CLEAR_SITE_DATA: HeaderName = HeaderName::from_static("clear-site-data");
const NEL: HeaderName = HeaderName::from_static("nel");

/// Removes or narrows the headers with which a guest could affect anything beyond its own preview.
pub(crate) fn sanitize(headers: &mut HeaderMap, is_framed: bool) {
    if !has_any(headers, [&ALT_SVC, &NEL, &SET_COOKIE, &CLEAR_SITE_DATA]) {
        return;
    }
    headers.remove(ALT_SVC);
    // Network Error Logging would report later URLs to the guest, including the tokens in links.
    headers.remove(NEL);
    map_values(headers, SET_COOKIE, |cookie| cookies::scope_to_host(cookie, is_framed));
    // Drop `"cookies"`: browsers clear cookies for the whole parent domain, and so for every other sandbox.
    map_values(headers, CLEAR_SITE_DATA, |kinds| {
        let kinds = kinds.to_str().ok()?.split(',').map(str::trim).filter_map(|kind| match kind {
            "\"cache\"" | "\"storage\"" | "\"executionContexts\"" => Some(kind),
            "\"*\"" => Some("\"cache\", \"storage\""),
            _ => None,
        });
        Some(header_value(kinds.collect::<Vec<_>>().join(", "))).filter(|kinds| !kinds.is_empty())
    });
}

/// Keeps a response from being served out of the browser's cache to another sandbox's page. All previews share one
/// cache partition, and a cache hit skips the access check. A cross-origin request looks the same as another
/// sandbox's request, so its response is not cached at all.
pub(crate) fn isolate_cache(headers: &mut HeaderMap, is_cross_origin: bool) {
    headers.append(VARY, HeaderValue::from_static("Sec-Fetch-Site"));
    if is_cross_origin {
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    }
}

/// Replaces localhost URLs in redirects with the matching preview's URL, and the preview's own `http` URLs with `https`.
///
/// A redirect is rewritten only for `ports`, since any other port may mean the visitor's own machine.
pub(in crate::preview) fn rewrite_redirects(
    headers: &mut HeaderMap,
    preview: &PreviewAddress,
    ports: &[Port],
) {
    if !has_any(headers, [&LOCATION, &REFRESH]) {
        return;
    }
    let as_preview = |url: &str| {
        let (origin, rest) = split_url(url);
        let is_own = origin.strip_prefix("http://") == Some(preview.host());
        let port = is_own
            .then_some(preview.port)
            .or_else(|| loopback_port(origin).filter(|port| ports.contains(port)))?;
        Some(preview.origin_of(port) + rest)
    };
    map_text(headers, LOCATION, as_preview);
    map_text(headers, REFRESH, |refresh| {
        let (delay, url) = refresh.split_at(refresh.find("http")?);
        Some(format!("{delay}{}", as_preview(url)?))
    });
}

/// Lets the page on another port of the sandbox, `caller`, read the response if it could on localhost. Its request
/// needs credentials here, for the edge's cookie, and with credentials browsers accept no wildcard.
pub(in crate::preview) fn adapt_cors(headers: &mut HeaderMap, preview: &PreviewAddress, caller: Port) {
    let origin = preview.origin_of(caller);
    let Some(allowed) = headers.get(ACCESS_CONTROL_ALLOW_ORIGIN) else { return };
    if !["*", &localhost(caller), &origin].iter().any(|accepted| allowed == accepted) {
        return;
    }
    if headers.get(ACCESS_CONTROL_EXPOSE_HEADERS).is_some_and(|names| names == "*") {
        let names = Vec::from_iter(headers.keys().map(HeaderName::as_str)).join(", ");
        headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, header_value(names));
    }
    allow_reading(headers, header_value(origin));
}

/// Lets pages of `origin` read the response to a request with credentials.
pub(crate) fn allow_reading(headers: &mut HeaderMap, origin: HeaderValue) {
    headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    headers.append(VARY, HeaderValue::from_static("Origin"));
}

/// Has the browser fetch a page's `http` URLs over HTTPS. It would otherwise block them as mixed content.
pub(crate) fn upgrade_insecure_requests(headers: &mut HeaderMap) {
    headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("upgrade-insecure-requests"));
}

fn loopback_port(origin: &str) -> Option<Port> {
    let authority = ["http://", "https://", "//"].iter().find_map(|scheme| origin.strip_prefix(scheme))?;
    let hosts = ["localhost", "127.0.0.1", "0.0.0.0", "[::1]", "[::]"];
    let rest = hosts.iter().find_map(|host| authority.strip_prefix(host))?;
    if rest.is_empty() { Some(Port::HTTP) } else { rest.strip_prefix(':')?.parse().ok() }
}

/// Adds `embedders` to the app's `frame-ancestors`, and converts `X-Frame-Options` to that directive.
pub(crate) fn allow_framing(headers: &mut HeaderMap, embedders: &[Origin]) {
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
            let sources = words.filter(|source| !source.eq_ignore_ascii_case("'none'"));
            let sources: String = sources.flat_map(|source| [source, " "]).collect();
            format!(" frame-ancestors {sources}{embedders}{end}")
        });
        Some(widened.collect::<String>().trim_start().to_owned())
    });
    if let Some(options) = headers.remove(X_FRAME_OPTIONS).filter(|_| !has_directive) {
        let own = if options.as_bytes().eq_ignore_ascii_case(b"sameorigin") { "'self' " } else { "" };
        headers.append(CONTENT_SECURITY_POLICY, header_value(format!("frame-ancestors {own}{embedders}")));
    }
}

/// Maps each value of a header, and drops the values for which `change` returns `None`.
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

/// Maps each text value of a header, and keeps the values for which `change` returns `None`.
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
    fn embedders_are_added_to_the_apps_frame_ancestors() {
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
    fn only_loopback_origins_count_as_the_app() {
        assert_eq!(loopback_port("http://127.0.0.1:3000"), Port::new(3000));
        assert_eq!(loopback_port("//localhost"), Some(Port::HTTP));
        for other in
            ["http://localhost.evil.test", "http://localhost:3000@evil.test", "http://127.0.0.10:3000", ""]
        {
            assert_eq!(loopback_port(other), None, "{other}");
        }
    }
}
