//! What roles send to control on the watch stream.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use jiff::Timestamp;
use porthole_config::address::Peer;
use porthole_config::lifecycle::{Accelerator, Cause, Sleep, Status};
use porthole_config::log::{Entry, ModelUsage, Traffic};
use porthole_config::preview::{HostReason, RecentRequest};
use porthole_config::{Digest, Port, SandboxId, ScopedName};
use serde::{Deserialize, Serialize};

use crate::approvals::ApprovalReport;
use crate::host::Refusal;
use crate::metrics::Reading;
use crate::migration::{GatewayState, MigrationId};
use crate::plugins::StoredSecret;
use crate::token_budgets::Share;

/// From a role to control.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Report {
    /// The first report of a stream, in a cluster only.
    Hello(Hello),
    /// The acknowledgement: the role has applied this update and all earlier updates.
    #[serde(rename = "Active")]
    Applied { revision: u64 },
    /// A reload has replaced this process. It only finishes work in progress, and no longer represents the role.
    #[serde(rename = "Retiring")]
    Draining,
    /// Since version 2. The complete list of what this process has received but not yet applied. Its acknowledgements
    /// exclude these subjects.
    Outstanding(Vec<OutstandingItem>),
    /// Since version 2. The pids of this role's replaced processes that are still draining. Control waits for their
    /// acknowledgements too.
    Predecessors(BTreeSet<u32>),
    /// How the role's metrics have increased since its last report. Sent each second, unless nothing has changed.
    #[serde(rename = "Metered")]
    Metrics(Vec<Reading>),
    /// Since version 2, from the host: the accelerator with which it boots QEMU's VMs.
    Accelerator(Accelerator),
    /// From the host: a sandbox's status has changed.
    Status { id: SandboxId, status: Status, at: Timestamp },
    /// From the host, repeatedly: the sandbox is due for deletion under the timers in `sleep`.
    Expired { id: SandboxId, cause: Cause, sleep: Sleep },
    /// From the host: it has removed all files of a deleted sandbox or snapshot.
    Removed { id: SandboxId },
    /// From the host: the sandbox has been stopped for long enough to be evicted from the roles' memory. Under the
    /// timers in `sleep`, it needs no attention before `due`.
    #[serde(rename = "Dormant")]
    Evictable { id: SandboxId, sleep: Sleep, due: Option<Timestamp> },
    /// From the edge or the host: asks for a sandbox that the role does not have in memory. Control sends the sandbox
    /// if it exists, and then a `Loaded` change with the same tag.
    #[serde(rename = "Wanted")]
    LoadSandbox {
        tag: u64,
        #[serde(rename = "clue")]
        query: SandboxQuery,
    },
    /// From the gateway, in answer to `GatewayChange::CollectLogs`. Not sent if there is nothing to log.
    #[serde(rename = "Batch")]
    LogBatch(Arc<LogBatch>),
    /// From the gateway: a plugin has rotated a secret to this value. Repeated after each `GatewayChange::CollectLogs`
    /// until control confirms the value.
    Rotated(StoredSecret),
    /// Since version 2, from the gateway: requests the cluster-wide lock of a writable secret for a plugin. The gateway
    /// holds the lock for as long as it reports [`OutstandingItem::Secret`] as outstanding.
    LockSecret { tag: u64, name: ScopedName },
    /// Since version 2, from the edge or the gateway: it cannot load the machine code that control compiled for this
    /// plugin, and asks for the wasm.
    WasmWanted(Digest),
    /// From the gateway, in answer to `GatewayChange::Resolve`.
    Resolved {
        tag: u64,
        #[serde(rename = "leads")]
        resolution: Resolution,
    },
    /// From a host in a cluster, whenever its load has changed. Control places sandboxes by it.
    Load(Load),
    /// From a migration's source host: it has sent the sandbox, and will not run it until control commits or aborts.
    #[serde(rename = "LetGo")]
    MigrationPrepared {
        id: SandboxId,
        #[serde(rename = "ticket")]
        migration_id: MigrationId,
        last_use: Timestamp,
        /// Whether the host encrypted the files that it uploaded to the archive.
        #[serde(default)]
        is_encrypted: bool,
    },
    /// From either host of a migration.
    #[serde(rename = "Stranded")]
    MigrationFailed {
        id: SandboxId,
        #[serde(rename = "ticket")]
        migration_id: MigrationId,
        reason: Refusal,
    },
    /// From the host: the sandbox is due to be archived under the timers in `sleep`.
    Archivable { id: SandboxId, sleep: Sleep },
    /// From the gateway, in answer to `GatewayChange::ExportGatewayState`. Not sent if the gateway has no such state.
    #[serde(rename = "Packed")]
    GatewayStateExported {
        id: SandboxId,
        #[serde(rename = "belongings")]
        gateway_state: GatewayState,
    },
    /// Since version 2, from the gateway.
    Approval(ApprovalReport),
    /// Since version 2, from the gateway: its own shares that have grown. All are repeated on each new stream.
    TokensSpent(Vec<Share>),
    /// Since version 2, from the edge, in answer to `EdgeChange::ListRequests`.
    RecentRequests { tag: u64, requests: Vec<RecentRequest> },
    /// Since version 2, from the edge: what the app on a port has shown about the host name that it needs.
    HostLearned { id: SandboxId, port: Port, reason: HostReason },
}

