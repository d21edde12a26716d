//! How gateways and control agree on what has been spent of a token budget.
//!
//! The count is a grow-only counter. Each gateway process adds only to a share of its own, and the budget's count is
//! the sum of the shares that have not expired. A message can therefore be repeated or reordered.

use jiff::Timestamp;
use porthole_config::SandboxId;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The sandbox that the budget belongs to. Its forks, and their forks, have the same owner.
    pub owner: SandboxId,
    /// The injection's `token_budget_key`.
    pub budget: String,
    /// Random.
    pub id: i64,
    pub expires_at: Timestamp,
    pub tokens: u64,
}
