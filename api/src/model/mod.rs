//! The bodies of the API's requests and answers.

mod access;
mod applied;
mod backups;
mod egress;
mod hosts;
mod sandboxes;
mod secrets;

use jiff::Timestamp;
use porthole_config::plugin::Setup;
use porthole_config::preview::{HostMode, PortSettings};
use porthole_config::{HostName, Name, Period, Port};
use porthole_wire::Role;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

pub use self::access::*;
pub use self::backups::*;
pub use self::egress::*;
pub use self::hosts::*;
pub use self::sandboxes::*;
pub use self::secrets::*;

/// Why a request was refused (RFC 9457).
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub status: u16,
    pub code: String,
    pub title: String,
    pub detail: String,
}

/// The answer to a change. With status 200 the change is in force everywhere.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Applied<T> {
    #[serde(flatten)]
    pub result: T,
    /// With status 202: the roles that could not be told, in a cluster as `edge on NAME`. The change stands, and reaches them when they return.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<String>)]
    pub unconfirmed: Vec<Post>,
}

/// What a change was about.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Named {
    pub name: Name,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SystemStatus {
    pub ready: bool,
    pub roles: Vec<RoleStatus>,
    /// Where a client on the same machine reaches the edge's HTTPS.
    #[schema(value_type = String)]
    pub edge_address: std::net::SocketAddr,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RoleStatus {
    #[schema(value_type = String)]
    pub role: Role,
    /// In a cluster: the machine that it runs on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<Name>,
    pub pid: Option<u32>,
    pub ready: bool,
}

/// What happened in the `seconds` before `time`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Interval {
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    pub seconds: u32,
    /// For previews.
    pub requests: u64,
    /// Those of them that the edge could not serve.
    pub failures: u64,
    /// Of paused and hibernated sandboxes.
    pub wakes: u64,
    /// Of all those wakes together.
    pub wake_seconds: f64,
    pub preview_bytes: u64,
    pub egress_bytes: u64,
    pub denials: u64,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RootQuery {
    /// Get the root for this customer's domain instead.
    pub domain: Option<HostName>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RootCertificate {
    pub pem: String,
    /// False for the root that version 0.1.0 made, which can sign for any name.
    #[serde(default)]
    pub constrained: bool,
}

/// A request's body is this, and then any number of `ExecInput`. The program's input ends with the body.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    pub command: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecInput {
    /// Base64.
    pub stdin: String,
}

/// One line of the answer. The last is `exit` or `error`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ExecEvent {
    /// Base64.
    Stdout(String),
    /// Base64.
    Stderr(String),
    Exit(u8),
    Error(String),
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    pub ports: Vec<Port>,
    /// One day unless set.
    pub ttl: Option<Period>,
    /// Whom it is for. The port's plugins are told this.
    pub visitor: Option<String>,
}

/// A token, with the addresses of its first port. The token is shown only here.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Link {
    pub id: String,
    pub url: String,
    pub token: String,
    pub link: String,
    /// Under `.localhost`: the same link without TLS, which a browser opens with no warning.
    pub http_link: Option<String>,
    /// With port 22: the command that logs in.
    pub ssh: Option<String>,
    #[schema(value_type = String, format = DateTime)]
    pub expires_at: Timestamp,
}

/// A token that has neither expired nor been revoked.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Token {
    pub id: String,
    pub ports: Vec<Port>,
    #[schema(value_type = String, format = DateTime)]
    pub expires_at: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SigningKey {
    pub id: String,
    /// Whether new tokens are signed with it. Any other is kept for as long as one of its tokens lives.
    pub current: bool,
}

/// What is left out stays as it is.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PortChange {
    pub public: Option<bool>,
    pub host: Option<HostMode>,
    /// Customers' own names to lead to this port.
    pub add_domains: Vec<HostName>,
    pub remove_domains: Vec<HostName>,
    /// Takes the place of those that it has.
    pub plugins: Option<Vec<Setup>>,
}

/// A name for which a certificate is got by ACME.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CertificateStatus {
    pub name: String,
    /// Absent until the first one has been issued.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    /// Why the last attempt failed. It is tried again, ever less often.
    pub failure: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Preview {
    pub port: Port,
    pub url: String,
    #[serde(flatten)]
    pub settings: PortSettings,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ListedPort {
    #[serde(flatten)]
    pub preview: Preview,
    pub listening: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSshKey {
    /// The line of a `.pub` file.
    pub key: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SshKey {
    /// As `ssh-keygen -l` prints it.
    pub fingerprint: String,
    pub key: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct HookSecret {
    /// In the form that the libraries of Standard Webhooks take.
    pub secret: String,
}
