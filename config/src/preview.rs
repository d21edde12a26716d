//! Preview settings, and the format of a preview's host name.

use std::collections::BTreeSet;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::plugin::Setup;
use crate::policy::PathPattern;
use crate::{HostName, Invalid, Port, Principal};

/// The preview settings of one port of a sandbox.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PortSettings {
    /// Anyone may visit, and so wake the sandbox, without a token.
    pub public: bool,
    /// The paths that need no token.
    #[serde(default)]
    pub public_paths: BTreeSet<PathPattern>,
    /// Who may visit after signing in.
    #[serde(default)]
    pub shared_with: BTreeSet<Principal>,
    pub host: HostMode,
    #[serde(default)]
    pub host_reason: HostReason,
    /// Custom domains that also lead to this port.
    pub domains: BTreeSet<HostName>,
    /// The plugins that run, in this order, on each authorised request.
    #[serde(default)]
    pub plugins: Vec<Setup>,
}

impl PortSettings {
    /// Whether anyone can get in without a token that control has issued.
    pub fn admits_without_token(&self) -> bool {
        self.public || !self.public_paths.is_empty() || !self.shared_with.is_empty()
    }

    /// Whether `host` was chosen by hand. Only that could choose `public` before reasons were stored.
    pub fn is_host_set(&self) -> bool {
        matches!(
            (self.host_reason, self.host),
            (HostReason::Set, _) | (HostReason::Default, HostMode::Public)
        )
    }

    /// Takes what the edge has learned from the app, unless `host` was chosen by hand.
    pub fn learn_host(&mut self, reason: HostReason) {
        if !self.is_host_set() && reason != HostReason::Set {
            (self.host, self.host_reason) = (reason.implied_mode(), reason);
        }
    }
}

/// Why a port has its `host`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HostReason {
    /// The app has shown no need for the public name.
    #[default]
    Default,
    /// It was chosen through the API.
    Set,
    /// The app builds URLs from the request's host.
    WritesUrls,
    /// The app builds URLs from the request's host, and always with `http`.
    WritesHttpUrls,
    /// The app refuses requests for the public name.
    RefusesPublic,
}

impl HostReason {
    fn implied_mode(self) -> HostMode {
        match self {
            Self::WritesUrls | Self::WritesHttpUrls => HostMode::Public,
            Self::Default | Self::Set | Self::RefusesPublic => HostMode::Localhost,
        }
    }
}

/// A request that the edge has responded to. It holds no query, headers or body.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct RecentRequest {
    /// When the response began.
    pub time: Timestamp,
    pub port: Port,
    pub method: String,
    pub path: String,
    pub status: u16,
    /// From the request's head to the response's head.
    pub duration_ms: u64,
    /// Whether the request woke the sandbox, or waited for a wake.
    pub woke: bool,
    pub visitor: Option<String>,
    /// The `Porthole-Error` of a response that the edge made itself.
    pub error: Option<String>,
    /// What the edge told the visitor about that error.
    pub reason: Option<String>,
}

impl RecentRequest {
    /// How many requests are kept for each sandbox.
    pub const KEPT: usize = 200;
}

/// Which host name the app in the guest sees in requests.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum HostMode {
    /// `http://localhost:<port>`, as on its developer's machine.
    #[default]
    Localhost,
    /// The name that the visitor used.
    Public,
}

/// `<port>-<label>.<domain>`
pub fn host_name(port: Port, label: &str, domain: &HostName) -> String {
    format!("{port}-{label}.{domain}")
}

/// The port and label in a preview's host name. A port with a leading `0` or `+` is rejected, so that each
/// preview has exactly one host name.
pub fn split_host_name<'a>(host: &'a str, domain: &HostName) -> Option<(Port, &'a str)> {
    let (first, rest) = host.split_once('.')?;
    let (port, label) = first.split_once('-')?;
    let is_plain_number = !port.starts_with(['0', '+']);
    (rest == domain.as_str() && is_plain_number).then_some((port.parse().ok()?, label))
}

/// An origin as a browser serialises it, without the scheme's default port.
pub fn origin(is_https: bool, host: &str, port: u16) -> String {
    let (scheme, default_port) = if is_https { ("https://", 443) } else { ("http://", 80) };
    if port == default_port {
        [scheme, host].concat()
    } else {
        [scheme, host, ":", &port.to_string()].concat()
    }
}

checked_string! {
    /// A web origin, as browsers send it in the `Origin` header.
    pub Origin, "an origin such as \"https://ide.example.com\""
}

impl FromStr for Origin {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let text = text.to_lowercase();
            let (scheme, rest) =
                text.split_once("://").filter(|(scheme, _)| ["http", "https"].contains(scheme))?;
            let (is_https, authority) = (scheme == "https", rest.strip_suffix('/').unwrap_or(rest));
            let (host, port) = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
                Some((host, port)) => (host, port.parse::<Port>().ok()?),
                None => (authority, if is_https { Port::HTTPS } else { Port::HTTP }),
            };
            let is_address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok();
            let host = if is_address { host.to_owned() } else { host.parse::<HostName>().ok()?.to_string() };
            Some(Self(origin(is_https, &host, port.get()).into()))
        };
        match parse() {
            Some(origin) => Ok(origin),
            None => bail!(
                "expected an origin such as \"https://ide.example.com\", with no path or wildcard, not {text:?}"
            ),
        }
    }
}

checked_string! {
    /// A header that may carry a token, in lower case. The edge removes it from every request.
    pub TokenHeader, "a header's name such as \"X-Daytona-Preview-Token\""
}

impl FromStr for TokenHeader {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let name = text.to_ascii_lowercase();
        if !(1..=100).contains(&name.len())
            || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        {
            bail!("expected a header's name such as \"X-Daytona-Preview-Token\", not {text:?}");
        }
        if ["authorization", "cookie", "host"].contains(&name.as_str()) {
            bail!("{text:?} belongs to the app: choose a header of its own for the token");
        }
        Ok(Self(name.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preview_has_one_host_name() {
        let domain = "preview.test".parse().unwrap();
        assert_eq!(split_host_name("80-my-app-abc.preview.test", &domain), Some((Port::HTTP, "my-app-abc")));
        for other in [
            "080-a.preview.test",
            "+80-a.preview.test",
            "0-a.preview.test",
            "80-a.b.preview.test",
            "80-a.test",
        ] {
            assert_eq!(split_host_name(other, &domain), None, "{other}");
        }
    }

    #[test]
    fn a_host_that_a_release_has_stored_is_kept_if_it_was_chosen() {
        for (stored, learned, host) in [
            ("public", HostReason::RefusesPublic, HostMode::Public),
            ("localhost", HostReason::WritesUrls, HostMode::Public),
        ] {
            let mut settings: PortSettings =
                serde_json::from_value(serde_json::json!({ "public": true, "host": stored, "domains": [] }))
                    .unwrap();
            settings.learn_host(learned);
            assert_eq!(settings.host, host);
        }
    }

    #[test]
    fn origins_are_kept_as_browsers_write_them() {
        for (written, kept) in [
            ("HTTPS://IDE.example.com:443/", "https://ide.example.com"),
            ("http://localhost:3000", "http://localhost:3000"),
            ("http://[::1]", "http://[::1]"),
        ] {
            assert_eq!(written.parse::<Origin>().unwrap().as_str(), kept);
        }
        for bad in
            ["ide.example.com", "https://*.example.com", "https://a.test/ide", "https://a.test; script-src *"]
        {
            assert!(bad.parse::<Origin>().is_err(), "{bad}");
        }
    }
}
