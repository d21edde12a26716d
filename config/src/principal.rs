//! The people whom a port is shared with, or who get a role in the dashboard.

use std::str::FromStr;

use crate::{HostName, Invalid};

const MAX_BYTES: usize = 256;
const GROUP: &str = "group:";

checked_string! {
    /// A mail address, every address of a domain, or a group of the identity provider.
    pub Principal, "\"alice@example.com\", \"@example.com\" or \"group:NAME\""
}

impl Principal {
    pub fn group(&self) -> Option<&str> {
        self.0.strip_prefix(GROUP)
    }

    pub fn includes_address(&self, address: &str) -> bool {
        let domain = address.rfind('@').map(|at| &address[at..]);
        self.group().is_none()
            && domain.into_iter().chain([address]).any(|own| own.eq_ignore_ascii_case(&self.0))
    }
}

impl FromStr for Principal {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let is_address = |(user, domain): (&str, &str)| {
            !user.contains([' ', ',', '<', '*', ':'])
                && domain.parse::<HostName>().is_ok_and(|name| name.as_str().eq_ignore_ascii_case(domain))
        };
        if text.len() > MAX_BYTES || text.contains(char::is_control) {
            bail!("an address or group has at most {MAX_BYTES} bytes, and no control characters");
        }
        match text.strip_prefix(GROUP).map(str::trim) {
            Some(name) if !name.is_empty() => Ok(Self(format!("{GROUP}{name}").into())),
            None if text.split_once('@').is_some_and(is_address) => {
                Ok(Self(text.to_ascii_lowercase().into()))
            }
            _ => bail!("expected one of alice@example.com, @example.com and group:NAME, not {text:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_matches_itself_and_exactly_its_domain() {
        for (principal, address, is_included) in [
            (" Alice@Example.com", "alice@EXAMPLE.com", true),
            ("@example.com", "bob@example.com", true),
            ("@example.com", "bob@sub.example.com", false),
            ("@example.com", "bob@example.com@other.test", false),
            ("kim@example.com", "\u{212a}im@example.com", false),
            ("group:a@example.com", "group:a@example.com", false),
        ] {
            assert_eq!(
                principal.parse::<Principal>().unwrap().includes_address(address),
                is_included,
                "{address}"
            );
        }
        for bad in
            ["alice", "example.com", "*@example.com", "a@x.test,b@x.test", "A <a@x.test>", "group:", "@"]
        {
            assert!(bad.parse::<Principal>().is_err(), "{bad}");
        }
    }
}
