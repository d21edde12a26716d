//! Puts an API key into a request: in a header, in Basic credentials, in the query, or in place of the
//! placeholder in a header that carries credentials.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use porthole_plugin::credentials::{basic, escape};
use porthole_plugin::{Outcome, Plugin, Request, Result};

/// The headers in which the placeholder is replaced by default. These are exact names and not a pattern, because the
/// guest chooses the header, and APIs store and echo headers such as `x-amz-meta-api-key`.
const CREDENTIAL_HEADERS: [&str; 21] = [
    "api-key",
    "api-token",
    "apikey",
    "authorization",
    "circle-token",
    "dd-api-key",
    "fastly-key",
    "ocp-apim-subscription-key",
    "private-token",
    "sec-websocket-protocol",
    "x-access-token",
    "x-api-key",
    "x-api-token",
    "x-apikey",
    "x-auth-key",
    "x-auth-token",
    "x-figma-token",
    "x-goog-api-key",
    "x-subscription-token",
    "x-vault-token",
    "xi-api-key",
];

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ApiKey {
    header: Option<String>,
    prefix: Option<String>,
    /// More headers in which to replace the placeholder.
    #[serde(default)]
    headers: Vec<String>,
    query: Option<String>,
    /// Sends Basic credentials with this user name, and the key as the password.
    username: Option<String>,
    /// Sends Basic credentials with this password, and the key as the user name.
    password: Option<String>,
}

porthole_plugin::export!(ApiKey);

impl Plugin for ApiKey {
    const SECRETS: &[&str] = &["key"];

    fn check(&self) -> Result<()> {
        let is_name = |name: &str| {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        if let Some(name) = self.query.iter().find(|name| !is_name(name)) {
            return Err(format!("{name:?} is not the name of a parameter"));
        }
        self.header.iter().chain(&self.headers).try_for_each(|name| porthole_plugin::require_header(name))?;
        match [&self.header, &self.query, &self.username, &self.password].into_iter().flatten().count() {
            _ if self.prefix.is_some() && self.header.is_none() => {
                Err("`prefix` needs a `header` to go in".into())
            }
            0 if porthole_plugin::placeholder().is_none() => {
                Err("it needs `env`, to swap a placeholder, or `header`, `query` or `username` in its config"
                    .into())
            }
            0 => Ok(()),
            1 if self.headers.is_empty() => Ok(()),
            _ => Err("give only one of `header`, `headers`, `query`, `username` and `password`".into()),
        }
    }

    fn on_request(&self, request: &Request) -> Result<Outcome> {
        let key = porthole_plugin::secret("key")?;
        match self {
            Self { header: Some(header), prefix, .. } => {
                request.set(header, prefix.clone().unwrap_or_default() + &key)
            }
            Self { query: Some(name), .. } => set_parameter(request, name, &key),
            Self { username: Some(username), .. } => request.set("authorization", basic(username, &key)),
            Self { password: Some(password), .. } => request.set("authorization", basic(&key, password)),
            Self { headers, .. } => swap_in_headers(request, headers, &key),
        }?;
        Ok(Outcome::Forward)
    }
}

fn set_parameter(request: &Request, name: &str, key: &str) -> Result<()> {
    let (query, own) = (request.query(), format!("{name}={}", escape(key)));
    let others =
        query.iter().flat_map(|query| query.split('&')).filter(|pair| pair.split('=').next() != Some(name));
    request.set_query(Some(&others.chain([&*own]).collect::<Vec<_>>().join("&")))
}

fn swap_in_headers(request: &Request, listed: &[String], key: &str) -> Result<()> {
    let placeholder = &porthole_plugin::placeholder().ok_or("no placeholder")?;
    let may_hold_key = |name: &str| {
        CREDENTIAL_HEADERS.contains(&name) || listed.iter().any(|own| own.eq_ignore_ascii_case(name))
    };
    let mut headers = BTreeMap::<String, Vec<Vec<u8>>>::new();
    for (name, value) in request.headers().into_iter().filter(|(name, _)| may_hold_key(name)) {
        headers.entry(name).or_default().push(value);
    }
    for (name, values) in headers {
        let swapped: Vec<_> =
            values.iter().map(|value| swap(value, placeholder, key).unwrap_or(value.clone())).collect();
        if swapped != values {
            request.set_header(&name, &swapped)?;
        }
    }
    Ok(())
}

/// Replaces the placeholder in a header's value, also inside Basic credentials. Returns `None` if the value is not
/// UTF-8.
fn swap(value: &[u8], placeholder: &str, key: &str) -> Option<Vec<u8>> {
    let value = str::from_utf8(value).ok()?;
    Some(match basic_credentials(value).filter(|credentials| credentials.contains(placeholder)) {
        Some(credentials) => format!("Basic {}", BASE64.encode(credentials.replace(placeholder, key))).into(),
        None => value.replace(placeholder, key).into(),
    })
}

fn basic_credentials(value: &str) -> Option<String> {
    let (_, encoded) = value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    String::from_utf8(BASE64.decode(encoded.trim()).ok()?).ok()
}
