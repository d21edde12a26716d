//! Policies, quarantine and the egress log.

use std::collections::BTreeMap;

use jiff::Timestamp;
use porthole_config::log::{Entry, Event, ModelUsage, Traffic};
use porthole_config::policy::{Mode, Outcome};
use porthole_config::{Name, SandboxId};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicyFile {
    /// The policy, in TOML. The text includes the policy's name.
    pub text: String,
    /// The file name to use in error messages.
    pub file: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Policy {
    pub name: Name,
    pub mode: Mode,
    #[serde(flatten)]
    pub revision: Revision,
    pub text: String,
    /// Parts of the policy that will not work, such as an injection whose secret is not set.
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Revision {
    /// Counts from 1.
    pub revision: u32,
    pub file: String,
    pub created_at: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// The default is the revision before the current revision.
    pub revision: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Ceiling {
    /// `null` for no ceiling.
    #[serde(deserialize_with = "Option::deserialize")]
    #[schema(required)]
    pub policy: Option<Name>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewDryRun {
    pub text: String,
    pub file: Option<String>,
    /// Evaluate this sandbox's traffic, whatever its policy was. The default is the traffic that this policy has
    /// governed.
    pub sandbox: Option<Name>,
}

/// What a policy would do to the recorded traffic that passed.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct DryRun {
    pub name: Name,
    pub warnings: Vec<String>,
    /// Why the caller's key could not apply this version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<String>,
    /// How many DNS queries, connections and requests were evaluated.
    pub judged: u64,
    /// False if the log has too many entries, so that only the latest were evaluated.
    pub complete: bool,
    /// Traffic that would pass unless a rule objects to something that the log lacks: the requests of a spliced
    /// connection, or a query, header or body.
    pub unknown: u64,
    /// The traffic that would be denied, with its new verdict. The verdict is `audited` if the policy is in audit
    /// mode.
    pub denied: Vec<WouldDeny>,
    /// The traffic that would wait for approval.
    pub asked: Vec<WouldDeny>,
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
#[schema(as = Question)]
pub struct ExplainRequest {
    /// Such as `https://example.com/path`, `tcp://db.example.com:5432` or `udp://203.0.113.9:123`.
    pub url: String,
    /// The default is GET, or POST with a body.
    pub method: Option<String>,
    /// Each as `Name: value`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub headers: Vec<String>,
    /// It counts as JSON unless a header says otherwise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    /// Whether the request would pass without waiting for approval.
    pub allowed: bool,
    #[serde(flatten)]
    pub event: Event,
    /// The policy that decided: the sandbox's own, or the ceiling.
    pub policy: Option<Name>,
    /// The file of the rule that decided.
    pub file: Option<String>,
    pub line: Option<usize>,
    /// Whether the gateway would terminate TLS.
    pub intercepted: bool,
    pub plugins: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Learned {
    /// A policy, in TOML.
    pub text: String,
}

/// Selects one sandbox by name, or every sandbox that has all these labels.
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
    /// The sandbox that has this name, or else all deleted sandboxes that had the name.
    pub sandbox: Option<Name>,
    /// One sandbox, whatever others have had its name.
    pub sandbox_id: Option<SandboxId>,
    /// A part of the sandbox's name.
    pub sandbox_contains: Option<String>,
    /// A name, `*.example.com` or an address.
    pub host: Option<String>,
    /// A part of the host's name.
    pub host_contains: Option<String>,
    /// Requests for which a plugin was given this secret.
    pub secret: Option<Name>,
    pub verdict: Option<Outcome>,
    /// A time in RFC 3339, a date, or a duration such as `15m`.
    pub since: Option<String>,
    /// Only entries before this time, which is written as for `since`.
    pub until: Option<String>,
    /// Only entries with a greater id.
    pub after: Option<i64>,
    /// Only entries with a smaller id. With `last`, this pages backwards.
    pub before: Option<i64>,
    /// Start with this many of the latest entries.
    pub last: Option<u32>,
    /// Keep the response open, and stream new entries.
    pub follow: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LogEntry {
    /// Increases with each entry, and is never reused.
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
    /// The input and output of all `models`.
    pub tokens: u64,
    pub models: Vec<ModelUsage>,
    /// The labels that the sandbox has, or had when it was deleted.
    pub labels: BTreeMap<String, String>,
    pub deleted_at: Option<Timestamp>,
}

/// The narrowest rule that would allow a log entry or a held request today, or the reason why no rule would.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Remedy)]
pub struct SuggestedRule {
    /// The policy to add the rule to.
    pub policy: Option<Name>,
    /// The rule, in TOML.
    pub rule: Option<String>,
    pub reason: Option<String>,
    /// Why the caller's key cannot add the rule.
    pub obstacle: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRules {
    /// Tables in TOML, such as `[[allow]]`.
    pub text: String,
}
