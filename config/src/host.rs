//! Canonical host names, and the patterns that match them.

use std::net::IpAddr;
use std::str::FromStr;

use derive_more::Display;

use crate::{Invalid, Port};

checked_string! {
    /// A DNS name in lower-case ASCII, with no final dot. Never an address.
    pub HostName, "a host name such as \"api.example.com\""
}

impl HostName {
    /// The parent domains, nearest first: `example.com` and `com` for `api.example.com`.
    pub fn parents(&self) -> impl Iterator<Item = &str> {
        self.0.match_indices('.').map(|(dot, _)| &self.0[dot + 1..])
    }

    /// The host of a DNS service name: `example.com` for `_imap._tcp.example.com`.
    pub(crate) fn host_of_service(&self) -> Option<Self> {
        let (service, rest) = self.0.strip_prefix('_')?.split_once('.')?;
        let host = rest.strip_prefix("_tcp.").or(rest.strip_prefix("_udp."))?;
        // RFC 6335 limits a service name to 15 characters, which leaves little room to exfiltrate data.
        (service.len() <= 15).then(|| Self(host.into()))
    }

    pub fn is_below(&self, parent: &Self) -> bool {
        self.0.strip_suffix(parent.as_str()).is_some_and(|start| start.ends_with('.'))
    }

    /// Whether browsers resolve this name to loopback and trust it without TLS.
    pub fn is_localhost(&self) -> bool {
        self.0.rsplit('.').next() == Some("localhost")
    }
}

impl FromStr for HostName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let ascii = idna::domain_to_ascii(text).unwrap_or_default();
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_')
        };
        if name.len() > 253 || !name.split('.').all(is_label) || ends_in_number(name) {
            return Err(explain(text));
        }
        Ok(Self(name.into()))
    }
}

/// Resolvers parse a name that ends in a number as an address: `127.1`, `0x7f000001`.
fn ends_in_number(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    match last.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => last.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

/// The error for an invalid host name, with advice for the likely mistake.
fn explain(text: &str) -> Invalid {
    let without_scheme = text.split_once("://").map_or(text, |(_, rest)| rest);
    let authority = without_scheme.split('/').next().unwrap_or_default();
    let (host, port) = authority.split_once(':').unwrap_or((authority, ""));
    let is_address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();

    Invalid(if is_address(authority) || is_address(host) {
        format!("{text:?} is an address, not a host name; a policy takes addresses in `cidrs`")
    } else if host == text || host.strip_prefix("*.").unwrap_or(host).parse::<HostName>().is_err() {
        format!("{text:?} is not a host name: write letters, digits and hyphens, with dots between labels")
    } else if port.is_empty() {
        format!("{text:?} is not a host name: write {host:?}, with no scheme or path")
    } else {
        format!("{text:?} is not a host name: write {host:?}, and give the port apart from it")
    })
}

/// The error for a URL in `hosts`, with a rule that keeps the URL's path and port. Advising only the host
/// would widen the rule.
fn explain_with_path(text: &str) -> Option<Invalid> {
    let (authority, path) = text.split_once("://").map_or(text, |(_, rest)| rest).split_once('/')?;
    let (host, port) = authority.split_once(':').unwrap_or((authority, ""));
    host.strip_prefix("*.").unwrap_or(host).parse::<HostName>().ok()?;
    let path = path.split(['?', '#']).next().filter(|path| !path.is_empty())?;
    let paths = match path {
        _ if path.contains('*') => format!("{:?}", format!("/{path}")),
        _ if path.ends_with('/') => format!("{:?}", format!("/{path}**")),
        _ => format!("{:?}, {:?}", format!("/{path}"), format!("/{path}/**")),
    };
    let ports = port.parse::<Port>().map(|port| format!(", ports = [{port}]")).unwrap_or_default();
    Some(Invalid(format!(
        "{text:?} is not a host name: in a rule, write hosts = [{host:?}]{ports} and paths = [{paths}]"
    )))
}

/// A destination: a name or an IP address.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Display)]
pub enum Host {
    Name(HostName),
    Address(IpAddr),
}

written_as_text!(Host, "a host name or an address");

impl Host {
    pub fn name(&self) -> Option<&HostName> {
        match self {
            Self::Name(name) => Some(name),
            Self::Address(_) => None,
        }
    }

    pub fn with_port(&self, port: Port) -> String {
        match self {
            Self::Address(IpAddr::V6(address)) => format!("[{address}]:{port}"),
            _ => format!("{self}:{port}"),
        }
    }
}

impl FromStr for Host {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.trim_matches(['[', ']']).parse().map(Self::Address).or_else(|_| text.parse().map(Self::Name))
    }
}

