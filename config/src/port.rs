//! TCP and UDP port numbers.

use std::str::FromStr;

use derive_more::Display;
use serde::Serialize;
use utoipa::ToSchema;

use crate::Invalid;

/// A port from 1 to 65535, written as a number or as a number in quotes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, ToSchema, Display)]
pub struct Port(u16);

read_as_number!(Port, "a port from 1 to 65535");

impl Port {
    pub const DNS: Self = Self(53);
    /// A token for this port grants access through the edge's SSH server.
    pub const SSH: Self = Self(22);
    pub const HTTP: Self = Self(80);
    pub const HTTPS: Self = Self(443);

    pub const fn new(number: u16) -> Option<Self> {
        if number == 0 { None } else { Some(Self(number)) }
    }

    pub const fn get(self) -> u16 {
        self.0
    }

    /// Whether this is port 80 or 443, where traffic names its host in an SNI or a `Host` header.
    pub fn is_web(self) -> bool {
        self == Self::HTTP || self == Self::HTTPS
    }
}

impl FromStr for Port {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.parse().ok().and_then(Self::new) {
            Some(port) => Ok(port),
            None => bail!("{text:?} is not a port: write a number from 1 to 65535"),
        }
    }
}
