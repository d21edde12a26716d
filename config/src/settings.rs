//! The settings file. Every key has a default.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::document::{Document, Fault};
use crate::preview::{Origin, TokenHeader};
use crate::{HostName, Invalid, Port};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Settings {
    pub edge: Edge,
    pub api: Api,
    pub gateway: Gateway,
    pub host: Host,
}

impl Settings {
    /// `locate` is given each file that the settings name, and returns its absolute path or what is wrong with it.
    pub fn parse(
        document: &Document,
        locate: impl Fn(&Path) -> Result<PathBuf, String>,
    ) -> Result<Self, Fault> {
        let mut settings: Self = document.parse()?;
        for path in settings.gateway.extra_roots.iter_mut().chain(&mut settings.edge.error_page) {
            *path = locate(path).map_err(|reason| {
                document.fault(document.line_mentioning(&path.to_string_lossy(), 1), &reason)
            })?;
        }
        Ok(settings)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [edge]")]
pub struct Edge {
    /// Previews are `<port>-<name>-<random>.<domain>`.
    pub domain: HostName,
    pub https: Listen,
    pub http: Listen,
    /// Reserved for the SSH gateway. Nothing listens there.
    pub ssh: Option<Listen>,
    /// One per core unless set.
    pub threads: Option<NonZeroU16>,
    /// The port in previews' URLs, where a load balancer listens on another than `https`.
    pub public_port: Option<Port>,
    /// Sites that may show previews in a frame.
    pub embed_origins: Vec<Origin>,
    /// Further names for `X-Porthole-Token`.
    pub token_headers: Vec<TokenHeader>,
    /// An HTML template to show in place of the built-in pages.
    pub error_page: Option<PathBuf>,
}

impl Edge {
    /// The port that visitors connect to for HTTPS.
    pub fn https_port(&self) -> u16 {
        self.public_port.map_or(self.https.0.port(), Port::get)
    }
}

impl Default for Edge {
    fn default() -> Self {
        Self {
            domain: "preview.localhost".parse().expect("the default domain is a host name"),
            https: Listen::loopback(8443),
            http: Listen::loopback(8080),
            ssh: None,
            threads: None,
            public_port: None,
            embed_origins: Vec::new(),
            token_headers: Vec::new(),
            error_page: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [api]")]
pub struct Api {
    pub listen: Listen,
}

impl Default for Api {
    fn default() -> Self {
        Self { listen: Listen::loopback(7070) }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [gateway]")]
pub struct Gateway {
    /// The system's, where this is empty.
    pub resolvers: Vec<Resolver>,
    /// PEM files of roots that are trusted for upstreams, beside the system's.
    pub extra_roots: Vec<PathBuf>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the table [host]")]
pub struct Host {
    pub first_uid: UidBlock,
}

/// An address to listen on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Listen(pub SocketAddr);

written_as_text!(Listen, "an address and port such as \"127.0.0.1:8443\"");

impl Listen {
    pub fn loopback(port: u16) -> Self {
        Self((Ipv4Addr::LOCALHOST, port).into())
    }
}

impl FromStr for Listen {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.parse::<SocketAddr>() {
            Ok(address) if address.port() != 0 => Ok(Self(address)),
            _ => refuse!(
                "expected an address and port such as \"127.0.0.1:8443\" or \"[::]:443\", not {text:?}"
            ),
        }
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A DNS server. The port is 53 unless it is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resolver(pub SocketAddr);

written_as_text!(Resolver, "a resolver's address such as \"127.0.0.1:53\"");

impl FromStr for Resolver {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match (text.parse::<SocketAddr>(), text.parse::<IpAddr>()) {
            (Ok(address), _) => Ok(Self(address)),
            (_, Ok(address)) => Ok(Self((address, 53).into())),
            _ => refuse!("expected a resolver's address such as \"127.0.0.1:53\", not {text:?}"),
        }
    }
}

impl fmt::Display for Resolver {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// The user and group ids that roles and sandboxes run under. They need no accounts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub struct UidBlock(u32);

impl UidBlock {
    const SIZE: u32 = 1 << 21;
    const KEPT_FOR_ROLES: u32 = 16;
    /// Many programs take ids for signed numbers.
    const HIGHEST_FIRST: u32 = i32::MAX as u32 - Self::SIZE;

    pub fn for_roles(self) -> std::ops::Range<u32> {
        self.0..self.0 + Self::KEPT_FOR_ROLES
    }

    pub fn for_sandboxes(self) -> std::ops::Range<u32> {
        self.0 + Self::KEPT_FOR_ROLES..self.0 + Self::SIZE
    }
}

impl Default for UidBlock {
    /// Just above what systemd hands to containers.
    fn default() -> Self {
        Self(0x7000_0000)
    }
}

impl TryFrom<i64> for UidBlock {
    type Error = Invalid;

    fn try_from(first: i64) -> Result<Self, Invalid> {
        match u32::try_from(first) {
            Ok(first @ 65_536..=Self::HIGHEST_FIRST) => Ok(Self(first)),
            _ => refuse!("expected a user id from 65536 to {}, not {first}", Self::HIGHEST_FIRST),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Settings, String> {
        let document = Document { file: "p.toml".into(), text: text.into() };
        Settings::parse(&document, |path| Ok(Path::new("/etc/porthole").join(path)))
            .map_err(|fault| fault.to_string())
    }

    #[test]
    fn the_example_shows_the_defaults() {
        assert_eq!(parse(include_str!("../examples/porthole.toml")), Ok(Settings::default()));
        assert_eq!(parse(""), Ok(Settings::default()));
    }

    #[test]
    fn paths_start_at_the_file() {
        let settings = parse("[gateway]\nextra_roots = ['ca.pem', '/ca.pem']").unwrap();
        assert_eq!(settings.gateway.extra_roots, [Path::new("/etc/porthole/ca.pem"), Path::new("/ca.pem")]);
    }

    #[test]
    fn a_byte_order_mark_and_crlf_change_nothing() {
        assert_eq!(parse("\u{feff}[edge]\r\nthreads = 2\r\n"), Ok(parse("[edge]\nthreads = 2").unwrap()));
    }

    #[test]
    fn a_fault_has_file_line_and_what_was_expected() {
        for (text, expected) in [
            (
                "[edge]\n\ndomian = 'a.test'",
                "p.toml:3: unknown key `domian`; the nearest known one is `domain`",
            ),
            ("[gatway]", "p.toml:1: unknown key `gatway`; the nearest known one is `gateway`"),
            ("[api]\nlisten = 7070", "p.toml:2: invalid type: integer `7070`, expected an address and port"),
            ("[api]\nlisten = 'localhost:1'", "p.toml:2: expected an address and port"),
            ("[gateway]\nresolvers = [\n'::1',\n'dns',\n]", "p.toml:4: expected a resolver's address"),
            ("[gateway]\nresolvers = '::1'", "p.toml:2: invalid type: string \"::1\", expected a list"),
            ("[host]\nfirst_uid = 0", "p.toml:2: expected a user id from 65536"),
            ("[edge]\ndomain = 'a", "p.toml:2: "),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
