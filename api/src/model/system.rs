//! The installation's status, activity, certificates and signing keys.

use jiff::Timestamp;
use porthole_config::lifecycle::Accelerator;
use porthole_config::{HostName, Name};
use porthole_wire::Role;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SystemStatus {
    pub ready: bool,
    pub roles: Vec<RoleStatus>,
    /// The edge's HTTPS address, for a client on the same machine.
    #[schema(value_type = String)]
    pub edge_address: std::net::SocketAddr,
    /// The domain of previews, with the HTTPS port unless that is 443.
    #[serde(default)]
    pub preview_domain: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RoleStatus {
    #[schema(value_type = String)]
    pub role: Role,
    /// In a cluster: the machine that the role runs on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<Name>,
    pub pid: Option<u32>,
    pub ready: bool,
    /// For a host: the accelerator with which it boots QEMU's VMs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub accelerator: Option<Accelerator>,
}

/// Activity counts for the `seconds` before `time`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Interval {
    pub time: Timestamp,
    pub seconds: u32,
    /// Requests for previews.
    pub requests: u64,
    /// Requests for previews that the edge could not serve.
    pub failures: u64,
    /// Wakes of paused and hibernated sandboxes.
    pub wakes: u64,
    /// The total duration of these wakes.
    pub wake_seconds: f64,
    pub preview_bytes: u64,
    pub egress_bytes: u64,
    pub denials: u64,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RootQuery {
    /// Get the root for this custom domain instead.
    pub domain: Option<HostName>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RootCertificate {
    pub pem: String,
    /// False for the root that version 0.1.0 made, which can sign for any name.
    #[serde(default)]
    pub constrained: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SigningKey {
    pub id: String,
    /// Whether this key signs new tokens. An old key is kept until its last token has expired.
    pub current: bool,
}

/// A name whose certificate is obtained by ACME.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CertificateStatus {
    pub name: String,
    /// Absent until the first certificate has been issued.
    pub expires_at: Option<Timestamp>,
    /// Why the last order failed. Orders are retried with a growing backoff.
    pub failure: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct HookSecret {
    /// The secret, in the format of the Standard Webhooks libraries.
    pub secret: String,
}
