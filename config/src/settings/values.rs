//! Validated value types for settings: addresses, URLs and user id ranges.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use derive_more::Display;
use http::Uri;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use crate::{Host, Invalid, Port, Secret};

/// An address to listen on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display)]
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
            _ => {
                bail!("expected an address and port such as \"127.0.0.1:8443\" or \"[::]:443\", not {text:?}")
            }
        }
    }
}

/// A DNS server. The port is 53 unless it is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display)]
pub struct Resolver(pub SocketAddr);

written_as_text!(Resolver, "a resolver's address such as \"127.0.0.1:53\"");

impl FromStr for Resolver {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match (text.parse::<SocketAddr>(), text.parse::<IpAddr>()) {
            (Ok(address), _) => Ok(Self(address)),
            (_, Ok(address)) => Ok(Self((address, 53).into())),
            _ => bail!("expected a resolver's address such as \"127.0.0.1:53\", not {text:?}"),
        }
    }
}

/// The block of user and group ids under which roles and sandboxes run. The ids need no entries in
/// `/etc/passwd`.
#[derive(Debug, Clone, Copy, SmartDefault, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub struct UidBlock(#[default(0x7000_0000)] u32);

impl UidBlock {
    const SIZE: u32 = 1 << 21;
    const RESERVED_FOR_ROLES: u32 = 16;
    /// Keeps the whole block below 2^31, since many programs treat ids as signed.
    const HIGHEST_FIRST: u32 = i32::MAX as u32 - Self::SIZE;

    pub fn for_roles(self) -> std::ops::Range<u32> {
        self.0..self.0 + Self::RESERVED_FOR_ROLES
    }

    pub fn for_sandboxes(self) -> std::ops::Range<u32> {
        self.0 + Self::RESERVED_FOR_ROLES..self.0 + Self::SIZE
    }
}

impl TryFrom<i64> for UidBlock {
    type Error = Invalid;

    fn try_from(first: i64) -> Result<Self, Invalid> {
        match u32::try_from(first) {
            Ok(first @ 65_536..=Self::HIGHEST_FIRST) => Ok(Self(first)),
            _ => bail!("expected a user id from 65536 to {}, not {first}", Self::HIGHEST_FIRST),
        }
    }
}

/// An absolute `http` or `https` URL.
#[derive(Debug, Clone, PartialEq, Eq, Display)]
pub struct WebUrl(pub Uri);

written_as_text!(WebUrl, "a URL such as \"https://example.com/path\"");

impl WebUrl {
    /// Whether the URL is HTTPS, or its host is loopback.
    pub fn is_safe_from_the_network(&self) -> bool {
        let host = self.0.host().unwrap_or_default().trim_matches(['[', ']']);
        self.0.scheme_str() == Some("https") || crate::address::is_this_machine(host)
    }
}

impl FromStr for WebUrl {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.parse::<Uri>() {
            Ok(url) if matches!(url.scheme_str(), Some("http" | "https")) && !text.contains('#') => {
                Ok(Self(url))
            }
            _ => {
                bail!("expected a URL such as \"https://example.com/path\", with no fragment, not {text:?}")
            }
        }
    }
}

/// An HTTP proxy, written `http://HOST:PORT`.
#[derive(Debug, Clone, PartialEq, Eq, Display)]
#[display("http://{}", host.with_port(*port))]
pub struct ProxyUrl {
    pub host: Host,
    pub port: Port,
}

written_as_text!(ProxyUrl, "a proxy's URL such as \"http://proxy.example:3128\"");

impl FromStr for ProxyUrl {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.contains('@') {
            bail!(
                "every role reads the settings, so a proxy's password goes in the file `proxy_credentials`"
            );
        }
        match text.strip_prefix("http://").and_then(|rest| rest.trim_end_matches('/').rsplit_once(':')) {
            Some((host, port)) => Ok(Self { host: host.parse()?, port: port.parse()? }),
            None => bail!("expected a proxy's URL such as \"http://proxy.example:3128\", not {text:?}"),
        }
    }
}

/// A PostgreSQL URL. It may contain a password, so no message shows it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct StoreUrl(#[serde(serialize_with = "Secret::serialize_exposed")] pub Secret);

impl StoreUrl {
    /// Removes a parameter from the query, and returns its value. As in libpq, the last of several counts.
    pub fn take_parameter(&mut self, name: &str) -> Option<String> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy();
        let (start, query) = self.split_query();
        let (taken, kept): (Vec<_>, Vec<_>) = query?
            .split('&')
            .partition(|pair| pair.split_once('=').is_some_and(|(key, _)| decode(key) == name));
        let value = decode(taken.last()?.split_once('=')?.1).into_owned();
        self.0 = Secret::new(format!("{start}?{}", kept.join("&")));
        Some(value)
    }

    pub(super) fn add_parameter(&mut self, name: &str, value: &str) {
        let (start, query) = self.split_query();
        let value = utf8_percent_encode(value, NON_ALPHANUMERIC);
        self.0 = Secret::new(format!("{start}?{name}={value}&{}", query.unwrap_or_default()));
    }

    /// A `?` before the first `@` is part of the password.
    fn split_query(&self) -> (&str, Option<&str>) {
        let url = self.0.expose();
        let host = url.find('@').unwrap_or(0);
        url[host..].find('?').map_or((url, None), |mark| (&url[..host + mark], Some(&url[host + mark + 1..])))
    }
}

impl PartialEq for StoreUrl {
    fn eq(&self, other: &Self) -> bool {
        self.0.expose() == other.0.expose()
    }
}

impl TryFrom<String> for StoreUrl {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        if !["postgres://", "postgresql://"].iter().any(|scheme| text.starts_with(scheme)) {
            bail!("expected a URL that begins postgres://");
        }
        Ok(Self(Secret::new(text)))
    }
}
