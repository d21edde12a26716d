//! Plugins and secrets, as the roles that run plugins are told of them.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use porthole_config::plugin::Digest;
use porthole_config::{HostPattern, ScopedName, Secret};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Debug, Serialize, Deserialize)]
pub enum PluginChange {
    /// The current version comes first. With none, the plugin is gone.
    Plugin {
        name: ScopedName,
        versions: Vec<(Digest, Compiled)>,
    },
    /// Since version 2: for a role that cannot load a version's code, and so compiles that version itself.
    Wasm(Blob),
    Secret(StoredSecret),
    SecretDeleted(ScopedName),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredSecret {
    pub name: ScopedName,
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub value: Secret,
    /// Changes when it is set from outside, but not when a plugin replaces its value.
    pub generation: i64,
    /// The hosts that it is pinned to, if any.
    pub pins: Vec<HostPattern>,
    /// Whether it comes from a file or a command, which would undo what a plugin stored.
    pub has_source: bool,
}

/// A plugin's machine code. Whoever loads this runs it unchecked.
#[derive(Debug, Serialize, Deserialize)]
pub struct Compiled(Blob);

/// Bytes that are sent in base64.
pub struct Blob(pub Vec<u8>);

impl Compiled {
    /// For what the plugin host has just made, or control has kept of that.
    pub fn trusting(code: Vec<u8>) -> Self {
        Self(Blob(code))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0.0
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bytes", self.0.len())
    }
}

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}
