//! Exchanges the token in a preview link for session cookies. A cookie belongs to one preview, so a link for several
//! ports redirects through each port's preview before it reaches its target.

use std::time::SystemTime;

use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};
use porthole_config::Port;
use porthole_runtime::token::{Claims, MAX_PORTS, PARAMETER};

use super::access;
use super::address::PreviewAddress;
use super::credentials::{Credential, Credentials, TokenSource};
use super::headers::{FetchMetadata, cookies, header_value, response};
use super::state::EdgeState;
use crate::proxy::failure::Code;
use crate::proxy::{self, Body};

/// The edge serves this path itself if the query has a token. Without a `to` parameter it only sets the cookies,
/// which is how an embedding page renews them.
pub(super) const PATH: &str = "/.porthole/session";
/// Browsers drop a cookie of more than 4,096 bytes, name included.
const MAX_COOKIE_BYTES: usize = 4000;
/// A cookie outlives its token by this much, so that the visitor is told that the link has expired.
const EXPIRED_COOKIE_SECONDS: u64 = 30 * 86_400;

/// The response that sets the session cookie for a link's token. `None` unless the request is a page load, or is for
/// [`PATH`].
pub(super) async fn establish(
    state: &EdgeState,
    preview: &PreviewAddress,
    head: &Parts,
    credentials: &Credentials,
    credential: &Credential,
    claims: &Claims,
) -> Option<Response<Body>> {
    let fetch = FetchMetadata(&head.headers);
    let mut chain = match head.uri.path() {
        _ if head.method != Method::GET => return None,
        PATH => RedirectChain::from_query(head.uri.query().unwrap_or_default(), preview.port),
        _ if fetch.is_navigation() => {
            RedirectChain { start: preview.port, target: Some(head.uri.to_string()), is_framed: false }
        }
        _ => return None,
    };
    if credential.token.len() > MAX_COOKIE_BYTES || claims.ports.len() > MAX_PORTS {
        let reason = format!(
            "A link's token can have {MAX_COOKIE_BYTES} bytes and {MAX_PORTS} ports, and this has more."
        );
        return Some(state.error_pages.render(&Code::BadRequest.because(reason)));
    }
    // After a redirect the browser no longer names the embedder, so the chain carries that fact in its query.
    chain.is_framed = (chain.is_framed || fetch.is_from_cross_site_embedder(&state.settings.embed_origins))
        && !fetch.is_top_level();
    // A custom domain is a different site, from which the browser would not send the other ports' cookies.
    let ports = if preview.custom_domain.is_some() { &[][..] } else { &claims.ports };
    let mut response = match chain.next_location(preview, &credential.token, ports) {
        Some(location) => redirect(StatusCode::SEE_OTHER, &location),
        None => empty_response(StatusCode::NO_CONTENT),
    };

    let cookie = credentials.get(TokenSource::Cookie).map_or("", |cookie| &cookie.token);
    let held = access::verify_for(state, preview, cookie).await;
    let headers = response.headers_mut();
    match held {
        Ok((_, held)) if should_keep_session(&held, claims) => {
            set_cookie(headers, preview, cookie, &held, chain.is_framed)
        }
        _ => set_cookie(headers, preview, &credential.token, claims, chain.is_framed),
    }
    // Any origin may read this response: the caller already holds the token, and learns only that the token is valid.
    if let Some(origin) = head.headers.get(header::ORIGIN) {
        response::allow_reading(headers, origin.clone());
    }
    Some(response)
}

/// A link that names another visitor always replaces the session.
fn should_keep_session(held: &Claims, offered: &Claims) -> bool {
    held.expires > offered.expires && (offered.visitor.is_none() || offered.visitor == held.visitor)
}

pub(super) fn set_cookie(
    headers: &mut HeaderMap,
    preview: &PreviewAddress,
    token: &str,
    claims: &Claims,
    is_framed: bool,
) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let lifetime = claims.expires.saturating_sub(now).saturating_add(EXPIRED_COOKIE_SECONDS);
    cookies::set_session(headers, token, lifetime, preview.is_https, is_framed);
}

/// Takes a token that did not work out of the address bar, when the visitor has been admitted without it.
pub(super) fn redirect_without_token(preview: &PreviewAddress, head: &Parts) -> Option<Response<Body>> {
    (head.method == Method::GET && FetchMetadata(&head.headers).is_navigation())
        .then(|| redirect(StatusCode::SEE_OTHER, &format!("{}{}", preview.origin, head.uri)))
}

/// The state of the redirects through a link's ports. Each redirect carries the state in its query.
struct RedirectChain {
    start: Port,
    /// The link's path and query, to which the last redirect leads.
    target: Option<String>,
    is_framed: bool,
}

impl RedirectChain {
    fn from_query(query: &str, here: Port) -> Self {
        let value = |name| {
            form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value)
        };
        Self {
            start: value("from").and_then(|port| port.parse().ok()).unwrap_or(here),
            target: value("to").map(String::from),
            is_framed: value("framed").is_some(),
        }
    }

    /// The next port's session URL, or else the link's target. Both are on the sandbox's own origins, so this is not
    /// an open redirect.
    fn next_location(&self, preview: &PreviewAddress, token: &str, ports: &[Port]) -> Option<String> {
        let is_ahead =
            |port: &Port| *port != self.start && (preview.port == self.start || *port > preview.port);
        let Some(next) = ports.iter().copied().filter(is_ahead).min() else {
            let target = self.target.as_ref()?;
            return Some(preview.origin_of(self.start) + if target.starts_with('/') { target } else { "/" });
        };
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.append_pair(PARAMETER, token).append_pair("from", &self.start.to_string());
        query.extend_pairs(self.target.iter().map(|target| ("to", target)));
        query.extend_pairs(self.is_framed.then_some(("framed", "1")));
        Some(format!("{}{PATH}?{}", preview.origin_of(next), query.finish()))
    }
}

pub(super) fn redirect(status: StatusCode, location: &str) -> Response<Body> {
    let mut response = empty_response(status);
    response.headers_mut().insert(header::LOCATION, header_value(location));
    response
}

pub(super) fn empty_response(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(proxy::empty());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
