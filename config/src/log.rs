//! The entries of the egress log, and a sandbox's counts of bytes and tokens.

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

/// The tokens that a sandbox has spent on one model.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ModelUsage {
    pub model: String,
    pub calls: u64,
    /// Includes cached input.
    pub input: u64,
    /// Includes reasoning.
    pub output: u64,
    /// The part of the input and output that the API did not report.
    pub estimated: u64,
}

impl ModelUsage {
    pub fn tokens(&self) -> u64 {
        self.input.saturating_add(self.output)
    }

    pub fn add(&mut self, other: &Self) {
        let sums = [&mut self.calls, &mut self.input, &mut self.output, &mut self.estimated];
        for (sum, more) in sums.into_iter().zip([other.calls, other.input, other.output, other.estimated]) {
            *sum = sum.saturating_add(more);
        }
    }
}
