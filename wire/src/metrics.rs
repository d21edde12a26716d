//! The metrics that each role reports to control.

use serde::{Deserialize, Serialize};

/// The increase of one counter or histogram bucket since the role's last report.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reading {
    /// The metric's Prometheus name.
    #[serde(rename = "meter")]
    pub metric: String,
    /// Which of the metric's counters increased: an index by label value and, for a histogram, by bucket.
    pub cell: usize,
    pub amount: u64,
}
