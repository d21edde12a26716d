//! Blocks foreign credentials: a guest's own credentials, sent to a host that has an injection. With those
//! the guest could upload data to an account that the operator does not control.
//!
//! The request is scanned before the plugins run. A credential that a plugin overwrites is harmless, and a
//! credential that remains gets the request denied. Cookies are dropped instead, since clients send cookies
//! automatically.

use http::header::{COOKIE, HeaderMap, HeaderName, HeaderValue};
use http::{Request, Uri};
use porthole_config::policy::Injection;
use porthole_plugin_host::Edit;

use super::credential_fields::{self, Credential, Placeholders};

/// The foreign credentials in one request.
#[derive(Default)]
pub(super) struct ForeignCredentials {
    /// Each with the reason for denying the request.
    forbidden: Vec<(Location, String)>,
    allowed: Vec<Location>,
    /// The request's original URI, if its query has an allowed credential that may need restoring.
    target: Option<Uri>,
    pub(super) has_dropped_cookies: bool,
}

enum Location {
    Header(HeaderName, HeaderValue),
    /// The parameter's decoded name, and the raw `name=value` pair.
    Parameter(String, String),
}

impl ForeignCredentials {
    /// `injections` are the host's injections that have secrets. The error is the reason for denying the
    /// request.
    pub(super) fn find<'a, B>(
        request: &mut Request<B>,
        injections: &[&Injection],
        placeholders: impl Iterator<Item = &'a str>,
    ) -> Result<Self, String> {
        let mut found = Self::default();
        if injections.is_empty() {
            return Ok(found);
        }
        let placeholders = Vec::from_iter(placeholders);
        let placeholders = Placeholders(&placeholders);
        let forbidding =
            |name: &str| injections.iter().find(|injection| !injection.guest_credentials.allows(name));
        if forbidding(COOKIE.as_str()).is_some() {
            found.has_dropped_cookies = drop_cookies(request.headers_mut(), placeholders);
        }

        let configured = Vec::from_iter(injections.iter().flat_map(|injection| injection.key_locations()));
        let is_configured = |name: &str| configured.iter().any(|own| own.eq_ignore_ascii_case(name));
        let in_headers = request.headers().iter().filter_map(|(name, value)| {
            let credential =
                placeholders.in_header(name.as_str(), value.as_bytes(), is_configured(name.as_str()))?;
            Some((credential, Location::Header(name.clone(), value.clone())))
        });
        let in_query = pairs(request.uri()).filter_map(|pair| {
            let (name, value) = form_urlencoded::parse(pair.as_bytes()).next()?;
            let credential = placeholders.in_parameter(&name, &value, is_configured(&name))?;
            Some((credential, Location::Parameter(name.into_owned(), pair.into())))
        });
        for (credential, location) in in_headers.chain(in_query) {
            match (credential, forbidding(location.name())) {
                // Deny at once: a plugin that replaces the placeholder changes the value but keeps the
                // credential, so `enforce` would miss it.
                (Credential::BesidePlaceholder, Some(injection)) => {
                    return Err(location.denial_reason(injection));
                }
                (Credential::BesidePlaceholder, None) => {}
                (Credential::Alone, Some(injection)) => {
                    let reason = location.denial_reason(injection);
                    found.forbidden.push((location, reason))
                }
                (Credential::Alone, None) => found.allowed.push(location),
            }
        }
        let is_in_query = found.allowed.iter().any(|location| matches!(location, Location::Parameter(..)));
        found.target = is_in_query.then(|| request.uri().clone());
        Ok(found)
    }

    /// Runs after the plugins. Restores the allowed credentials that the plugins overwrote, and returns the
    /// edits that were undone. Fails if a forbidden credential remains.
    pub(super) fn enforce<B>(&self, request: &mut Request<B>) -> Result<Vec<Edit>, String> {
        let overwritten: Vec<_> = self.allowed.iter().filter(|location| !location.is_in(request)).collect();
        let mut undone = Vec::new();
        for location in overwritten {
            undone.push(match location {
                Location::Header(name, value) => {
                    request.headers_mut().insert(name, value.clone());
                    Edit::Header(name.clone())
                }
                Location::Parameter(..) => {
                    self.target.iter().for_each(|target| *request.uri_mut() = target.clone());
                    Edit::Query
                }
            });
        }
        match self.forbidden.iter().find(|(location, _)| location.is_in(request)) {
            Some((_, reason)) => Err(reason.clone()),
            None => Ok(undone),
        }
    }
}