/// Something that a role may be unable to apply at once. The role still applies the rest of the update, so that
/// revocations are not delayed.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum OutstandingItem {
    Policy(ScopedName),
    Plugin(ScopedName),
    /// A secret whose changes cannot be confirmed yet: a plugin holds its lock, or has rotated it to a value that
    /// control has not stored.
    Secret(ScopedName),
    /// The log batches that a gateway is sending to a standby.
    Log,
}

impl OutstandingItem {
    /// Whether the role lacks something that it has been sent, and is not merely in the middle of some work.
    pub fn is_unapplied(&self) -> bool {
        match self {
            Self::Policy(_) | Self::Plugin(_) => true,
            Self::Secret(_) | Self::Log => false,
        }
    }
}

/// How a role in a cluster introduces itself to control.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Hello {
    pub pid: u32,
    /// Where the role listens for other machines, if it is control or the tunnel.
    pub address: Option<SocketAddr>,
    /// The sandboxes whose routes an edge has cached. Control limits that edge's snapshot to little more than these
    /// routes.
    pub known: Vec<SandboxId>,
    /// Since version 2. The last position that the role has applied.
    #[serde(default)]
    pub position: Option<Position>,
    /// Since version 2. Identifies the role's list of members, which control then sends only if it differs.
    #[serde(default)]
    pub members: Option<Digest>,
}

/// Identifies the state that a watch stream has delivered so far. It is random and not a counter, so that it also tells
/// apart the histories before and after PostgreSQL has lost a commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position(pub i64);

/// A host's capacity, and how much of it is in use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    /// The bytes of memory that the host may give to sandboxes.
    pub memory: u64,
    /// The bytes of memory that sandboxes use or have reserved.
    #[serde(rename = "promised")]
    pub reserved: u64,
    /// The number of sandboxes, not counting cold sandboxes.
    pub sandboxes: u64,
    /// Whether the host is configured to reach the archive.
    pub has_archive: bool,
}

/// How a role identifies a sandbox that it wants loaded. A query by name matches only if it would also grant access, so
/// unauthorised clients cannot make control load sandboxes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum SandboxQuery {
    Id(SandboxId),
    /// Like `Id`, but a visitor is waiting for the sandbox, so control also assigns it a host if it has none.
    Awaited(SandboxId),
    /// Matches the sandbox with this preview label, if the port is public, has public paths, or is shared.
    PublicPort {
        label: String,
        port: Port,
    },
    /// Matches the sandbox whose name or id is `user`, if the SSH key may log in to it.
    SshKey {
        user: String,
        fingerprint: String,
    },
}

/// The addresses that a guest's connection to a host name could reach.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Resolution {
    /// Empty if the gateway cannot resolve the name.
    pub peers: Vec<Peer>,
    /// Whether the connection would go through an outbound proxy, which picks the address itself. If so, the policy
    /// must allow all of `peers`; otherwise any one is enough.
    pub is_proxied: bool,
}

/// Egress log entries and traffic counts. The gateway resends a batch until control confirms that it is stored.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogBatch {
    /// Identifies the gateway process, since two overlap during a reload.
    pub source: u32,
    pub id: u32,
    #[serde(rename = "pages")]
    pub sandbox_logs: Vec<SandboxLog>,
}

/// One sandbox's part of a [`LogBatch`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxLog {
    pub id: SandboxId,
    pub name: ScopedName,
    /// The traffic since the previous batch.
    pub traffic: Traffic,
    pub entries: Vec<Entry>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tokens: Vec<ModelUsage>,
}
