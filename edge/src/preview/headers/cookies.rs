//! The edge's own cookies, and the restrictions on an app's cookies.
//!
//! The `__Host-` prefix binds an edge cookie to one preview, so that another sandbox cannot set it. The main cookies
//! are also `Partitioned`, so that they work in an embedding site's frame without being sent from any other site.
//! Safari drops those in two cases, so they have `SameSite=Lax` copies, which work only outside such a frame.

use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderMap, HeaderValue};

use super::text::header_value;

const PREFIXES: [&str; 2] = ["__Host-porthole", "__porthole"];

/// The session cookie, whose value is the token.
const SESSION: &str = "__Host-porthole";
/// A copy that is not partitioned. Safari loses a partitioned cookie that is set after a redirect from another site.
const LAX_SESSION: &str = "__Host-porthole-lax";
/// A copy for `http://*.localhost`, where Safari drops every `Secure` cookie. Another sandbox can set a cookie of this
/// name, so it counts only over plain HTTP, and only if there is no `__Host-` session.
const HTTP_SESSION: &str = "__porthole";
/// Set only while another site embeds the preview in a frame.
const FRAMED: &str = "__Host-porthole-framed";
/// Set for a few seconds by the page that says that a sandbox is waking.
const WAKING: &str = "__Host-porthole-waking";
const HTTP_WAKING: &str = "__porthole-waking";

const PARTITIONED: &str = "Secure; HttpOnly; SameSite=None; Partitioned";
const LAX: &str = "Secure; HttpOnly; SameSite=Lax";
const HTTP: &str = "HttpOnly; SameSite=Lax";

const WAKING_SECONDS: u64 = 5;
/// Each one costs a signature check.
const MAX_HTTP_SESSIONS: usize = 8;

pub(crate) fn set_session(
    headers: &mut HeaderMap,
    token: &str,
    seconds: u64,
    is_https: bool,
    is_framed: bool,
) {
    set(headers, SESSION, token, seconds, PARTITIONED);
    if is_framed {
        return set_framed(headers);
    }
    set(headers, LAX_SESSION, token, seconds, LAX);
    if !is_https {
        set(headers, HTTP_SESSION, token, seconds, HTTP);
    }
}

/// The [`FRAMED`] cookie grants no access, so it gets the longest lifetime that browsers allow.
pub(crate) fn set_framed(headers: &mut HeaderMap) {
    set(headers, FRAMED, "1", 400 * 86_400, PARTITIONED);
}

pub(crate) fn set_waking(headers: &mut HeaderMap, is_https: bool) {
    set(headers, WAKING, "1", WAKING_SECONDS, PARTITIONED);
    if !is_https {
        set(headers, HTTP_WAKING, "1", WAKING_SECONDS, HTTP);
    }
}

fn set(headers: &mut HeaderMap, name: &str, value: &str, seconds: u64, attributes: &str) {
    headers
        .append(SET_COOKIE, header_value(format!("{name}={value}; Max-Age={seconds}; Path=/; {attributes}")));
}

/// The edge's cookies of one request.
#[derive(Default)]
pub(crate) struct EdgeCookies {
    pub(crate) session: Option<String>,
    /// The values of [`HTTP_SESSION`], some of which other sandboxes may have set.
    pub(crate) http_sessions: Vec<String>,
    pub(crate) is_framed: bool,
    pub(crate) saw_waking: bool,
}

/// Removes the edge's cookies from a request, and leaves the app's cookies unchanged.
pub(crate) fn take_edge_cookies(headers: &mut HeaderMap, is_https: bool) -> EdgeCookies {
    let mut cookies = EdgeCookies::default();
    let Some(header) = headers.get(COOKIE) else { return cookies };
    let (edge_cookies, app_cookies): (Vec<_>, Vec<_>) =
        header.as_bytes().split(|byte| *byte == b';').partition(|pair| is_edge_cookie(pair));
    if edge_cookies.is_empty() {
        return cookies;
    }
    // Trim only plain spaces: another sandbox can set a cookie whose name is ours with other whitespace in front.
    let pairs =
        edge_cookies.iter().filter_map(|pair| str::from_utf8(pair).ok()?.trim_matches(' ').split_once('='));
    let (mut partitioned, mut lax) = (None, None);
    // Browsers send longer paths first. Ours is `/`, so few planted cookies can come after it.
    for (name, value) in pairs.rev() {
        match name {
            SESSION => partitioned = partitioned.or(Some(value)),
            LAX_SESSION => lax = lax.or(Some(value)),
            HTTP_SESSION if !is_https && cookies.http_sessions.len() < MAX_HTTP_SESSIONS => {
                cookies.http_sessions.push(value.to_owned());
            }
            FRAMED => cookies.is_framed = true,
            WAKING => cookies.saw_waking = true,
            HTTP_WAKING if !is_https => cookies.saw_waking = true,
            _ => {}
        }
    }
    // If the two differ, the partitioned cookie is the one that the browser failed to replace.
    cookies.session = lax.or(partitioned).map(str::to_owned);
    match app_cookies.join(&b';').trim_ascii() {
        [] => headers.remove(COOKIE),
        rest => headers.insert(COOKIE, header_value(rest)),
    };
    cookies
}

/// Whether a cookie's name has one of the edge's prefixes. Browsers send a nameless cookie back as its bare value, so
/// `=__Host-porthole=x` matches too.
fn is_edge_cookie(pair: &[u8]) -> bool {
    let pair = pair.trim_ascii_start();
    let name = pair.strip_prefix(b"=").unwrap_or(pair).trim_ascii_start();
    PREFIXES.iter().any(|prefix| {
        name.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
    })
}