impl Location {
    fn name(&self) -> &str {
        match self {
            Self::Header(name, _) => name.as_str(),
            Self::Parameter(name, _) => name,
        }
    }

    /// Compares only whole values, so that a guest cannot use denials to guess the injected key piece by
    /// piece.
    fn is_in<B>(&self, request: &Request<B>) -> bool {
        match self {
            Self::Header(name, value) => request.headers().get_all(name).iter().any(|sent| sent == value),
            Self::Parameter(_, pair) => pairs(request.uri()).any(|sent| sent == pair),
        }
    }

    fn denial_reason(&self, Injection { location, service, .. }: &Injection) -> String {
        let kind = if matches!(self, Self::Header(..)) { "header" } else { "query parameter" };
        let name: String = self.name().chars().take(64).collect();
        let advice = match service {
            Some(_) => format!(", which the service at {location} never lets pass"),
            None => format!(
                "; to let it pass, add `guest_credentials = [{name:?}]` to the injection at {location}"
            ),
        };
        format!("the {kind} {name:?} holds a credential other than this sandbox's placeholder{advice}")
    }
}

pub(super) fn has_placeholder(headers: &HeaderMap, placeholder: &str) -> bool {
    let mut values = headers.values().filter_map(|value| value.to_str().ok());
    values.any(|value| credential_fields::split_scheme(value).1.contains(placeholder))
}

/// A service puts its key in one place. The API would reject a placeholder that the client has sent in another.
pub(super) fn remove_placeholders<B>(request: &mut Request<B>, placeholders: &[&str]) {
    for name in ["authorization", "x-api-key", "x-goog-api-key"] {
        let mut values = request.headers().get_all(name).iter().filter_map(|value| value.to_str().ok());
        if values.any(|value| {
            placeholders.iter().any(|own| credential_fields::split_scheme(value).1.contains(own))
        }) {
            request.headers_mut().remove(name);
        }
    }
    let is_key = |pair: &&str| pair.strip_prefix("key=").is_some_and(|value| placeholders.contains(&value));
    let (removed, kept): (Vec<_>, Vec<_>) =
        request.uri().query().unwrap_or_default().split('&').partition(is_key);
    if !removed.is_empty()
        && let Ok(target) =
            format!("{}?{}", request.uri().path(), kept.join("&")).trim_end_matches('?').parse()
    {
        *request.uri_mut() = target;
    }
}

/// Some servers also split a query at semicolons.
fn pairs(target: &Uri) -> impl Iterator<Item = &str> {
    target.query().into_iter().flat_map(|query| query.split(['&', ';']))
}

/// Removes every cookie whose value is not a placeholder. Returns whether any cookie was removed.
fn drop_cookies(headers: &mut HeaderMap, placeholders: Placeholders<'_>) -> bool {
    let Some(header) = headers.remove(COOKIE) else { return false };
    let text = String::from_utf8_lossy(header.as_bytes());
    let (kept, dropped): (Vec<_>, Vec<_>) =
        text.split(';').map(str::trim).partition(|cookie| placeholders.is_cookies_value(cookie));
    let kept = HeaderValue::try_from(kept.join("; ")).ok().filter(|kept| !kept.is_empty());
    headers.extend(kept.map(|kept| (COOKIE, kept)));
    !dropped.is_empty()
}
