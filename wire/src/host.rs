//! The RPC protocol between the host and the roles that call it. Many calls share one connection, and a caller-chosen
//! `tag` pairs each call with its reply.

use std::time::Duration;

use jiff::Timestamp;
use porthole_config::lifecycle::{ActivityKind, Goal, IdleStatus};
use porthole_config::link::SlotInfo;
use porthole_config::sandbox::RefusedChange;
use porthole_config::{Name, Port, SandboxId, SnapshotId};
use serde::{Deserialize, Serialize};

use crate::helper::Job;
use crate::migration::{ArchiveKey, MigrationId};
use crate::{Role, Version};

/// How long a migration waits for requests in flight before it closes their connections.
pub const MIGRATION_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// From any other role to the host.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToHost {
    /// The tunnel's first message: all later messages come from this role on another machine.
    OnBehalfOf(Role),
    /// The host answers with a [`FromHost::Reply`] of the same tag.
    Call { tag: u64, sandbox: SandboxId, request: Request },
    /// Since version 2. From control: the reply has a connection to the host's [image cache](crate::images).
    Images { tag: u64 },
    /// An activity report: how each of these sandboxes has been used since the role last reported it.
    #[serde(rename = "Used")]
    Activity(Vec<(SandboxId, ActivityKinds)>),
    /// Acknowledges [`FromHost::Quiesce`]. The role first reports all of its earlier activity.
    #[serde(rename = "Quiet")]
    Quiesced { tag: u64 },
}

/// A bit set of [`ActivityKind`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActivityKinds(pub u8);

impl ActivityKinds {
    pub fn iter(self) -> impl Iterator<Item = ActivityKind> {
        ActivityKind::ALL.into_iter().filter(move |kind| self.0 & Self::from(*kind).0 != 0)
    }
}

impl From<ActivityKind> for ActivityKinds {
    fn from(kind: ActivityKind) -> Self {
        Self(1 << kind as u8)
    }
}

/// What a [`ToHost::Call`] asks the host to do with a sandbox. Where a request returns a connection, its descriptor
/// comes with the reply.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Request {
    /// From the edge: wakes the sandbox, waits until the port accepts, and returns a connection to the port.
    Dial(Port),
    /// From the edge, for a health check: like `Dial`, but fails if the sandbox is asleep, and does not count as
    /// activity.
    Probe(Port),
    /// From control or the edge: wakes the sandbox, starts the job, and returns a connection on which the helper's
    /// frames carry the job's streams.
    Run(Box<Job>),
    /// Wakes a sleeping sandbox, because data has arrived on one of its open connections. Never starts a stopped
    /// sandbox.
    #[serde(rename = "Rouse")]
    Wake,
    /// From control: brings the sandbox to this state.
    #[serde(rename = "Reach")]
    SetState(Goal),
    /// From control: records that the platform has itself brought an `external` sandbox to this state.
    #[serde(rename = "Follow")]
    RecordState(Goal),
    /// From control: takes a snapshot of the sandbox, under this id.
    Snapshot(SnapshotId),
    /// Since version 2. From control, with a snapshot's id in place of a sandbox's: copies the snapshot to the archive.
    UploadSnapshot(ArchiveKey),
    /// Since version 2. Like `UploadSnapshot`: copies the snapshot from the archive, unless the host has it.
    FetchSnapshot(ArchiveKey),
    /// Takes or renews a lease, or releases it if `expires_at` is `None`. A lease requested through the gateway belongs
    /// to the guest, and a lease requested by control to the API.
    Lease { name: Name, expires_at: Option<Timestamp> },
    /// From a migration's source host to the destination: returns a connection on which to send the sandbox.
    #[serde(rename = "Deliver")]
    ReceiveMigration(MigrationId),
    /// From control to a migration's destination, before the source is told to delete its copy: succeeds if the
    /// destination still has everything that it received.
    #[serde(rename = "Vouch")]
    ConfirmReceived(MigrationId),
    /// From control: asks for [`Answer::IdleStatus`].
    Inspect,
    /// From control: asks for [`Answer::Listening`].
    ListPorts,
    /// Since version 2. From control: asks for [`Answer::RefusedChanges`].
    ListRefusedChanges,
    /// From control: asks for [`Answer::Slot`], with the CA bundle that the guest should trust if `with_bundle` is set.
    DescribeSlot { with_bundle: bool },
}

