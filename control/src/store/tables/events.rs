//! Lifecycle events of sandboxes. Each event is written in the same transaction as its change.

use jiff::Timestamp;
use porthole_config::Name;
use porthole_config::event::{Change, EventKind};
use porthole_config::lifecycle::Cause;

use crate::error::{Error, Result};
use crate::store::rows::SandboxRow;
use crate::store::sql::row::{Json, Row};
use crate::store::transaction::Tx;

const PAGE_SIZE: i64 = 1000;

impl Tx<'_> {
    pub(crate) fn record_event(&self, row: &SandboxRow, event: EventKind, cause: Cause) -> Result<()> {
        self.record_event_at(row, event, cause, Timestamp::now())
    }

    pub(super) fn record_event_at(
        &self,
        row: &SandboxRow,
        event: EventKind,
        cause: Cause,
        time: Timestamp,
    ) -> Result<()> {
        let failure = row.status.failure.clone().filter(|_| event == EventKind::Failed);
        let (sandbox, sandbox_id) = (row.name.name.clone(), row.id.clone());
        self.record_events(&[(
            row.name.tenant.clone(),
            Change { time, sandbox, sandbox_id, event, cause, failure },
        )])
    }

    /// Each event comes with its sandbox's tenant.
    pub(super) fn record_events(&self, events: &[(Name, Change)]) -> Result<()> {
        let sql = "INSERT INTO events (id, tenant, sandbox, change)
                   SELECT coalesce((SELECT max(id) FROM events), 0) + row_number() OVER (), column1, column2, column3
                   FROM (VALUES {rows}) AS recorded";
        self.send_rows(sql, events.iter().map(|(tenant, change)| (tenant, &change.sandbox, Json(change))))?;
        if events.is_empty() { Ok(()) } else { self.sweep() }
    }

    /// Returns a page of events with their ids, and the `after` for the next page. Without `after`, starts at the
    /// oldest.
    pub(crate) fn events(
        &self,
        tenant: &Name,
        sandbox: Option<&Name>,
        after: Option<i64>,
    ) -> Result<(Vec<(i64, Change)>, i64)> {
        let first = self.row("SELECT id FROM events ORDER BY id LIMIT 1", (), |row| row.get("id"))?;
        let (start, end) = (first.unwrap_or(1) - 1, self.next_id("events")? - 1);
        let after = after.unwrap_or(start);
        if !(start..=end).contains(&after) {
            return Err(Error::Gone(format!(
                "the events that are kept follow {start} and end with {end}: list the sandboxes, and go on from there"
            )));
        }
        let sql = "SELECT * FROM events WHERE id > ?1 AND tenant = ?2 AND (sandbox = ?3 OR ?3 IS NULL) ORDER BY id LIMIT ?4";
        let read = |row: &Row<'_>| Ok((row.get("id")?, row.json("change")?));
        let events = self.rows(sql, (after, tenant, sandbox, PAGE_SIZE), read)?;
        let next = events.get(PAGE_SIZE as usize - 1).map_or(end, |(id, _)| *id);
        Ok((events, next))
    }
}
