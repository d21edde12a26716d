//! The version of the protocol between Porthole's processes.
//!
//! Two ends agree on one before their first message: on one machine by the name of the Unix socket, and between
//! machines by ALPN. Within a version a message may only gain optional fields. A new kind of message takes a new
//! version, and is sent only on channels that have it.

use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

const LOG_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u8);

/// The versions that one program speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Versions {
    pub oldest: Version,
    pub newest: Version,
}

/// The other end speaks no version that this program does.
#[derive(Debug, thiserror::Error)]
#[error(
    "{peer} has no protocol version in common with this program, which speaks {}; upgrade through a release in \
     between, or restart every role with one release",
    Versions::SUPPORTED
)]
pub struct Incompatible {
    pub peer: String,
}

impl Version {
    /// Release 0.1.0, which names no version.
    pub const V1: Self = Self(1);
    /// Roles report what is not in force and which of their predecessors still run. Control passes on the locks of
    /// secrets, the wasm of plugins, and which API keys are valid.
    pub const V2: Self = Self(2);
    pub const NEWEST: Self = Self::V2;

    /// The versions that this program speaks, from this one down.
    pub fn and_older(self) -> impl Iterator<Item = Self> {
        (Versions::SUPPORTED.oldest.0..=self.0.min(Self::NEWEST.0)).rev().map(Self)
    }
}

/// What names no version is of the first.
impl Default for Version {
    fn default() -> Self {
        Self::V1
    }
}

impl Versions {
    pub const SUPPORTED: Self = Self { oldest: Version::V1, newest: Version::NEWEST };

    pub fn only(version: Version) -> Self {
        Self { oldest: version, newest: version }
    }

    /// The newest of `peer`'s versions that this program speaks too.
    pub fn negotiate(self, peer: impl fmt::Display) -> Result<Version, Incompatible> {
        let common = self.newest.and_older().next().filter(|version| *version >= self.oldest);
        common.ok_or_else(|| Incompatible { peer: format!("{peer} ({self})") })
    }
}

impl Incompatible {
    /// Roles try to connect many times a second, so this logs at most once a minute.
    pub fn log(&self) {
        static LAST: Mutex<Option<Instant>> = Mutex::new(None);
        let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() > LOG_INTERVAL) {
            *last = Some(Instant::now());
            tracing::error!("{self}");
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl fmt::Display for Versions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { oldest, newest } if oldest == newest => write!(formatter, "version {newest}"),
            Self { oldest, newest } => write!(formatter, "versions {oldest} to {newest}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_common_version_is_chosen() {
        let with =
            |oldest, newest| Versions { oldest: Version(oldest), newest: Version(newest) }.negotiate("it");
        assert_eq!(with(1, 1).unwrap(), Version::V1);
        assert_eq!(with(1, 200).unwrap(), Version::NEWEST);
        assert!(
            with(100, 200).unwrap_err().to_string().starts_with("it (versions 100 to 200) has no protocol")
        );
    }
}
