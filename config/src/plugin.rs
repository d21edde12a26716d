//! The configuration of one use of a plugin, in an injection or on a preview.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Digest, Name};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Setup {
    pub plugin: Name,
    /// Pins this version of the plugin, even after the plugin is replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
    /// Maps the plugin's name for each secret to the name of a stored secret.
    #[serde(default)]
    pub secrets: BTreeMap<String, Name>,
    #[serde(default)]
    #[schema(value_type = Object)]
    pub config: serde_json::Map<String, serde_json::Value>,
}
