//! The entries of the egress log, and a sandbox's byte counts.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use crate::policy::{Event, Protocol};
use crate::{Name, SandboxId};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Entry {
    /// When the attempt happened. For an entry that aggregates several attempts, the time of the first.
    pub time: Timestamp,
    pub sandbox: Name,
    pub sandbox_id: SandboxId,
    /// The sandbox's policy at the time.
    pub policy: Option<Name>,
    #[serde(flatten)]
    pub event: Event,
    /// How many attempts the entry stands for.
    pub count: u64,
}

/// Bytes between a sandbox and the hosts that it has reached.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Traffic {
    pub bytes_in: u64,
    pub bytes_out: u64,
}
