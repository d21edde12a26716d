//! The history of sandboxes' lives, written with the changes that it tells of.

use jiff::Timestamp;
use porthole_api::model::{Change, Event, EventKind};
use porthole_config::Name;
use porthole_config::lifecycle::Cause;

use super::columns::{Json, json};
use super::{SandboxRow, Tx};
use crate::error::{Error, Result};

const KEPT: i64 = 100_000;
const PAGE: i64 = 1000;

impl Tx<'_> {
    pub(crate) fn note_event(&self, row: &SandboxRow, event: EventKind, cause: Cause) -> Result<()> {
        self.note_event_at(row, event, cause, Timestamp::now())
    }

    pub(super) fn note_event_at(
        &self,
        row: &SandboxRow,
        event: EventKind,
        cause: Cause,
        time: Timestamp,
    ) -> Result<()> {
        let failure = row.status.failure.clone().filter(|_| event == EventKind::Failed);
        let change = Change {
            time,
            sandbox: row.name.name.clone(),
            sandbox_id: row.id.clone(),
            event,
            cause,
            failure,
        };
        let sql = "INSERT INTO events (id, tenant, sandbox, change)
                   VALUES (coalesce((SELECT max(id) FROM events), 0) + 1, ?, ?, ?)";
        self.send(sql, (row.name.tenant.as_str(), row.name.name.as_str(), Json(change)))?;
        self.sweep()
    }

    pub(super) fn forget_old_events(&self) -> Result<()> {
        self.send("DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - ?", [KEPT])
    }

    /// The next page, and the id after which to go on. Without `after`, it starts with the oldest.
    pub(crate) fn events(
        &self,
        tenant: &Name,
        sandbox: Option<&Name>,
        after: Option<i64>,
    ) -> Result<(Vec<Event>, i64)> {
        let first = self.row("SELECT id FROM events ORDER BY id LIMIT 1", (), |row| Ok(row.get("id")?))?;
        let (start, end) = (first.unwrap_or(1) - 1, self.next_id("events")? - 1);
        let after = after.unwrap_or(start);
        if !(start..=end).contains(&after) {
            return Err(Error::Gone(format!(
                "the events that are kept follow {start} and end with {end}: list the sandboxes, and go on from there"
            )));
        }
        let sql = "SELECT * FROM events WHERE id > ?1 AND tenant = ?2 AND (sandbox = ?3 OR ?3 IS NULL) ORDER BY id LIMIT ?4";
        let events = self.rows(sql, (after, tenant.as_str(), sandbox.map(Name::as_str), PAGE), |row| {
            Ok(Event { id: row.get("id")?, change: json(row, "change")? })
        })?;
        let next = events.get(PAGE as usize - 1).map_or(end, |last| last.id);
        Ok((events, next))
    }
}
