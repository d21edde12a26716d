//! The bodies of the control API's requests. Unknown fields are ignored, as E2B ignores them.

use std::collections::BTreeMap;

use porthole_config::EnvName;
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct NewSandbox {
    #[serde(rename = "templateID")]
    pub(super) template: String,
    pub(super) timeout: Option<u32>,
    pub(super) cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    pub(super) memory_mib: Option<u32>,
    pub(super) auto_pause: Option<bool>,
    pub(super) auto_pause_memory: Option<bool>,
    pub(super) auto_resume: Option<AutoResume>,
    pub(super) paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    pub(super) allow_internet_access: Option<bool>,
    pub(super) network: Option<Network>,
    pub(super) metadata: Option<BTreeMap<String, String>>,
    pub(super) env_vars: Option<BTreeMap<EnvName, String>>,
    #[serde(default)]
    pub(super) iam: Value,
    #[serde(default)]
    pub(super) volume_mounts: Value,
}

#[derive(Deserialize)]
pub(super) struct AutoResume {
    pub(super) enabled: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Network {
    pub(super) allow_public_traffic: Option<bool>,
    pub(super) allow_out: Option<Vec<String>>,
    pub(super) deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access")]
    pub(super) allow_internet_access: Option<bool>,
    /// An unknown option may be meant to forbid something, so it is refused.
    #[serde(flatten)]
    pub(super) others: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Connection {
    pub(super) timeout: Option<u32>,
    /// With false, a paused sandbox boots again and its memory is lost.
    pub(super) memory: Option<bool>,
    pub(super) cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    pub(super) memory_mib: Option<u32>,
}

#[derive(Default, Deserialize)]
pub(super) struct Pause {
    pub(super) memory: Option<bool>,
}

#[derive(Deserialize)]
pub(super) struct Timeout {
    pub(super) timeout: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Retention {
    pub(super) paused_retention_seconds: Option<u32>,
}

#[derive(Default, Deserialize)]
pub(super) struct Forks {
    pub(super) count: Option<u8>,
    pub(super) timeout: Option<u32>,
}

#[derive(Default, Deserialize)]
pub(super) struct NewSnapshot {
    pub(super) name: Option<String>,
    pub(super) memory: Option<bool>,
}

/// Whether an option asks for nothing.
pub(super) fn is_empty(option: &Value) -> bool {
    match option {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(true) | Value::Number(_) => false,
    }
}
