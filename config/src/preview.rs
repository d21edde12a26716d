//! What can be declared of previews, and how their host names are formed.

use std::collections::BTreeSet;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::plugin::Setup;
use crate::{HostName, Invalid, Port};

/// How one port of a sandbox is shown.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PortSettings {
    /// Anyone may visit, and so wake the sandbox, without a token.
    pub public: bool,
    pub host: HostMode,
    /// Customers' own names that also lead to this port.
    pub domains: BTreeSet<HostName>,
    /// They run in this order on each request that has passed its check.
    #[serde(default)]
    pub plugins: Vec<Setup>,
}

/// Which name an app is told that it has.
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

/// The port and label in a preview's host name. Each preview has exactly one spelling.
pub fn split_host_name<'a>(host: &'a str, domain: &HostName) -> Option<(Port, &'a str)> {
    let (first, rest) = host.split_once('.')?;
    let (port, label) = first.split_once('-')?;
    let is_plain_number = !port.starts_with(['0', '+']);
    (rest == domain.as_str() && is_plain_number).then_some((port.parse().ok()?, label))
}

/// An origin as a browser writes it, which is without its scheme's own port.
pub fn origin(is_https: bool, host: &str, port: u16) -> String {
    let (scheme, own_port) = if is_https { ("https://", 443) } else { ("http://", 80) };
    if port == own_port { [scheme, host].concat() } else { [scheme, host, ":", &port.to_string()].concat() }
}

checked_string! {
    /// A web site, as browsers name it in `Origin`.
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
            None => refuse!(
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
            refuse!("expected a header's name such as \"X-Daytona-Preview-Token\", not {text:?}");
        }
        if ["authorization", "cookie", "host"].contains(&name.as_str()) {
            refuse!("{text:?} belongs to the app: choose a header of its own for the token");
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
