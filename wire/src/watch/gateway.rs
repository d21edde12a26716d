//! What control sends to the gateway on the watch stream.

use std::collections::BTreeMap;
use std::sync::Arc;

use porthole_config::link::Link;
use porthole_config::policy::{Restriction, Sources};
use porthole_config::{EnvName, Host, Name, Port, SandboxId, ScopedName, SnapshotId};
use serde::{Deserialize, Serialize};

use super::authority::AuthorityPem;
use crate::approvals::ApprovalCommand;
use crate::migration::GatewayState;
use crate::plugins::{PluginChange, StoredSecret};
use crate::token_budgets::Share;
use porthole_config::approval::Grant;

/// From control to the gateway.
#[derive(Debug, Serialize, Deserialize)]
pub enum GatewayChange {
    /// The CA with which the gateway issues certificates for the connections that it inspects.
    Authority(AuthorityPem),
    /// Adds or replaces a policy that this gateway is granted, given as source text.
    Policy { name: ScopedName, sources: Sources },
    /// The gateway is no longer granted the policy.
    PolicyDeleted(ScopedName),
    /// Names the policy that is the ceiling, or removes the ceiling.
    Ceiling(Option<ScopedName>),
    /// A plugin or a secret that this gateway is granted.
    #[serde(rename = "Kit")]
    Plugins(PluginChange),
    /// Adds or replaces a sandbox.
    Egress(Egress),
    /// A snapshot of the sandbox `of` exists. The snapshot keeps the sandbox's synthetic addresses, because the guest's
    /// saved memory may hold them.
    Snapshot { id: SnapshotId, of: SandboxId },
    /// A sandbox or a snapshot has been deleted.
    SandboxDeleted(SandboxId),
    /// The sandbox has become cold, and the gateway should drop it from memory.
    #[serde(rename = "Shelved")]
    Evicted(SandboxId),
    /// Asks for the next `LogBatch`. `stored` gives the last stored batch of each gateway process, as (source, id). A
    /// gateway that reaches a standby sends its batches there instead, and reports `OutstandingItem::Log` meanwhile.
    #[serde(rename = "Collect")]
    CollectLogs { stored: Vec<(u32, u32)> },
    /// Since version 2. Answers `Report::LockSecret`: the lock is granted unless `refusal` gives a reason.
    SecretLock { tag: u64, name: ScopedName, refusal: Option<String> },
    /// Since version 2. Acknowledges a `Report::Rotated`, which the gateway then stops repeating.
    RotationReceived(StoredSecret),
    /// Asks for the [`GatewayState`] of a sandbox that is migrating away.
    #[serde(rename = "Pack")]
    ExportGatewayState(SandboxId),
    /// Asks which addresses a guest's connection to this host and port could reach. The answer is `Report::Resolved`.
    Resolve { tag: u64, host: Host, port: Port },
    /// Since version 2.
    Approval(ApprovalCommand),
    /// Since version 2. What gateways have spent of the budgets of this gateway's sandboxes.
    TokensSpent(Vec<Share>),
}

/// What the gateway needs to handle one sandbox's outgoing traffic.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Egress {
    pub id: SandboxId,
    pub name: ScopedName,
    pub policy: Option<Name>,
    /// Since version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restriction: Option<Arc<Restriction>>,
    /// The placeholder that the guest holds in each environment variable.
    pub placeholders: BTreeMap<EnvName, String>,
    /// Maps a secret's name in the policy to the stored secret that this sandbox uses instead.
    pub bindings: BTreeMap<Name, Name>,
    /// The addresses that the gateway offers to an `external` guest by DHCP.
    pub link: Option<Link>,
    /// The snapshot that the sandbox was created from.
    pub origin: Option<SnapshotId>,
    /// The state that the previous gateway exported when the sandbox last migrated.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "belongings")]
    pub gateway_state: Option<GatewayState>,
    pub is_quarantined: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub grants: Vec<Grant>,
    /// The sandbox whose token budgets this sandbox shares, if it is a fork.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub budget_owner: Option<SandboxId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tokens_spent: Vec<Share>,
}

impl Egress {
    /// The stored secret that the sandbox uses where its policy names `secret`.
    pub fn bound_secret<'a>(&'a self, secret: &'a Name) -> &'a Name {
        self.bindings.get(secret).unwrap_or(secret)
    }
}
