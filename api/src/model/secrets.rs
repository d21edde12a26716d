//! Bodies about secrets and plugins.

use jiff::Timestamp;
use porthole_config::plugin::Digest;
pub use porthole_config::secret_source::Source;
use porthole_config::{HostPattern, Name, Secret};
use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;

/// With neither a value nor a source, only its hosts change.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretChange {
    #[serde(serialize_with = "exposed")]
    #[schema(value_type = Option<String>, write_only)]
    pub value: Option<Secret>,
    pub source: Option<Source>,
    /// Pins it: no policy can then send it anywhere else. Left out, its pins stay; empty, they go.
    pub hosts: Option<Vec<HostPattern>>,
}

fn exposed<S: Serializer>(value: &Option<Secret>, serializer: S) -> Result<S::Ok, S::Error> {
    value.as_ref().map(Secret::expose).serialize(serializer)
}

/// No route returns a secret's value.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SecretInfo {
    pub name: Name,
    #[schema(value_type = String, format = DateTime)]
    pub updated_at: Timestamp,
    /// Those that it is pinned to.
    pub hosts: Vec<HostPattern>,
    pub source: Option<Source>,
    /// Why its source last failed. The last good value stays in use.
    pub failure: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Resealed {
    /// How many secrets and keys are now sealed with the new key.
    pub values: u64,
}

/// One version of a plugin.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct PluginInfo {
    pub name: Name,
    pub digest: Digest,
    /// Of its wasm, in bytes.
    pub size: u32,
    /// Absent for a shipped one.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub added_at: Option<Timestamp>,
    /// Whether it is what the name alone means.
    pub current: bool,
}
