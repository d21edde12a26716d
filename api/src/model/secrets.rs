//! Secrets and plugins.

use jiff::Timestamp;
pub use porthole_config::secret_source::Source;
use porthole_config::{Digest, HostPattern, Name, Secret};
use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;

/// With neither a value nor a source, only the secret's pins change.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretChange {
    #[serde(serialize_with = "exposed")]
    #[schema(value_type = Option<String>, write_only)]
    pub value: Option<Secret>,
    pub source: Option<Source>,
    /// Pins the secret to these hosts, so that no policy can send it elsewhere. Omit this to keep the pins, or send
    /// an empty list to remove them.
    pub hosts: Option<Vec<HostPattern>>,
}

fn exposed<S: Serializer>(value: &Option<Secret>, serializer: S) -> Result<S::Ok, S::Error> {
    value.as_ref().map(Secret::expose).serialize(serializer)
}

/// No route returns a secret's value.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SecretInfo {
    pub name: Name,
    pub updated_at: Timestamp,
    /// The hosts that the secret is pinned to.
    pub hosts: Vec<HostPattern>,
    pub source: Option<Source>,
    /// Why the last read of the source failed. The last good value stays in use.
    pub failure: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Resealed)]
pub struct Reencrypted {
    /// How many secrets and keys were encrypted with the new master key.
    pub values: u64,
}

/// One version of a plugin.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct PluginInfo {
    pub name: Name,
    pub digest: Digest,
    /// The size of the WebAssembly, in bytes.
    pub size: u32,
    /// Absent for a shipped plugin.
    pub added_at: Option<Timestamp>,
    /// Whether this version is used when no digest is pinned.
    pub current: bool,
}
