//! Versions of the protocol between roles.
//!
//! Two peers agree on a version before their first message: on one machine by the name of the Unix socket, and between
//! machines by ALPN. Within a version, a message may only gain optional fields. A new kind of message needs a new
//! version, and is sent only on channels of that version or later.

use std::fmt;

use derive_more::Display;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
pub struct Version(pub u8);

/// The range of versions that a program speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Versions {
    pub oldest: Version,
    pub newest: Version,
}

/// A peer speaks none of this program's versions.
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
    /// The protocol of release 0.1.0, whose sockets and ALPN names carry no version number.
    pub const V1: Self = Self(1);
    /// Adds reports of unapplied changes and of draining predecessors from roles, and secret locks, plugins' wasm and
    /// the list of valid API keys from control. Adds OCI images, new kinds of mount, and the jobs of
    /// version 2 of the helper's protocol. Adds approvals and token budgets, resumed watch streams, log batches
    /// to standbys, and snapshots and images in the archive.
    pub const V2: Self = Self(2);
    pub const NEWEST: Self = Self::V2;

    /// The supported versions that are no newer than this version, newest first.
    pub fn and_older(self) -> impl Iterator<Item = Self> {
        (Versions::SUPPORTED.oldest.0..=self.0.min(Self::NEWEST.0)).rev().map(Self)
    }
}

/// A peer that states no version speaks version 1.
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

    /// Given the versions of `peer` as `self`, returns the newest that this program speaks too.
    pub fn negotiate(self, peer: impl fmt::Display) -> Result<Version, Incompatible> {
        let common = self.newest.and_older().next().filter(|version| *version >= self.oldest);
        common.ok_or_else(|| Incompatible { peer: format!("{peer} ({self})") })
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