/// Confines an app's `Set-Cookie` to its own preview by dropping `Domain`, and partitions the cookie if the preview
/// is framed. `None` if the cookie uses the edge's prefix.
pub(crate) fn scope_to_host(cookie: &HeaderValue, is_framed: bool) -> Option<HeaderValue> {
    let mut parts = cookie.as_bytes().split(|byte| *byte == b';');
    let mut kept = vec![parts.next().filter(|pair| !is_edge_cookie(pair))?];
    let dropped: &[&str] =
        if is_framed { &["domain", "samesite", "secure", "partitioned"] } else { &["domain"] };
    kept.extend(parts.filter(|attribute| {
        let name = attribute.split(|byte| *byte == b'=').next().unwrap_or_default().trim_ascii();
        !dropped.iter().any(|dropped| name.eq_ignore_ascii_case(dropped.as_bytes()))
    }));
    if is_framed {
        kept.push(b" SameSite=None; Secure; Partitioned");
    }
    Some(header_value(kept.join(&b';')))
}

#[cfg(any(test, fuzzing))]
pub(super) mod invariants {
    use super::*;

    /// Checks `bytes` both as a visitor's `Cookie` and as an app's `Set-Cookie`.
    pub(crate) fn check(bytes: &[u8]) {
        let Ok(header) = HeaderValue::from_bytes(bytes) else { return };
        let sent = parts(&header);
        let mut headers = HeaderMap::from_iter([(COOKIE, header.clone())]);
        let cookies = take_edge_cookies(&mut headers, true);
        let left = headers.get(COOKIE).map(parts).unwrap_or_default();
        let prefixes = PREFIXES.map(str::to_lowercase);
        assert!(
            !left.iter().any(|pair| prefixes.iter().any(|prefix| pair.to_lowercase().starts_with(prefix))),
            "the guest sees none of ours"
        );
        let is_apps = |pair: &&String| {
            !pair.is_empty() && !prefixes.iter().any(|prefix| pair.to_lowercase().contains(prefix))
        };
        assert!(left.iter().filter(is_apps).eq(sent.iter().filter(is_apps)), "and all of its own");
        assert!(cookies.session.is_none_or(|token| {
            [SESSION, LAX_SESSION]
                .iter()
                .any(|name| sent.contains(&format!("{name}={}", token.trim_ascii_end())))
        }));
        assert!(cookies.http_sessions.is_empty(), "HTTPS accepts only `__Host-` cookies");

        for is_framed in [false, true] {
            let Some(confined) = scope_to_host(&header, is_framed) else { continue };
            let set = parts(&confined);
            assert_eq!(set[0], sent[0]);
            let count = |name: &str| {
                set[1..]
                    .iter()
                    .filter(|part| name_and_value(&format!("{part}=")).0.eq_ignore_ascii_case(name))
                    .count()
            };
            assert!(count("domain") == 0 && (!is_framed || count("samesite") == 1));
            let returned = match name_and_value(&set[0]) {
                ("", value) => value.into(),
                (name, value) => format!("{name}={value}"),
            };
            let cookies =
                take_edge_cookies(&mut HeaderMap::from_iter([(COOKIE, header_value(returned))]), false);
            assert!(
                cookies.session.is_none()
                    && cookies.http_sessions.is_empty()
                    && !cookies.is_framed
                    && !cookies.saw_waking,
                "an app sets none of ours"
            );
        }
    }

    fn parts(header: &HeaderValue) -> Vec<String> {
        String::from_utf8_lossy(header.as_bytes()).split(';').map(|part| part.trim_ascii().into()).collect()
    }

    /// The name and the value, as a browser reads them.
    fn name_and_value(pair: &str) -> (&str, &str) {
        let (name, value) = pair.split_once('=').unwrap_or(("", pair));
        (name.trim_ascii(), value.trim_ascii())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_the_edges_cookies_are_taken() {
        for (sent, session, left) in [
            ("__Host-porthole=T; a=1;b=\"é\"", Some("T"), Some("a=1;b=\"é\"")),
            ("a=1; __Host-porthole=T; __Host-porthole-framed=1", Some("T"), Some("a=1")),
            ("__Host-porthole=T", Some("T"), None),
            ("__host-porthole=planted; a=1", None, Some("a=1")),
            ("__Host-porthole-lax=T; __Host-porthole=stale", Some("T"), None),
            ("__Host-porthole=stale; __Host-porthole-lax=T", Some("T"), None),
            ("__porthole=planted; a=1", None, Some("a=1")),
        ] {
            let mut headers = HeaderMap::from_iter([(COOKIE, header_value(sent))]);
            assert_eq!(take_edge_cookies(&mut headers, true).session.as_deref(), session, "{sent}");
            assert_eq!(headers.get(COOKIE), left.map(header_value).as_ref(), "{sent}");
        }
    }

    #[test]
    fn an_apps_cookie_stays_on_its_own_preview() {
        for (set, is_framed, passed) in [
            ("a=1; Path=/;HttpOnly", false, Some("a=1; Path=/;HttpOnly")),
            ("domain=1; DOMAIN = .preview.test; Path=/;\tdomain=x", false, Some("domain=1; Path=/")),
            ("a=1; SameSite=Lax; secure", true, Some("a=1; SameSite=None; Secure; Partitioned")),
            ("__Host-porthole=x; Secure", false, None),
            ("__porthole=x", false, None),
            (" = __HOST-porthole=x", false, None),
        ] {
            assert_eq!(scope_to_host(&header_value(set), is_framed), passed.map(header_value), "{set}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn the_edges_cookies_and_an_apps_never_mix(
            text in "(__Host-porthole(-framed|-lax)?=|__porthole=|__HOST-porthole|Domain|samesite|[;= \taé]|; |;){0,10}",
        ) {
            invariants::check(text.as_bytes());
        }
    }
}
