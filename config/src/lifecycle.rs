//! The states that a sandbox passes through, and the rules by which it sleeps.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Invalid, Period, Size};

/// How long one lease may last. It can be renewed for ever.
const MAX_LEASE: Period = Period::Seconds(86_400);

/// Where a sandbox is in its life.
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
    /// To another host, or to the archive.
    Moving,
    /// It is hibernated, and on no host.
    Archived,
    Stopping,
    #[default]
    Stopped,
    Deleting,
    Failed,
}

impl State {
    /// Whether it is no transition.
    pub fn is_settled(self) -> bool {
        matches!(
            self,
            Self::Running | Self::Paused | Self::Hibernated | Self::Archived | Self::Stopped | Self::Failed
        )
    }
}

/// A state that can be asked for, from the lightest sleep to the deepest.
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

/// What brought a change about.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// A call of the API.
    #[default]
    Order,
    Traffic,
    Idleness,
    Lifetime,
    /// The guest ended by itself, or was found gone.
    Crash,
    /// The platform reported it of an `external` sandbox.
    Platform,
}

/// How a sandbox is doing, as its host sees it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub state: State,
    /// Of the latest change of state.
    pub cause: Cause,
    /// How often traffic has woken the sandbox.
    pub wakes: u64,
    /// Why the latest change of state failed, if it did.
    pub failure: Option<String>,
    /// Of a `process` sandbox that has started. The API shows them as its `memory` and `disk`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(ignore)]
    pub limits: Option<Limits>,
}

/// The limits that a host enforced at a sandbox's last start. One that it could not enforce is `None`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Limits {
    pub memory: Option<Size>,
    pub disk: Option<Size>,
}

/// A way in which a sandbox is in use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Use {
    /// It was started, woken or released.
    Start,
    /// A request to a preview.
    Request,
    /// Data on a WebSocket, a forwarded port or an SSH session.
    Stream,
    /// A program that `exec` or SSH runs.
    Exec,
    /// Data to or from an upstream.
    Outbound,
    /// A call to an upstream whose answer has not ended.
    Waiting,
    Cpu,
    Lease,
}

impl Use {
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

/// When a sandbox sleeps, and whether it wakes. Each `_after` counts from its last use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Sleep {
    pub pause_after: Period,
    pub hibernate_after: Period,
    /// Only for a VM that is hibernated by then.
    #[serde(default = "never")]
    pub archive_after: Period,
    pub stop_after: Period,
    pub delete_after: Period,
    /// From its creation to its deletion, in use or not.
    pub lifetime: Period,
    /// Whether traffic wakes it, or starts it.
    pub wake: bool,
    /// From this percentage of one core on, it is in use. With 0, computing never counts.
    pub busy_cpu: u16,
    /// Whether it may pause and hibernate while it only waits for an upstream's answer.
    pub sleep_while_waiting: bool,
}

impl Default for Sleep {
    fn default() -> Self {
        Self {
            pause_after: Period::Never,
            hibernate_after: Period::Never,
            archive_after: Period::Never,
            stop_after: Period::Never,
            delete_after: Period::Never,
            lifetime: Period::Never,
            wake: true,
            busy_cpu: 10,
            sleep_while_waiting: false,
        }
    }
}

impl Sleep {
    pub fn has_idle_timers(&self) -> bool {
        [self.pause_after, self.hibernate_after, self.archive_after, self.stop_after, self.delete_after]
            != [Period::Never; 5]
    }
}

fn never() -> Period {
    Period::Never
}

/// What keeps a sandbox from sleeping, and for how long.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Wakefulness {
    /// The uses that are recent enough to hold its first timer off, latest first. Empty unless it is running.
    pub awake_because: Vec<Use>,
    /// When that timer runs out, unless it is used again.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub sleeps_at: Option<Timestamp>,
    pub leases: Vec<Lease>,
}

/// Keeps a sandbox in use until it expires.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Lease {
    pub name: crate::Name,
    /// A guest's leases are apart from the API's, whatever their names.
    pub by_guest: bool,
    #[schema(value_type = String, format = DateTime)]
    pub expires_at: Timestamp,
}

impl Lease {
    /// When one that is taken now expires.
    pub fn expiry(ttl: Period) -> Result<Timestamp, Invalid> {
        match ttl.duration().filter(|ttl| Some(*ttl) <= MAX_LEASE.duration()) {
            Some(ttl) => Ok(Timestamp::now() + ttl),
            None => refuse!("a lease lasts at most {MAX_LEASE}; take it again to renew it"),
        }
    }
}

displayed_as_serialized!(State, Goal, Cause, Use);
