//! The watch stream: control tells each role what it must know, and the role says when that is active.
//!
//! Each role has its own kind of change, so a secret cannot be sent to a role that has no use for it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::address::Peer;
use porthole_config::life::{Cause, Sleep, Status};
use porthole_config::link::Link;
use porthole_config::log::{Entry, Traffic};
use porthole_config::policy::{Openings, Sources};
use porthole_config::preview::PortSettings;
use porthole_config::sandbox::Spec;
use porthole_config::{EnvName, Host, Name, Port, SandboxId, ScopedName, Secret, SnapshotId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Role;
use crate::authority::Authority;
use crate::channel::{self, Sender};
use crate::kit::{KitChange, StoredSecret};
use crate::meters::{self, Reading};
use crate::tenure;
use crate::token::{PublicKey, Revocations};

const METERING_PAUSE: Duration = Duration::from_secs(1);

/// From control to a role.
#[derive(Debug, Serialize, Deserialize)]
pub struct Update<C> {
    /// Grows with each update for as long as control runs.
    pub revision: u64,
    /// The first update of a stream holds all that is in use: whatever it leaves out is gone or shelved.
    pub is_snapshot: bool,
    pub changes: Vec<C>,
}

/// From a role to control.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Report {
    /// This update and all before it are in force.
    Active {
        revision: u64,
    },
    /// This process only finishes what it has begun, so its word no longer stands for the role.
    Retiring,
    Metered(Vec<Reading>),
    /// From the host: a sandbox's status has changed.
    Status {
        id: SandboxId,
        status: Status,
        at: Timestamp,
    },
    /// From the host, again and again: by these rules, a sandbox is due to be deleted.
    Expired {
        id: SandboxId,
        cause: Cause,
        sleep: Sleep,
    },
    /// From the host: nothing is left of a deleted sandbox or snapshot.
    Removed {
        id: SandboxId,
    },
    /// From the host: a sandbox has long been stopped, and by these rules needs nothing before `due`.
    Dormant {
        id: SandboxId,
        sleep: Sleep,
        due: Option<Timestamp>,
    },
    /// From the edge or the host: take this sandbox off the shelf, if it is there, and then say `Recalled`.
    Wanted {
        tag: u64,
        clue: Clue,
    },
    /// From the gateway, for [`GatewayChange::Collect`], unless it has nothing.
    Batch(Arc<Batch>),
    /// From the gateway, with each [`GatewayChange::Collect`] until it has been told the same: a plugin has
    /// replaced a secret's value.
    Rotated(StoredSecret),
    /// From the gateway, for [`GatewayChange::Resolve`].
    Resolved {
        tag: u64,
        leads: Leads,
    },
}

/// How a role knows of a sandbox that it has not been told of. Only a ground to let someone in finds one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Clue {
    Id(SandboxId),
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
pub struct Leads {
    /// Empty if the gateway cannot tell.
    pub peers: Vec<Peer>,
    /// Then each of them has to pass, and otherwise any one.
    pub is_proxied: bool,
}

/// What sandboxes have done. The gateway sends it again until control says that it is stored.
#[derive(Debug, Serialize, Deserialize)]
pub struct Batch {
    /// Tells one gateway process from another.
    pub source: u32,
    pub id: u32,
    pub pages: Vec<Page>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    pub id: SandboxId,
    pub name: ScopedName,
    /// Since its last page.
    pub traffic: Traffic,
    pub entries: Vec<Entry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum EdgeChange {
    Authority(Authority),
    TokenKeys(Vec<PublicKey>),
    /// The SSH gateway's private key, in OpenSSH's format.
    SshHostKey(#[serde(serialize_with = "Secret::serialize_exposed")] Secret),
    /// Only what previews use.
    Kit(KitChange),
    Route(Route),
    SandboxDeleted(SandboxId),
    Shelved(SandboxId),
    Recalled {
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
    pub is_quarantined: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum GatewayChange {
    Authority(Authority),
    Policy {
        name: ScopedName,
        sources: Sources,
    },
    PolicyDeleted(ScopedName),
    Ceiling(Option<ScopedName>),
    Kit(KitChange),
    Egress(Egress),
    /// A snapshot keeps the stand-in addresses that its guest has been given.
    Snapshot {
        id: SnapshotId,
        of: SandboxId,
    },
    /// Or a snapshot.
    SandboxDeleted(SandboxId),
    Shelved(SandboxId),
    /// Asks for the next [`Batch`], and names the last one that was stored of each source.
    Collect {
        stored: Vec<(u32, u32)>,
    },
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
    pub is_quarantined: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum HostChange {
    /// The certificate, in PEM, that guests must trust for interception to work.
    InterceptionRoot(String),
    /// What calls of hooks are signed with.
    HookSecret(#[serde(serialize_with = "Secret::serialize_exposed")] Secret),
    Sandbox(Box<Definition>),
    Shelved(SandboxId),
    Recalled {
        tag: u64,
        has_failed: bool,
    },
    /// Or a snapshot.
    SandboxDeleted(SandboxId),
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
}

/// A role's end of the stream.
pub trait Follower {
    type Change: DeserializeOwned;
    /// Whether a retiring process goes on beside its successor. One that does not says itself when it leaves.
    const OVERLAPS: bool = true;

    /// Returns once the update is in force. An error makes control send everything again.
    fn apply(
        &mut self,
        update: Update<Self::Change>,
        reports: &Sender<Report>,
    ) -> impl Future<Output = Result<(), Box<dyn std::error::Error + Send + Sync>>>;

    fn control_has_left(&mut self) {}
}

/// Follows control for ever, across its restarts. Calls `ready` when the first snapshot is in force.
pub async fn follow<F: Follower>(mut follower: F, ready: impl FnOnce()) -> ! {
    let mut ready = Some(ready);
    loop {
        let (reports, mut updates) = channel::connect::<Report, Update<_>>(Role::Control).await;
        if F::OVERLAPS && tenure::is_retiring() {
            let _ = reports.send(Report::Retiring).await;
        }
        let obey = async {
            while let Some((update, _)) = updates.receive().await {
                let revision = update.revision;
                if let Err(error) = follower.apply(update, &reports).await {
                    tracing::error!(error, "cannot apply a change from control");
                    return tokio::time::sleep(Duration::from_secs(1)).await;
                }
                if reports.send(Report::Active { revision }).await.is_err() {
                    return;
                }
                if let Some(ready) = ready.take() {
                    ready();
                }
            }
        };
        tokio::select! {
            () = obey => {}
            never = keep_informing(&reports, !F::OVERLAPS) => never,
        }
        follower.control_has_left();
        tracing::debug!("control is away; serving from what was last known");
        channel::pause_before_reconnecting().await;
    }
}

async fn keep_informing(reports: &Sender<Report>, mut is_announced: bool) -> ! {
    loop {
        tokio::select! {
                    () = tenure::retirement(), if !is_announced => {
        is_announced = true;
        let _ = reports.send(Report::Retiring).await;
        }
                    () = tokio::time::sleep(METERING_PAUSE) => {}
                }
        if let readings @ [_, ..] = &meters::take()[..] {
            let _ = reports.send(Report::Metered(readings.into())).await;
        }
    }
}
