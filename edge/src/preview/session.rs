//! Exchanges the token in a preview link for session cookies. A cookie belongs to one preview, so a link for several
//! ports redirects through each port's preview before it reaches its target.

use std::time::SystemTime;

use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode, header};
use porthole_config::Port;
use porthole_runtime::token::{Claims, MAX_PORTS, PARAMETER};

use super::access::{Credential, TokenSource};
use super::address::PreviewAddress;
use super::headers::{FetchMetadata, cookies, header_value};
use super::state::EdgeState;
use crate::proxy::failure::{Code, Failure};
use crate::proxy::{self, Body};

/// The edge serves this path itself if the query has a token. Without a `to` parameter it only sets the cookies,
/// which is how an embedding page renews them.
const PATH: &str = "/.porthole/session";
/// Browsers drop a cookie of more than 4,096 bytes, name included.
const MAX_COOKIE_BYTES: usize = 4000;

/// The response that sets the session cookie. `None` unless the token came in the query of a page load or of a
/// request for [`PATH`].
pub(super) fn establish(
    state: &EdgeState,
    preview: &PreviewAddress<'_>,
    head: &Parts,
    credential: &Credential,
    claims: &Claims,
) -> Option<Response<Body>> {
    let fetch = FetchMetadata(&head.headers);
    let mut chain = match head.uri.path() {
        _ if credential.source != TokenSource::Link || head.method != Method::GET => return None,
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

    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let lifetime = claims.expires.saturating_sub(now);
    let headers = response.headers_mut();
    cookies::set_session(headers, &credential.token, lifetime, preview.is_https, chain.is_framed);
    // Any origin may read this response: the caller already holds the token, and learns only that the token is valid.
    if let Some(origin) = head.headers.get(header::ORIGIN) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        headers.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    }
    Some(response)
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
    fn next_location(&self, preview: &PreviewAddress<'_>, token: &str, ports: &[Port]) -> Option<String> {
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

/// Redirects a page load that lacks a valid token to the platform's login page, which redirects back with a token.
pub(super) fn redirect_to_login(
    state: &EdgeState,
    preview: &PreviewAddress<'_>,
    head: &Parts,
    credential: Option<&Credential>,
    failure: &Failure,
) -> Option<Response<Body>> {
    let login = state.settings.login_url.as_ref()?;
    let needs_login = match failure.code {
        Code::TokenMissing | Code::TokenExpired => true,
        // An invalid token in a link may have come from the login page, and redirecting there again would loop.
        Code::TokenInvalid => credential.is_some_and(|credential| credential.source == TokenSource::Cookie),
        _ => false,
    };
    (needs_login && head.method == Method::GET && FetchMetadata(&head.headers).is_top_level()).then(|| {
        let here: String =
            form_urlencoded::byte_serialize(format!("{}{}", preview.origin, head.uri).as_bytes()).collect();
        let separator = if login.0.query().is_some() { '&' } else { '?' };
        redirect(StatusCode::SEE_OTHER, &format!("{login}{separator}return_to={here}"))
    })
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
