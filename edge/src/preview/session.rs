//! Turns a link into cookies. A cookie belongs to one preview, so a link for several ports passes once
//! through each of them before it arrives.

use std::time::SystemTime;

use http::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_ORIGIN, CACHE_CONTROL, LOCATION, ORIGIN,
    SET_COOKIE,
};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use porthole_config::Port;
use porthole_runtime::token::{Claims, MAX_PORTS, PARAMETER};

use super::access::{Carrier, Credential};
use super::visit::{Fetch, Site, header_value};
use super::{Shared, cookies};
use crate::proxy::failure::{Code, Failure};
use crate::proxy::{self, Body};

/// The edge answers this path itself when it comes with a token in its query. With no `to` it only
/// sets the cookies, which is how an embedding page renews them.
const PATH: &str = "/.porthole/session";
/// Browsers drop a cookie of more than 4,096 bytes, name included.
const MAX_COOKIE_BYTES: usize = 4000;

/// The answer to a link, if the request is one that a browser follows.
pub(super) fn open(
    shared: &Shared,
    site: &Site<'_>,
    head: &Parts,
    credential: &Credential,
    claims: &Claims,
) -> Option<Response<Body>> {
    let fetch = Fetch(&head.headers);
    let mut journey = match head.uri.path() {
        _ if credential.carrier != Carrier::Link || head.method != Method::GET => return None,
        PATH => Journey::resumed(head.uri.query().unwrap_or_default(), site.port),
        _ if fetch.is_navigation() => {
            Journey { start: site.port, target: Some(head.uri.to_string()), is_framed: false }
        }
        _ => return None,
    };
    if credential.token.len() > MAX_COOKIE_BYTES || claims.ports.len() > MAX_PORTS {
        let reason = format!(
            "A link's token can have {MAX_COOKIE_BYTES} bytes and {MAX_PORTS} ports, and this has more."
        );
        return Some(shared.pages.show(&Code::BadRequest.because(reason)));
    }
    // After a redirect a fetch no longer says who made it, so the journey remembers.
    journey.is_framed = (journey.is_framed || shared.is_from_embedding_site(fetch)) && !fetch.is_top_level();
    // A customer's name is another site, to which the other ports' cookies would not be sent.
    let ports = if site.custom_name.is_some() { &[][..] } else { &claims.ports };
    let mut response = match journey.next_stop(site, &credential.token, ports) {
        Some(location) => redirect(StatusCode::SEE_OTHER, &location),
        None => bodiless(StatusCode::NO_CONTENT),
    };

    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let lifetime = claims.expires.saturating_sub(now);
    let headers = response.headers_mut();
    headers.append(SET_COOKIE, cookies::set(cookies::SESSION, &credential.token, lifetime));
    if journey.is_framed {
        headers.append(SET_COOKIE, cookies::framed());
    }
    // Whoever asks holds the token already, and learns only that it is good.
    if let Some(origin) = head.headers.get(ORIGIN) {
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        headers.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    }
    Some(response)
}

struct Journey {
    start: Port,
    /// The path and query that the link had.
    target: Option<String>,
    is_framed: bool,
}

impl Journey {
    fn resumed(query: &str, here: Port) -> Self {
        let value = |name| {
            form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value)
        };
        Self {
            start: value("from").and_then(|port| port.parse().ok()).unwrap_or(here),
            target: value("to").map(String::from),
            is_framed: value("framed").is_some(),
        }
    }

    /// Always one of the sandbox's own origins, so this is no open redirect.
    fn next_stop(&self, site: &Site<'_>, token: &str, ports: &[Port]) -> Option<String> {
        let is_ahead = |port: &Port| *port != self.start && (site.port == self.start || *port > site.port);
        let Some(next) = ports.iter().copied().filter(is_ahead).min() else {
            let target = self.target.as_ref()?;
            return Some(site.origin_of(self.start) + if target.starts_with('/') { target } else { "/" });
        };
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.append_pair(PARAMETER, token).append_pair("from", &self.start.to_string());
        query.extend_pairs(self.target.iter().map(|target| ("to", target)));
        query.extend_pairs(self.is_framed.then_some(("framed", "1")));
        Some(format!("{}{PATH}?{}", site.origin_of(next), query.finish()))
    }
}

/// Sends a person who has no working token to the platform's login page, which sends them back with one.
pub(super) fn log_in(
    shared: &Shared,
    site: &Site<'_>,
    head: &Parts,
    credential: Option<&Credential>,
    failure: &Failure,
) -> Option<Response<Body>> {
    let login = shared.settings.login_url.as_ref()?;
    let is_lacking = match failure.code {
        Code::TokenMissing | Code::TokenExpired => true,
        // A link that is refused may be the login page's own, and would go round for ever.
        Code::TokenInvalid => credential.is_some_and(|credential| credential.carrier == Carrier::Cookie),
        _ => false,
    };
    (is_lacking && head.method == Method::GET && Fetch(&head.headers).is_top_level()).then(|| {
        let here: String =
            form_urlencoded::byte_serialize(format!("{}{}", site.origin, head.uri).as_bytes()).collect();
        redirect(
            StatusCode::SEE_OTHER,
            &format!("{login}{}return_to={here}", if login.0.query().is_some() { '&' } else { '?' }),
        )
    })
}

pub(super) fn redirect(status: StatusCode, location: &str) -> Response<Body> {
    let mut response = bodiless(status);
    response.headers_mut().insert(LOCATION, header_value(location));
    response
}

pub(super) fn bodiless(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(proxy::empty());
    *response.status_mut() = status;
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
