//! A sandbox's lifecycle states, its idle timers and its leases.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use utoipa::ToSchema;

use crate::{Invalid, Period, Size};

/// The longest lease. A lease can be renewed any number of times.
const MAX_LEASE: Period = Period::Seconds(86_400);

/// A sandbox's lifecycle state.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Starting,
    Running,
    Pausing,
    Paused,
    Resuming,
    Hibernating,
    Hibernated,
    Restoring,
    Snapshotting,
    /// Migrating to another host, or to the archive.
    Moving,
    /// Hibernated in the archive, and on no host.
    Archived,
    Stopping,
    #[default]
    Stopped,
    Deleting,
    Failed,
}

impl State {
    /// Whether the state is stable, rather than a transition.
    pub fn is_settled(self) -> bool {
        matches!(
            self,
            Self::Running | Self::Paused | Self::Hibernated | Self::Archived | Self::Stopped | Self::Failed
        )
    }
}

/// A state that a caller can request, ordered from running to stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Goal {
    Running,
    Paused,
    Hibernated,
    #[serde(alias = "gone")]
    Stopped,
}

impl From<Goal> for State {
    fn from(goal: Goal) -> Self {
        match goal {
            Goal::Running => Self::Running,
            Goal::Paused => Self::Paused,
            Goal::Hibernated => Self::Hibernated,
            Goal::Stopped => Self::Stopped,
        }
    }
}

/// What caused a change of state.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// An API call.
    #[default]
    #[serde(rename = "order")]
    ApiCall,
    Traffic,
    Idleness,
    Lifetime,
    /// The guest crashed, rebooted or powered off, or the host found it missing.
    Crash,
    /// The platform that runs an `external` sandbox reported the change.
    Platform,
}

/// A sandbox's status, as its host reports it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub state: State,
    /// The cause of the latest change of state.
    pub cause: Cause,
    /// How often traffic has woken the sandbox.
    pub wakes: u64,
    /// Why the latest change of state failed, if it did.
    pub failure: Option<String>,
    /// The enforced limits of a `process` sandbox that has started. The API shows them as the sandbox's
    /// `memory` and `disk`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(ignore)]
    pub limits: Option<Limits>,
    /// What ran a VM at its last start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub accelerator: Option<Accelerator>,
}

/// What executes a VM's instructions.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema, derive_more::Display)]
#[serde(tag = "name", rename_all = "lowercase")]
pub enum Accelerator {
    #[display("KVM")]
    Kvm,
    /// QEMU's software emulation, which is slow, and which QEMU does not regard as a security boundary.
    #[display("emulation, because {reason}")]
    Emulation {
        /// Why KVM is not used.
        reason: String,
    },
}

/// The limits that a host enforced at a sandbox's last start. A limit that the host could not enforce is
/// `None`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Limits {
    pub memory: Option<Size>,
    pub disk: Option<Size>,
}

/// A kind of activity that keeps a sandbox awake.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Use)]
pub enum ActivityKind {
    /// The sandbox was started, woken or released.
    Start,
    /// A request to a preview.
    Request,
    /// Data on a WebSocket, a forwarded port or an SSH session.
    Stream,
    /// A program that `exec` or SSH runs.
    Exec,
    /// Data to or from an upstream.
    Outbound,
    /// A request to an upstream whose response has not ended.
    Waiting,
    Cpu,
    Lease,
}

impl ActivityKind {
    pub const ALL: [Self; 8] = [
        Self::Start,
        Self::Request,
        Self::Stream,
        Self::Exec,
        Self::Outbound,
        Self::Waiting,
        Self::Cpu,
        Self::Lease,
    ];
}

/// A sandbox's idle timers, and whether traffic wakes it. Each `_after` timer counts from the last activity.
#[derive(Debug, Clone, Copy, SmartDefault, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Sleep {
    pub pause_after: Period,
    pub hibernate_after: Period,
    /// Applies only to a VM that has hibernated by then.
    #[serde(default)]
    pub archive_after: Period,
    pub stop_after: Period,
    pub delete_after: Period,
    /// The time from the sandbox's creation to its deletion, regardless of activity.
    pub lifetime: Period,
    /// Whether traffic wakes the sandbox, or starts it if it is stopped.
    #[default(true)]
    pub wake: bool,
    /// CPU use counts as activity from this percentage of one core. With 0, CPU use never counts.
    #[default(10)]
    pub busy_cpu: u16,
    /// Whether the sandbox may pause and hibernate while its only activity is waiting for an upstream's
    /// response.
    pub sleep_while_waiting: bool,
}

impl Sleep {
    pub fn has_idle_timers(&self) -> bool {
        [self.pause_after, self.hibernate_after, self.archive_after, self.stop_after, self.delete_after]
            != [Period::Never; 5]
    }
}

/// What keeps a sandbox from sleeping, and for how long.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Wakefulness)]
pub struct IdleStatus {
    /// The kinds of activity that are recent enough to delay the first idle timer, latest first. Empty unless
    /// the sandbox is running.
    pub awake_because: Vec<ActivityKind>,
    /// When the first idle timer expires, unless there is more activity.
    pub sleeps_at: Option<Timestamp>,
    pub leases: Vec<Lease>,
}

/// A named hold that keeps a sandbox awake until the hold expires.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Lease {
    pub name: crate::Name,
    /// Whether the guest took the lease. The guest's leases and the API's have separate names.
    pub by_guest: bool,
    pub expires_at: Timestamp,
}

impl Lease {
    /// The expiry time of a lease that is taken now.
    pub fn expiry(ttl: Period) -> Result<Timestamp, Invalid> {
        match ttl.duration().filter(|ttl| Some(*ttl) <= MAX_LEASE.duration()) {
            Some(ttl) => Ok(Timestamp::now() + ttl),
            None => bail!("a lease lasts at most {MAX_LEASE}; take it again to renew it"),
        }
    }
}

displayed_as_serialized!(State, Goal, Cause, ActivityKind);
