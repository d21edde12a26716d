//! The statuses of sandboxes, which change far more often than anything else in the store.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use porthole_config::event::{Change, EventKind};
use porthole_config::lifecycle::{State, Status};
use porthole_config::{Name, SandboxId, ScopedName};

use crate::error::Result;
use crate::store::rows::{SandboxRow, read_settled_state};
use crate::store::sql::row::{Json, Row};
use crate::store::transaction::Tx;

/// A host's report of one of its sandboxes.
#[derive(Clone)]
pub(crate) struct StatusReport {
    pub(crate) host: Name,
    pub(crate) id: SandboxId,
    pub(crate) status: Status,
    pub(crate) at: Timestamp,
}

/// The few columns of a sandbox that a report needs.
struct StatusRow {
    name: ScopedName,
    host: Option<Name>,
    status: Status,
    settled_state: String,
    is_cold_or_archived: bool,
}

impl Tx<'_> {
    pub(crate) fn set_status(&self, row: &mut SandboxRow, status: Status, at: Timestamp) -> Result<()> {
        if std::mem::replace(&mut row.status, status) == row.status {
            return Ok(());
        }
        let (state, cause) = (row.status.state, row.status.cause);
        if let Some(kind) = settle(&mut row.settled_state, state) {
            self.record_event_at(row, kind, cause, at)?;
        }
        // A sandbox that has run or stopped again no longer has files in the archive.
        row.archive_record.take_if(|_| matches!(state, State::Running | State::Stopped));
        if let Some(cached) = self.state.creation_cache.borrow_mut().sandbox_mut(&row.id) {
            cached.status.clone_from(&row.status);
            cached.settled_state.clone_from(&row.settled_state);
            cached.archive_record.clone_from(&row.archive_record);
        }
        let sql = "UPDATE sandboxes SET status = ?, state = ?, settled_state = ?, unindexed_state = NULL, stowage = ? WHERE id = ?";
        let archive_record = row.archive_record.as_ref().map(Json);
        self.send(sql, (Json(&row.status), state.to_string(), &row.settled_state, archive_record, &row.id))
    }

    /// Records every event, and each sandbox's last status, in a few statements. Ignores a report that is not from the
    /// sandbox's host. Returns the reports of cold or archived sandboxes, which need [`Self::set_status`].
    pub(crate) fn set_statuses(&self, reports: Vec<StatusReport>) -> Result<Vec<StatusReport>> {
        let mut rows = self.status_rows(&reports)?;
        let (mut changed, mut events, mut left) = (HashSet::new(), Vec::new(), Vec::new());
        for report in reports {
            let row = rows.get_mut(&report.id).filter(|row| row.host.as_ref() == Some(&report.host));
            let Some(row) = row else { continue };
            if row.is_cold_or_archived {
                left.push(report);
            } else if std::mem::replace(&mut row.status, report.status) != row.status {
                if let Some(event) = settle(&mut row.settled_state, row.status.state) {
                    let failure = row.status.failure.clone().filter(|_| event == EventKind::Failed);
                    let (sandbox, sandbox_id) = (row.name.name.clone(), report.id.clone());
                    let change = Change {
                        time: report.at,
                        sandbox,
                        sandbox_id,
                        event,
                        cause: row.status.cause,
                        failure,
                    };
                    events.push((row.name.tenant.clone(), change));
                }
                changed.insert(report.id);
            }
        }
        rows.retain(|id, _| changed.contains(id));
        self.record_events(&events)?;
        self.write_status_rows(&rows).map(|()| left)
    }

    fn status_rows(&self, reports: &[StatusReport]) -> Result<HashMap<SandboxId, StatusRow>> {
        let (mut rows, mut uncached) = (HashMap::new(), Vec::new());
        for id in HashSet::<_>::from_iter(reports.iter().map(|report| &report.id)) {
            match self.state.creation_cache.borrow().sandbox(id) {
                Some(SandboxRow { name, host, status, settled_state, is_cold, archive_record, .. }) => {
                    let is_cold_or_archived = is_cold || archive_record.is_some();
                    rows.insert(
                        id.clone(),
                        StatusRow { name, host, status, settled_state, is_cold_or_archived },
                    );
                }
                None => uncached.push(id.clone()),
            }
        }
        let select = "SELECT id, tenant, name, host, status, settled_state, unindexed_state,
                      is_shelved = 1 OR stowage IS NOT NULL AS is_cold_or_archived FROM sandboxes WHERE id";
        rows.extend(self.rows_among(select, &uncached, |row| Ok((row.parsed("id")?, read(row)?)))?);
        Ok(rows)
    }

    fn write_status_rows(&self, rows: &HashMap<SandboxId, StatusRow>) -> Result<()> {
        for (id, row) in rows {
            if let Some(cached) = self.state.creation_cache.borrow_mut().sandbox_mut(id) {
                cached.status.clone_from(&row.status);
                cached.settled_state.clone_from(&row.settled_state);
            }
        }
        let sql = "UPDATE sandboxes SET status = column2, state = column3, unindexed_state = column4
                   FROM (VALUES {rows}) AS reported WHERE id = column1";
        let values = rows
            .iter()
            .map(|(id, row)| (id, Json(&row.status), row.status.state.to_string(), &row.settled_state));
        self.send_rows(sql, values)
    }
}

/// Makes `state` the settled state, unless it is transitional. Returns the event, if that is a change.
fn settle(settled_state: &mut String, state: State) -> Option<EventKind> {
    let event = EventKind::of_entering(state)?;
    (std::mem::replace(settled_state, state.to_string()) != *settled_state).then_some(event)
}

fn read(row: &Row<'_>) -> Result<StatusRow> {
    Ok(StatusRow {
        name: row.scoped_name()?,
        host: row.optional("host")?,
        status: row.json("status")?,
        settled_state: read_settled_state(row)?,
        is_cold_or_archived: row.get("is_cold_or_archived")?,
    })
}
