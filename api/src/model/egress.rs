//! Bodies about policies, quarantine and the log.

use std::collections::BTreeMap;

use jiff::Timestamp;
use porthole_config::log::{Entry, Event, Traffic};
use porthole_config::policy::{Mode, Outcome};
use porthole_config::{Name, SandboxId};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicyFile {
    /// The policy, in TOML. It holds its own name.
    pub text: String,
    /// What messages call it.
    pub file: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Policy {
    pub name: Name,
    pub mode: Mode,
    #[serde(flatten)]
    pub revision: Revision,
    pub text: String,
    /// What will not work as the policy stands.
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Revision {
    /// Counts from 1.
    pub revision: u32,
    pub file: String,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// The one before the current one, unless set.
    pub revision: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Ceiling {
    /// `null` for none.
    #[serde(deserialize_with = "Option::deserialize")]
    #[schema(required)]
    pub policy: Option<Name>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewDryRun {
    pub text: String,
    pub file: Option<String>,
    /// Try it on this sandbox's traffic, whatever its policy was, and not on what the policy has governed.
    pub sandbox: Option<Name>,
}

/// What a policy would do to the traffic that passed.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct DryRun {
    pub name: Name,
    pub warnings: Vec<String>,
    /// How many look-ups, connections and requests were judged again.
    pub judged: u64,
    /// False where the log has more than can be judged at once, and only the latest was.
    pub complete: bool,
    /// TLS connections whose requests were not seen, and would be judged one by one.
    pub unknown: u64,
    /// With the new verdict, which is `audited` if the policy is in audit mode.
    pub denied: Vec<WouldDeny>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct WouldDeny {
    #[serde(flatten)]
    pub event: Event,
    pub count: u64,
    pub sandboxes: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Question {
    /// Such as `https://example.com/path`, `tcp://db.example.com:5432` or `udp://203.0.113.9:123`.
    pub url: String,
    /// GET unless set.
    pub method: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    /// Whether it would get through.
    pub allowed: bool,
    #[serde(flatten)]
    pub event: Event,
    /// The policy that decided: the sandbox's own, or the ceiling.
    pub policy: Option<Name>,
    /// Where the deciding rule is.
    pub file: Option<String>,
    pub line: Option<usize>,
    /// Whether the gateway would end TLS.
    pub intercepted: bool,
    pub plugins: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Learned {
    /// A policy, in TOML.
    pub text: String,
}

/// One sandbox by name, or all that have each of these labels.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    pub name: Option<Name>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Selected {
    pub sandboxes: Vec<Name>,
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    /// The sandbox that has this name, or else all that have had it.
    pub sandbox: Option<Name>,
    /// A name, `*.example.com` or an address.
    pub host: Option<String>,
    /// Requests for which a plugin was given this secret.
    pub secret: Option<Name>,
    pub verdict: Option<Outcome>,
    /// A time in RFC 3339, a date, or a duration such as `15m`.
    pub since: Option<String>,
    /// Only entries with a greater id.
    pub after: Option<i64>,
    /// Start with the last so many.
    pub last: Option<u32>,
    /// Go on with new entries as they come.
    pub follow: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LogEntry {
    /// Grows with each entry, and is never used again.
    pub id: i64,
    #[serde(flatten)]
    pub entry: Entry,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    pub id: SandboxId,
    pub name: Name,
    #[serde(flatten)]
    pub traffic: Traffic,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub deleted_at: Option<Timestamp>,
}

/// For an entry of the log: either a rule that would allow it, or a reason.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Remedy {
    /// The one to add it to.
    pub policy: Option<Name>,
    /// TOML.
    pub rule: Option<String>,
    pub reason: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRules {
    /// Tables in TOML, such as `[[allow]]`.
    pub text: String,
}
