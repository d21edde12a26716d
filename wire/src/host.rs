//! What the other roles ask of the host, and what it tells them.

use std::time::Duration;

use jiff::Timestamp;
use porthole_config::lifecycle::{Goal, Use, Wakefulness};
use porthole_config::link::SlotInfo;
use porthole_config::{Name, Port, SandboxId, SnapshotId};
use serde::{Deserialize, Serialize};

use crate::Role;
use crate::helper::Job;
use crate::migration::MigrationId;

/// How long requests that are under way may put off a move, which cuts them.
pub const MIGRATION_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize, Deserialize)]
pub enum ToHost {
    /// The tunnel's first word: all that follows comes from this role, on another machine.
    OnBehalfOf(Role),
    Call {
        tag: u64,
        sandbox: SandboxId,
        request: Request,
    },
    /// How these sandboxes have been used since they were last named here.
    Used(Vec<(SandboxId, Uses)>),
    /// Answers [`FromHost::Quiesce`], after any use that came before it.
    Quiet {
        tag: u64,
    },
}

/// A set of [`Use`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uses(pub u8);

impl Uses {
    pub fn iter(self) -> impl Iterator<Item = Use> {
        Use::ALL.into_iter().filter(move |kind| self.0 & Self::from(*kind).0 != 0)
    }
}

impl From<Use> for Uses {
    fn from(kind: Use) -> Self {
        Self(1 << kind as u8)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Request {
    /// Wakes the sandbox, waits for the port, and passes back a connection to it.
    Dial(Port),
    /// The same if the sandbox is awake, and without counting as use.
    Probe(Port),
    /// Wakes the sandbox, and passes back a connection on which the helper's frames carry the job's streams.
    Run(Job),
    /// There is data for the guest on a connection that it has. This never starts a sandbox.
    #[serde(rename = "Rouse")]
    Wake,
    Reach(Goal),
    /// The platform has brought an `external` sandbox there by itself.
    Follow(Goal),
    Snapshot(SnapshotId),
    /// Takes or renews a lease; `None` gives it up. One that the gateway asks for is the guest's.
    Lease {
        name: Name,
        expires_at: Option<Timestamp>,
    },
    /// From the host that the sandbox leaves. Passes back a connection on which to send it.
    Deliver(MigrationId),
    /// From control, before the other host is told to clear the sandbox away: succeeds if all that came is still here.
    #[serde(rename = "Vouch")]
    ConfirmReceived(MigrationId),
    /// For [`Answer::Wakefulness`].
    Inspect,
    /// For [`Answer::Listening`].
    ListPorts,
    /// For [`Answer::Slot`].
    DescribeSlot {
        with_bundle: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Wakefulness(Wakefulness),
    Listening(Vec<Port>),
    Slot(Box<SlotInfo>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromHost {
    Reply {
        tag: u64,
        result: Result<Answer, Refusal>,
    },
    /// This sandbox is about to stop answering. Send it nothing more without waking it.
    Quiesce {
        tag: u64,
        sandbox: SandboxId,
        /// Its connections will not outlast this.
        #[serde(default)]
        #[serde(rename = "is_parting")]
        is_migrating: bool,
    },
    /// The sandbox answers, until the next [`FromHost::Quiesce`].
    Awake {
        sandbox: SandboxId,
    },
    /// To the gateway, with the descriptors of its sockets in the slot.
    Wired {
        sandbox: SandboxId,
    },
    /// The guest has ended, and whatever is connected to it should be closed.
    Unwired {
        sandbox: SandboxId,
    },
    /// Its last word before a reload: a call that it has not answered, it has not begun.
    Leaving,
    /// From a tunnel that a reload has replaced: it answers what it has been asked, and its successor the rest.
    Superseded,
}

/// Why a request to the host came to nothing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the sandbox has been deleted")]
    NoSandbox,
    #[error("nothing listens on that port")]
    PortClosed { open: Vec<Port> },
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Failed(String),
    /// The guest is as it was.
    #[error("{0}")]
    HookFailed(String),
    /// A hook has failed, and so has the wake that was to undo it.
    #[error("{0}")]
    InDoubt(String),
    /// The host lacks the memory.
    #[error("{0}")]
    NoRoom(String),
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