impl ToHost {
    /// The oldest version of the protocol that can express this message.
    pub fn oldest_version(&self) -> Version {
        match self {
            Self::Call { request: Request::Run(job), .. } if job.oldest_version() > 1 => Version::V2,
            Self::Call {
                request: Request::ListRefusedChanges | Request::UploadSnapshot(_) | Request::FetchSnapshot(_),
                ..
            }
            | Self::Images { .. } => Version::V2,
            _ => Version::V1,
        }
    }
}

/// The result of a [`Request`] that succeeded.
#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Done,
    /// What keeps the sandbox awake, and when it will sleep.
    #[serde(rename = "Wakefulness")]
    IdleStatus(IdleStatus),
    /// The TCP ports on which the guest listens.
    Listening(Vec<Port>),
    /// What the guest has been kept from doing in its mounts.
    RefusedChanges(Vec<RefusedChange>),
    /// What a launcher needs to attach an `external` guest to its slot.
    Slot(Box<SlotInfo>),
}

/// From the host to a connected role.
#[derive(Debug, Serialize, Deserialize)]
pub enum FromHost {
    Reply {
        tag: u64,
        result: Result<Answer, Refusal>,
    },
    /// The sandbox is about to be paused or stopped. The role must treat it as asleep, so that further traffic wakes it
    /// first, and then send [`ToHost::Quiesced`].
    Quiesce {
        tag: u64,
        sandbox: SandboxId,
        /// The sandbox is moving to another host, so its open connections will not survive.
        #[serde(default, rename = "is_parting")]
        is_migrating: bool,
    },
    /// The sandbox is running, until the next [`FromHost::Quiesce`].
    Awake {
        sandbox: SandboxId,
    },
    /// To the gateway: the sandbox's slot has been set up. The descriptors of the gateway's sockets in the slot come
    /// with this message.
    #[serde(rename = "Wired")]
    SlotReady {
        sandbox: SandboxId,
    },
    /// The guest has exited or has no slot any more. The role should close its connections to the guest.
    #[serde(rename = "Unwired")]
    SlotRemoved {
        sandbox: SandboxId,
    },
    /// The host's last message before a reload replaces it. Calls without a reply have not been started, so the caller
    /// can retry them with the new host.
    #[serde(rename = "Leaving")]
    Reloading,
    /// From a tunnel that a reload has replaced: it will still reply to pending calls, but new calls must go to the new
    /// tunnel.
    Superseded,
}

/// Why a request to the host failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the sandbox has been deleted")]
    NoSandbox,
    /// `open` lists the ports on which the guest does listen.
    #[error("nothing listens on that port")]
    PortClosed { open: Vec<Port> },
    /// The request is not possible in the sandbox's current state.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Failed(String),
    /// A lifecycle hook failed, and the guest's state is unchanged.
    #[error("{0}")]
    HookFailed(String),
    /// A lifecycle hook failed, and so did the wake that was to undo it, so the guest's state is unknown.
    #[error("{0}")]
    InDoubt(String),
    /// The host has too little free memory.
    #[error("{0}")]
    #[serde(rename = "NoRoom")]
    OutOfMemory(String),
    #[error("{0}")]
    DiskFull(String),
    #[error("the sandbox did not answer in time")]
    Timeout,
    #[error("too many requests are waiting for the sandbox")]
    Overloaded,
    #[error("the sandbox is asleep")]
    Asleep,
    #[error("the sandbox is not running, and waking is switched off for it")]
    WakeDisabled,
    #[error("the sandbox is in quarantine, so nothing wakes it")]
    Quarantined,
    #[error("the sandbox's host is not running, or cannot be reached")]
    HostUnavailable,
}
