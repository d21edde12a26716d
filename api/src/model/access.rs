//! Bodies about API keys, tenants, and the record of changes.

use jiff::Timestamp;
pub use porthole_config::key_role::KeyRole;
use porthole_config::log::Traffic;
use porthole_config::{Name, Secret};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// The header in which a key that is not confined names the tenant that it means.
pub const TENANT_HEADER: &str = "porthole-tenant";

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Key {
    pub id: String,
    pub name: Name,
    pub role: KeyRole,
    /// The one that it is confined to.
    pub tenant: Option<Name>,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    pub name: Name,
    pub role: KeyRole,
    /// Confines it, and makes that tenant if it is new. Unless set: the tenant that the call is in, if it names one.
    pub tenant: Option<Name>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct IssuedKey {
    #[serde(flatten)]
    pub about: Key,
    /// It is shown only here.
    #[serde(serialize_with = "Secret::serialize_exposed")]
    #[schema(value_type = String)]
    pub key: Secret,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TenantUsage {
    pub name: Name,
    pub sandboxes: u32,
    /// Of its sandboxes, with those that were deleted in the last 90 days.
    #[serde(flatten)]
    pub traffic: Traffic,
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct AuditQuery {
    /// The last id of the page before.
    pub before: Option<i64>,
    /// At most 1000, and 100 unless set.
    pub limit: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    /// Also the call's `Porthole-Request-Id`.
    pub id: i64,
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    /// Absent for what is about the whole installation.
    pub tenant: Option<Name>,
    pub key: Name,
    pub key_id: String,
    pub method: String,
    pub path: String,
    /// What it was about, where the path does not say.
    pub subjects: Vec<Name>,
    /// Absent while the call lasts, and after a crash in the middle of it.
    pub status: Option<u16>,
}
