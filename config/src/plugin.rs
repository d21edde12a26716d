//! The configuration of one use of a plugin, in an injection or on a preview.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Invalid, Name};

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

checked_string! {
    /// The SHA-256 hash of a plugin's wasm, which identifies one version of the plugin.
    pub Digest, "a digest: \"sha256:\" and 64 hexadecimal digits"
}

impl Digest {
    pub fn from_sha256(hash: &[u8]) -> Self {
        Self(hash.iter().fold("sha256:".to_owned(), |text, byte| format!("{text}{byte:02x}")).into())
    }
}

impl FromStr for Digest {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.strip_prefix("sha256:") {
            Some(hash) if hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
                Ok(Self(text.to_ascii_lowercase().into()))
            }
            _ => bail!("{text:?} is not a digest: write it as `porthole plugin list` does"),
        }
    }
}
