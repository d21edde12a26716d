//! Keeps a guest from using credentials of its own at a host that has an injection. With those it could
//! upload data to an account that the operator does not control.
//!
//! They are found before the plugins run. One that a plugin overwrites is harmless, and one that is still
//! there afterwards refuses the request. Cookies are dropped instead, since clients send them unasked.

mod fields;

use http::header::{COOKIE, HeaderMap, HeaderName, HeaderValue};
use http::{Request, Uri};
use porthole_config::policy::{Injection, SourceLocation};
use porthole_plugin_host::Edit;

use self::fields::{Credential, Placeholders};

/// The credentials of its own that a guest has put in one request.
#[derive(Default)]
pub(super) struct OwnCredentials {
    forbidden: Vec<(Location, SourceLocation)>,
    allowed: Vec<Location>,
    /// The request's target as it came, where its query has a credential that is allowed.
    target: Option<Uri>,
    pub(super) has_dropped_cookies: bool,
}

enum Location {
    Header(HeaderName, HeaderValue),
    /// Its name, and all of `name=value` as it was written.
    Parameter(String, String),
}

impl OwnCredentials {
    /// `injections` are those that have secrets. An error is the reason for refusing the request.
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

        let is_configured = |name: &str| {
            injections
                .iter()
                .flat_map(|injection| injection.key_locations())
                .any(|own| own.eq_ignore_ascii_case(name))
        };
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
                // A plugin that swaps the placeholder would change the value, and keep the rest of it.
                (Credential::BesidePlaceholder, Some(injection)) => {
                    return Err(location.refusal(&injection.location));
                }
                (Credential::BesidePlaceholder, None) => {}
                (Credential::Alone, Some(injection)) => {
                    found.forbidden.push((location, injection.location.clone()))
                }
                (Credential::Alone, None) => found.allowed.push(location),
            }
        }
        let is_in_query = found.allowed.iter().any(|location| matches!(location, Location::Parameter(..)));
        found.target = is_in_query.then(|| request.uri().clone());
        Ok(found)
    }

    /// Call it after the plugins. It puts back the allowed credentials that they have overwritten, and returns
    /// the edits that it has so undone.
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
            Some((location, place)) => Err(location.refusal(place)),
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

    /// Only whole values are compared, so a refusal tells the guest nothing about a part of the key.
    fn is_in<B>(&self, request: &Request<B>) -> bool {
        match self {
            Self::Header(name, value) => request.headers().get_all(name).iter().any(|sent| sent == value),
            Self::Parameter(_, pair) => pairs(request.uri()).any(|sent| sent == pair),
        }
    }

    fn refusal(&self, injection: &SourceLocation) -> String {
        let kind = if matches!(self, Self::Header(..)) { "header" } else { "query parameter" };
        let name: String = self.name().chars().take(64).collect();
        format!(
            "the {kind} {name:?} holds a credential other than this sandbox's placeholder; to let it pass, add \
             `guest_credentials = [{name:?}]` to the injection at {injection}"
        )
    }
}

pub(super) fn has_placeholder(headers: &HeaderMap, placeholder: &str) -> bool {
    let mut values = headers.values().filter_map(|value| value.to_str().ok());
    values.any(|value| fields::split_scheme(value).1.contains(placeholder))
}

/// Some servers also split a query at semicolons.
fn pairs(target: &Uri) -> impl Iterator<Item = &str> {
    target.query().into_iter().flat_map(|query| query.split(['&', ';']))
}

/// Keeps those whose value is a placeholder. Returns whether there were any others.
fn drop_cookies(headers: &mut HeaderMap, placeholders: Placeholders<'_>) -> bool {
    let Some(header) = headers.remove(COOKIE) else { return false };
    let text = String::from_utf8_lossy(header.as_bytes());
    let (kept, dropped): (Vec<_>, Vec<_>) =
        text.split(';').map(str::trim).partition(|cookie| placeholders.is_only_value_of(cookie));
    let kept = HeaderValue::try_from(kept.join("; ")).ok().filter(|kept| !kept.is_empty());
    headers.extend(kept.map(|kept| (COOKIE, kept)));
    !dropped.is_empty()
}
