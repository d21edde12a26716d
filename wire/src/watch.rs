//! The watch stream: control tells each role what it must know, and the role says when that is active.
//!
//! Each role has its own kind of change, so a secret cannot be sent to a role that has no use for it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use jiff::Timestamp;
use porthole_config::address::Peer;
use porthole_config::lifecycle::{Cause, Sleep, Status};
use porthole_config::link::Link;
use porthole_config::log::{Entry, Traffic};
use porthole_config::plugin::Digest;
use porthole_config::policy::{Openings, Sources};
use porthole_config::preview::PortSettings;
use porthole_config::sandbox::Spec;
use porthole_config::{EnvName, Host, Name, Port, SandboxId, ScopedName, Secret, SnapshotId};
use serde::{Deserialize, Serialize};

use crate::cluster::MembershipUpdate;
use crate::host::Refusal;
use crate::metrics::Reading;
use crate::migration::{ArchiveKey, ArchiveRecord, GatewayState, Migration, MigrationId};
use crate::plugins::{PluginChange, StoredSecret};
use crate::token::{PublicKey, Revocations};

/// From control to a role.
#[derive(Debug, Serialize, Deserialize)]
pub struct Update<C> {
    /// Grows with each update for as long as control runs.
    pub revision: u64,
    /// The first update of a stream holds all that is in use: whatever it leaves out is gone or shelved.
    pub is_snapshot: bool,
    pub changes: Vec<C>,
    /// Only in a cluster, where every snapshot has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "standing")]
    pub membership_update: Option<MembershipUpdate>,
}

/// From a role to control.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Report {
    /// In a cluster, the first of a stream.
    Hello(Hello),
    /// This update and all before it are in force.
    Active { revision: u64 },
    /// This process only finishes what it has begun, so its word no longer stands for the role.
    #[serde(rename = "Retiring")]
    Draining,
    /// Since version 2: all that this process has acknowledged, or is about to, and that is not in force yet.
    Outstanding(Vec<Subject>),
    /// Since version 2: the ids of this role's replaced processes that still run. Each must confirm a change too.
    Predecessors(BTreeSet<u32>),
    #[serde(rename = "Metered")]
    Metrics(Vec<Reading>),
    /// From the host: a sandbox's status has changed.
    Status { id: SandboxId, status: Status, at: Timestamp },
    /// From the host, again and again: by these rules, a sandbox is due to be deleted.
    Expired { id: SandboxId, cause: Cause, sleep: Sleep },
    /// From the host: nothing is left of a deleted sandbox or snapshot.
    Removed { id: SandboxId },
    /// From the host: a sandbox has long been stopped, and by these rules needs nothing before `due`.
    #[serde(rename = "Dormant")]
    Evictable { id: SandboxId, sleep: Sleep, due: Option<Timestamp> },
    /// From the edge or the host: take this sandbox off the shelf, if it is there, and then say `Loaded`.
    #[serde(rename = "Wanted")]
    LoadSandbox {
        tag: u64,
        #[serde(rename = "clue")]
        query: SandboxQuery,
    },
    /// From the gateway, for [`GatewayChange::Collect`], unless it has nothing.
    #[serde(rename = "Batch")]
    LogBatch(Arc<LogBatch>),
    /// From the gateway, with each [`GatewayChange::Collect`] until it has been told the same: a plugin has
    /// replaced a secret's value.
    Rotated(StoredSecret),
    /// Since version 2, from the gateway: a plugin wants to use a writable secret with no other gateway doing so. The
    /// lock is held for as long as [`Subject::Secret`] is outstanding.
    LockSecret { tag: u64, name: ScopedName },
    /// Since version 2, from the edge or the gateway: it cannot load control's code for this plugin.
    WasmWanted(Digest),
    /// From the gateway, for [`GatewayChange::Resolve`].
    Resolved {
        tag: u64,
        #[serde(rename = "leads")]
        resolution: Resolution,
    },
    /// From a host in a cluster, when it has changed.
    Load(Load),
    /// From the host: it will not run this sandbox until control has decided on the transit.
    #[serde(rename = "LetGo")]
    MigrationPrepared {
        id: SandboxId,
        #[serde(rename = "ticket")]
        migration_id: MigrationId,
        last_use: Timestamp,
        /// Whether it has encrypted what it has put in the archive.
        #[serde(default)]
        is_encrypted: bool,
    },
    /// From either host of a transit.
    #[serde(rename = "Stranded")]
    MigrationFailed {
        id: SandboxId,
        #[serde(rename = "ticket")]
        migration_id: MigrationId,
        reason: Refusal,
    },
    /// From the host: by these rules, a sandbox is due to be archived.
    Archivable { id: SandboxId, sleep: Sleep },
    /// From the gateway, for [`GatewayChange::ExportGatewayState`], unless there is nothing.
    #[serde(rename = "Packed")]
    GatewayStateExported {
        id: SandboxId,
        #[serde(rename = "belongings")]
        gateway_state: GatewayState,
    },
}

