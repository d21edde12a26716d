//! Requests that wait for a person's approval, and grants.

use jiff::Timestamp;
use porthole_config::approval::ShownRequest;
use porthole_config::log::Protocol;
use porthole_config::{Name, Period, Port, SandboxId};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// A request or a connection that a gateway holds.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Approval {
    #[schema(value_type = String)]
    pub id: SandboxId,
    pub tenant: Name,
    pub sandbox: Name,
    pub sandbox_id: SandboxId,
    pub policy: Option<Name>,
    pub created_at: Timestamp,
    /// When it will be refused, unless someone decides.
    pub expires_at: Timestamp,
    pub protocol: Protocol,
    pub host: String,
    pub port: Port,
    /// `null` for a connection that the gateway does not read.
    pub method: Option<String>,
    pub path: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mcp_tools: Vec<String>,
    /// The top-level GraphQL fields, each as in `mutation createIssue`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub graphql: Vec<String>,
    /// `FILE:LINE` of the rule that asks, or `default`.
    pub rule: String,
    pub reason: String,
    /// Whether the ceiling asks, so that only the operator may approve.
    pub by_ceiling: bool,
    /// Whether `whole_host` can be used, which it cannot if a rule asks about this kind of request in particular.
    pub may_allow_host: bool,
    /// The secrets that plugins will add.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<Name>,
    /// How many identical requests wait. With 0, the client has just left.
    pub waiting: u32,
    /// Absent for a connection, and for a key that may not decide.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<ShownRequest>,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ApprovalQuery {
    pub sandbox: Option<Name>,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RuleQuery {
    /// Suggest a rule for anything to the host and port.
    pub whole_host: bool,
}

/// With no field set, one request is sent, and any identical requests are refused.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Approve {
    /// Also grant the sandbox, for this long, its requests with the same host, port, method, path, and tools or
    /// operations.
    #[serde(rename = "for")]
    pub period: Option<Period>,
    /// Append the suggested rule to the sandbox's policy.
    pub add_rule: bool,
    /// Widens the grant or the rule to anything to the host and port.
    pub whole_host: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Decided {
    /// The id of the approval, and of its grant.
    pub id: String,
    pub tenant: Name,
    pub sandbox: Name,
    /// What has been decided, in words.
    pub summary: String,
}

/// Lets one kind of a sandbox's requests pass without further approval.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Grant {
    pub id: String,
    pub tenant: Name,
    pub sandbox: Name,
    pub expires_at: Timestamp,
    /// What it covers, in words.
    pub summary: String,
}
