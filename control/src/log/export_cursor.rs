//! How far the log has been exported, and which control may export the next entries.

use std::time::Duration;

use jiff::Timestamp;
use porthole_config::Name;
use porthole_config::log::Entry;

use super::read::{Reader, entry};
use super::write::Writer;
use crate::error::Result;

/// Longer than one export may take. The export waits this long after a control has died during one.
const LEASE: Duration = Duration::from_secs(15);
/// The leader exports only after the standbys have not tried to for this long.
const STANDBY_PRECEDENCE: Duration = Duration::from_secs(15);

pub(super) struct StoredEntry {
    pub(super) id: i64,
    pub(super) tenant: Name,
    pub(super) entry: Entry,
}

impl Reader {
    /// Counts by ids, and so includes entries that have been deleted in between.
    pub(crate) fn count_unexported(&self) -> Result<u64> {
        let sql = "SELECT coalesce((SELECT max(id) FROM entries), 0) - last_id AS count FROM export";
        let count = self.0.rows(sql, (), |row| row.get::<i64>("count"))?.pop();
        Ok(count.and_then(|count| count.try_into().ok()).unwrap_or(0))
    }

    pub(crate) fn is_exported(&self, id: i64) -> Result<bool> {
        Ok(!self.0.rows("SELECT 1 FROM export WHERE last_id >= ?", [id], |_| Ok(()))?.is_empty())
    }

    pub(super) fn entries_after(&self, id: i64, limit: u32) -> Result<Vec<StoredEntry>> {
        self.0.rows("SELECT * FROM entries WHERE id > ? ORDER BY id LIMIT ?", (id, limit), |row| {
            Ok(StoredEntry { id: row.get("id")?, tenant: row.parsed("tenant")?, entry: entry(row)? })
        })
    }
}

impl Writer {
    /// Returns the id of the last exported entry, or `None` if it is another control's turn.
    pub(super) fn lease_export(&mut self, is_standby: bool) -> Result<Option<i64>> {
        let now = Timestamp::now();
        let [now, until, precedence] =
            [now, now + LEASE, now - STANDBY_PRECEDENCE].map(Timestamp::as_millisecond);
        self.transact(|database| {
            if is_standby {
                database.send("UPDATE export SET standby_at = ?", [now])?;
            }
            // A lease that ends later than a new one would is from before the clock was set back.
            let sql = "UPDATE export SET leased_until = ?1
                       WHERE leased_until NOT BETWEEN ?2 AND ?4 AND standby_at NOT BETWEEN ?3 AND ?4 RETURNING last_id";
            let horizon = until + (until - now);
            let standby_since = if is_standby { i64::MAX } else { precedence };
            Ok(database.write_returning(sql, [until, now, standby_since, horizon], |row| row.get("last_id"))?.pop())
        })
    }

    /// `last_id` is the last entry that needs no further attempt.
    pub(super) fn release_export(&mut self, last_id: i64) -> Result<()> {
        let sql =
            "UPDATE export SET last_id = CASE WHEN last_id < ?1 THEN ?1 ELSE last_id END, leased_until = 0";
        self.transact(|database| database.send(sql, [last_id]))
    }
}