/// A part of an update that a role may be unable to put in force at once. It goes on with the rest, so that
/// revocations are not held up.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Subject {
    Policy(ScopedName),
    Plugin(ScopedName),
    /// A plugin holds its lock, or has replaced its value with one that control has not stored yet.
    Secret(ScopedName),
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Hello {
    pub pid: u32,
    /// Where it listens for other machines.
    pub address: Option<SocketAddr>,
    /// The sandboxes that an edge remembers. Its snapshot has these, and hardly any others.
    pub known: Vec<SandboxId>,
}

/// How full a host is. Memory is in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub memory: u64,
    pub promised: u64,
    /// Those that are not on the shelf.
    pub sandboxes: u64,
    pub has_archive: bool,
}

/// How a role knows of a sandbox that it has not been told of. Only a ground to let someone in finds one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum SandboxQuery {
    Id(SandboxId),
    /// A visitor is waiting for it, so it is given a host if it has none.
    Awaited(SandboxId),
    PublicPort {
        label: String,
        port: Port,
    },
    /// `user` is its name or id.
    SshKey {
        user: String,
        fingerprint: String,
    },
}

/// Where a connection to a host might lead.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Resolution {
    /// Empty if the gateway cannot tell.
    pub peers: Vec<Peer>,
    /// Then each of them has to pass, and otherwise any one.
    pub is_proxied: bool,
}

/// What sandboxes have done. The gateway sends it again until control says that it is stored.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogBatch {
    /// Tells one gateway process from another.
    pub source: u32,
    pub id: u32,
    pub pages: Vec<SandboxLog>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxLog {
    pub id: SandboxId,
    pub name: ScopedName,
    /// Since its last page.
    pub traffic: Traffic,
    pub entries: Vec<Entry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum EdgeChange {
    Authority(AuthorityPem),
    TokenKeys(Vec<PublicKey>),
    /// The SSH gateway's private key, in OpenSSH's format.
    SshHostKey(#[serde(serialize_with = "Secret::serialize_exposed")] Secret),
    /// Only what previews use.
    Kit(PluginChange),
    /// An edge in a cluster passes over one for a sandbox that it does not remember.
    Route(Route),
    /// One that this edge has asked for.
    Found(Route),
    SandboxDeleted(SandboxId),
    #[serde(rename = "Shelved")]
    Evicted(SandboxId),
    #[serde(rename = "Recalled")]
    Loaded {
        tag: u64,
        has_failed: bool,
    },
    Certificate(Certificate),
    CertificateDropped {
        name: String,
    },
    /// What to answer to ACME's HTTP-01 challenge with this token; `None` when it is over.
    Challenge {
        token: String,
        answer: Option<String>,
    },
}

/// A certificate authority's root and key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AuthorityPem {
    pub certificate: String,
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub key: Secret,
}

/// A certificate that control got by ACME. Chain and key are PEM.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Certificate {
    /// A host name, or a wildcard.
    pub name: String,
    pub chain: String,
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub key: Secret,
}

