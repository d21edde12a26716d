//! Deletes old audit entries and events.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::error::Result;
use crate::store::transaction::Tx;

const AUDIT_RETENTION: Duration = Duration::from_secs(90 * 86_400);
const MAX_EVENTS: i64 = 100_000;
/// In PostgreSQL each sweep scans the rows that earlier sweeps deleted, until the next vacuum. So sweeps are spaced.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

impl Tx<'_> {
    pub(super) fn sweep(&self) -> Result<()> {
        if self.state.swept_at.get().is_some_and(|time| time.elapsed() < SWEEP_INTERVAL) {
            return Ok(());
        }
        self.state.swept_at.set(Some(Instant::now()));
        self.send("DELETE FROM audit WHERE id < ?", [(Timestamp::now() - AUDIT_RETENTION).as_microsecond()])?;
        self.send("DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - ?", [MAX_EVENTS])
    }
}
