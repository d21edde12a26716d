//! API keys, tenants and the audit log.

use std::num::NonZeroU32;

use jiff::Timestamp;
use porthole_config::Size;
pub use porthole_config::key_role::KeyRole;
use porthole_config::log::Traffic;
use porthole_config::quota::{Allocation, Quota};
use porthole_config::{Name, Secret};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::sandboxes::present;

/// The header in which a key that is not confined to a tenant names the tenant of a request.
pub const TENANT_HEADER: &str = "porthole-tenant";

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Key {
    pub id: String,
    pub name: Name,
    pub role: KeyRole,
    /// The tenant that the key is confined to.
    pub tenant: Option<Name>,
    pub created_at: Timestamp,
    /// Set for the key of a sign-in to the dashboard.
    pub expires_at: Option<Timestamp>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    pub name: Name,
    pub role: KeyRole,
    /// Confines the key to this tenant, and creates the tenant if it is new. The default is the tenant of the call,
    /// if the call has one.
    pub tenant: Option<Name>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct IssuedKey {
    #[serde(flatten)]
    pub about: Key,
    /// The key itself, which is shown only in this response.
    #[serde(serialize_with = "Secret::serialize_exposed")]
    #[schema(value_type = String)]
    pub key: Secret,
}

/// An omitted field keeps its value, and `null` removes a limit. `Quota` describes the fields.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct QuotaChange {
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub sandboxes: Option<Option<u32>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub memory: Option<Option<Size>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub disk: Option<Option<Size>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub images: Option<Option<u32>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub snapshots: Option<Option<u32>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub calls_per_second: Option<Option<NonZeroU32>>,
}

impl QuotaChange {
    pub fn over(self, quota: Quota) -> Quota {
        Quota {
            sandboxes: self.sandboxes.unwrap_or(quota.sandboxes),
            memory: self.memory.unwrap_or(quota.memory),
            disk: self.disk.unwrap_or(quota.disk),
            images: self.images.unwrap_or(quota.images),
            snapshots: self.snapshots.unwrap_or(quota.snapshots),
            calls_per_second: self.calls_per_second.unwrap_or(quota.calls_per_second),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TenantUsage {
    pub name: Name,
    /// Whether the tenant's deletion has begun, and is unfinished.
    #[serde(default)]
    pub deleting: bool,
    pub sandboxes: u32,
    #[serde(default)]
    pub images: u32,
    #[serde(default)]
    pub snapshots: u32,
    /// What the sandboxes count for. Null for a tenant without a quota.
    #[serde(default)]
    pub allocation: Option<Allocation>,
    #[serde(default)]
    pub quota: Quota,
    /// The traffic of the tenant's sandboxes, including sandboxes that were deleted in the last 90 days.
    #[serde(flatten)]
    pub traffic: Traffic,
}

#[derive(Debug, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct AuditQuery {
    /// The last id of the previous page.
    pub before: Option<i64>,
    /// At most 1000. The default is 100.
    pub limit: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    /// The same as the response's `Porthole-Request-Id` header.
    pub id: i64,
    pub time: Timestamp,
    /// Absent for a change to the whole installation.
    pub tenant: Option<Name>,
    pub key: Name,
    pub key_id: String,
    pub method: String,
    pub path: String,
    /// The names of the changed objects, if the path does not name them.
    pub subjects: Vec<Name>,
    /// The response's status. Absent while the call is running, or if control crashed during the call.
    pub status: Option<u16>,
    /// For an approval or a grant: what was decided.
    pub detail: Option<String>,
}