/// How previews find a sandbox.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Route {
    pub id: SandboxId,
    pub name: ScopedName,
    /// `<name>-<random>`: a preview's first label, less its port.
    pub label: String,
    /// The ports that differ from the default.
    pub ports: BTreeMap<Port, PortSettings>,
    pub revocations: Revocations,
    /// The SHA-256 fingerprints of the keys that may log in.
    pub ssh_keys: BTreeSet<String>,
    /// None while it is archived, or after its host has been removed.
    #[serde(default = "on_first_machine")]
    pub host: Option<Name>,
    pub is_quarantined: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum GatewayChange {
    Authority(AuthorityPem),
    Policy {
        name: ScopedName,
        sources: Sources,
    },
    PolicyDeleted(ScopedName),
    Ceiling(Option<ScopedName>),
    Kit(PluginChange),
    Egress(Egress),
    /// A snapshot keeps the stand-in addresses that its guest has been given.
    Snapshot {
        id: SnapshotId,
        of: SandboxId,
    },
    /// Or a snapshot.
    SandboxDeleted(SandboxId),
    #[serde(rename = "Shelved")]
    Evicted(SandboxId),
    /// Asks for the next [`LogBatch`], and names the last one that was stored of each source.
    Collect {
        stored: Vec<(u32, u32)>,
    },
    /// Since version 2: answers [`Report::LockSecret`], with the reason if the lock is refused.
    SecretLock {
        tag: u64,
        name: ScopedName,
        refusal: Option<String>,
    },
    /// Since version 2: this [`Report::Rotated`] need not be sent again.
    RotationReceived(StoredSecret),
    /// Asks for the belongings of a sandbox that is leaving.
    #[serde(rename = "Pack")]
    ExportGatewayState(SandboxId),
    /// Asks where a connection would lead.
    Resolve {
        tag: u64,
        host: Host,
        port: Port,
    },
}

/// What the gateway knows of a sandbox.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Egress {
    pub id: SandboxId,
    pub name: ScopedName,
    pub policy: Option<Name>,
    pub placeholders: BTreeMap<EnvName, String>,
    /// Stored secrets that take the place of those that the policy names.
    pub bindings: BTreeMap<Name, Name>,
    /// What DHCP tells an `external` guest.
    pub link: Option<Link>,
    /// The snapshot that it was made from.
    pub origin: Option<SnapshotId>,
    /// As they were when it last left a host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "belongings")]
    pub gateway_state: Option<GatewayState>,
    pub is_quarantined: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum HostChange {
    /// The certificate, in PEM, that guests must trust for interception to work.
    InterceptionRoot(String),
    /// What calls of hooks are signed with.
    HookSecret(#[serde(serialize_with = "Secret::serialize_exposed")] Secret),
    Sandbox(Box<Definition>),
    #[serde(rename = "Shelved")]
    Evicted(SandboxId),
    #[serde(rename = "Recalled")]
    Loaded {
        tag: u64,
        has_failed: bool,
    },
    /// Or a snapshot. Or it lives on elsewhere, and what is here of it must go.
    SandboxDeleted(SandboxId),
    /// The same, with what this transit has put in the archive.
    ArchivedSandboxDeleted(SandboxId, MigrationId),
}

/// What the host knows of a sandbox.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub id: SandboxId,
    pub name: Name,
    /// Its variables include the placeholders.
    pub spec: Spec,
    /// Only for a hook to be told.
    pub labels: BTreeMap<String, String>,
    pub sleep: Sleep,
    pub created_at: Timestamp,
    /// The snapshot from which its first start goes on.
    pub origin: Option<SnapshotId>,
    pub openings: Arc<Openings>,
    pub is_quarantined: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "transit")]
    pub migration: Option<Migration>,
    /// Until it has run again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "stowage")]
    pub archive_record: Option<ArchiveRecord>,
    /// For the files that this host is to write to the archive or to read from there.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub archive_keys: BTreeMap<MigrationId, ArchiveKey>,
}

/// For a control that is not in office, so that it can take over, and end the calls that it still serves.
#[derive(Debug, Serialize, Deserialize)]
pub enum StandbyChange {
    Keys {
        master: MasterKey,
        #[serde(serialize_with = "Secret::serialize_exposed")]
        api: Secret,
        /// What vouches for the API's certificate.
        authority: AuthorityPem,
        #[serde(default)]
        backup: Option<BackupKeyFile>,
    },
    /// The store is about to be sealed with this one.
    NextMasterKey(MasterKey),
    /// Since version 2: the fingerprints of all API keys that have not been revoked.
    ValidApiKeys(BTreeSet<String>),
}

/// The installation's own keys for backups, one a line.
#[derive(Debug, Serialize, Deserialize)]
pub struct BackupKeyFile(#[serde(serialize_with = "Secret::serialize_exposed")] pub Secret);

#[derive(Serialize, Deserialize)]
pub struct MasterKey(pub Vec<u8>);

impl std::fmt::Debug for MasterKey {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("MasterKey")
    }
}

/// The tunnel needs nothing but its standing.
#[derive(Debug, Serialize, Deserialize)]
pub enum TunnelChange {}

fn on_first_machine() -> Option<Name> {
    Some(Name::first_machine())
}
