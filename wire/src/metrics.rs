//! The counts that a role reports to control.

use serde::{Deserialize, Serialize};

/// How much one time series has grown since the last report.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reading {
    pub meter: String,
    pub cell: usize,
    pub amount: u64,
}
