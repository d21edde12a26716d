//! Messages that give plugins and their secrets to the roles that run plugins.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use porthole_config::{Digest, HostPattern, ScopedName, Secret};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// From control to the edge or the gateway, in the watch stream.
#[derive(Debug, Serialize, Deserialize)]
pub enum PluginChange {
    /// Adds or replaces a plugin. The current version comes first, and an empty list deletes the plugin.
    Plugin {
        name: ScopedName,
        versions: Vec<(Digest, Arc<Compiled>)>,
    },
    /// Since protocol version 2. A plugin's wasm, in answer to `Report::WasmWanted`, for the role to compile itself.
    Wasm(Blob),
    /// Adds or replaces a secret.
    Secret(StoredSecret),
    SecretDeleted(ScopedName),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredSecret {
    pub name: ScopedName,
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub value: Secret,
    /// Changes when a user or the secret's source sets the value, but not when a plugin rotates it.
    pub generation: i64,
    /// The only hosts to which the secret may be sent. Empty if there is no such restriction.
    pub pins: Vec<HostPattern>,
    /// Whether the value is read from a file or a command, which would overwrite a value that a plugin stored.
    pub has_source: bool,
}

/// A plugin compiled to machine code. Loading it runs that code without validation, so it must come from a trusted
/// source.
#[derive(Debug, Serialize, Deserialize)]
pub struct Compiled(Blob);

/// Bytes that are serialised as base64.
#[derive(Clone, derive_more::Debug)]
#[debug("{} bytes", _0.len())]
pub struct Blob(pub Vec<u8>);

impl Compiled {
    /// `code` must be the plugin host's own compiler output, either fresh or from control's cache.
    pub fn from_trusted(code: Vec<u8>) -> Self {
        Self(Blob(code))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0.0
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
