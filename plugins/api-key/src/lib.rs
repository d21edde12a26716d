//! Puts an API key into a request: in a fixed header, or wherever the guest put its placeholder.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use porthole_plugin::{Plugin, Request, Result};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ApiKey {
    header: Option<String>,
    prefix: Option<String>,
}

porthole_plugin::export!(ApiKey);

impl Plugin for ApiKey {
    const SECRETS: &[&str] = &["key"];

    fn check(&self) -> Result<()> {
        let is_name = |name: &str| {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        match &self.header {
            Some(header) if !is_name(header) => Err(format!("{header:?} is not a header's name")),
            None if self.prefix.is_some() => Err("`prefix` needs a `header` to go in".into()),
            None if porthole_plugin::placeholder().is_none() => {
                Err("it needs `env`, to swap a placeholder, or `header` in its config".into())
            }
            _ => Ok(()),
        }
    }

    fn on_request(&self, request: &Request) -> Result<()> {
        let key = porthole_plugin::secret("key")?;
        match &self.header {
            Some(header) => {
                request.set_header(header, &[(self.prefix.clone().unwrap_or_default() + &key).into()])
            }
            None => swap_in_headers(request, &porthole_plugin::placeholder().ok_or("no placeholder")?, &key),
        }
    }
}

fn swap_in_headers(request: &Request, placeholder: &str, key: &str) -> Result<()> {
    let mut headers = BTreeMap::<String, Vec<Vec<u8>>>::new();
    for (name, value) in request.headers() {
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

/// `None` for a value that is not text, and so holds no placeholder.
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