/// An entry of a rule's `hosts`.
#[derive(Debug, Clone, PartialEq, Eq, Display)]
pub enum HostPattern {
    /// `*`
    #[display("*")]
    Any,
    /// `*.example.com`: every subdomain at any depth, but not `example.com` itself.
    #[display("*.{_0}")]
    Below(HostName),
    Exactly(HostName),
}

written_as_text!(HostPattern, "a host name, \"*.example.com\" or \"*\"");

impl HostPattern {
    /// Whether this pattern matches every name that `other` matches.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _) => true,
            (Self::Below(parent), Self::Below(name) | Self::Exactly(name)) => {
                self == other || name.is_below(parent)
            }
            _ => self == other,
        }
    }
}

impl FromStr for HostPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text == "*" {
            return Ok(Self::Any);
        }
        if text.strip_prefix('.').is_some_and(|name| name.parse::<HostName>().is_ok()) {
            bail!("{text:?} is not a host name: write \"*{text}\" for the names below it");
        }
        let parent = text.strip_prefix("*.");
        let name = parent.unwrap_or(text);
        if name.contains('*') && !name.contains('/') {
            bail!("{text:?} has a misplaced wildcard: it stands alone or first, as in \"*.example.com\"");
        }
        let name = name.parse().map_err(|_| explain_with_path(text).unwrap_or_else(|| explain(text)))?;
        Ok(if parent.is_some() { Self::Below(name) } else { Self::Exactly(name) })
    }
}

#[cfg(any(test, fuzzing))]
#[allow(unreachable_pub, reason = "only fuzz/ sees it from outside")]
pub(crate) mod invariants {
    use super::*;

    /// A name has one canonical form, never parses as an address, and matches the wildcards of only its
    /// parent domains.
    pub fn check(text: &str) {
        if let Ok(host) = text.parse::<Host>() {
            assert_eq!(host.to_string().parse(), Ok(host));
        }
        if let Ok(pattern) = text.parse::<HostPattern>() {
            assert_eq!(pattern.to_string().parse(), Ok(pattern));
        }
        let Ok(name) = text.parse::<HostName>() else { return };
        let canonical = name.as_str();
        assert!(canonical.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.')));
        for variant in [canonical.into(), canonical.to_uppercase(), format!("{canonical}.")] {
            assert_eq!(variant.parse(), Ok(Host::Name(name.clone())));
        }
        let below = HostPattern::Below(name.clone());
        for (start, is_covered) in [("", false), ("a", false), ("a.", true)] {
            if let Ok(other) = format!("{start}{name}").parse() {
                assert_eq!(below.covers(&HostPattern::Exactly(other)), is_covered);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn names_are_canonicalised() {
        for (written, canonical) in [
            ("API.Example.COM.", "api.example.com"),
            ("bücher.example", "xn--bcher-kva.example"),
            ("_a.b", "_a.b"),
        ] {
            assert_eq!(written.parse::<HostName>().unwrap().as_str(), canonical);
        }
    }

    #[test]
    fn an_address_is_never_a_name() {
        for address in ["192.0.2.1", "127.1", "2130706433", "0x7f000001", "[::1]", "::1", "１２７.０.０.１"]
        {
            assert!(address.parse::<HostName>().is_err(), "{address}");
        }
    }

    #[test]
    fn an_invalid_pattern_gets_advice() {
        for (written, advice) in [
            ("https://github.com", "write \"github.com\", with no scheme or path"),
            ("github.com/acme/*", r#"write hosts = ["github.com"] and paths = ["/acme/*"]"#),
            ("example.com/a", r#"hosts = ["example.com"] and paths = ["/a", "/a/**"]"#),
            ("https://example.com:8443/a/?b", r#"ports = [8443] and paths = ["/a/**"]"#),
            ("*.github.com:22", "write \"*.github.com\", and give the port apart"),
            ("api.*.com", "misplaced wildcard"),
            ("192.0.2.0/24", "is an address"),
            (".github.com", "write \"*.github.com\""),
            ("a..b", "dots between labels"),
            ("", "dots between labels"),
        ] {
            let message = written.parse::<HostPattern>().unwrap_err().0;
            assert!(message.contains(advice), "{written}: {message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 500,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn any_name_has_one_canonical_form(text in r"(\*\.)?([aB1_-]|0x|xn--|\.|ü|ß|１|。|\u{ad}|א|::|/){0,8}") {
            invariants::check(&text);
        }
    }
}
