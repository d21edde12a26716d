//! Puts sandboxes in quarantine, and releases them.

use std::sync::Arc;

use porthole_api::model::{Applied, Selected, Selection};
use porthole_config::event::EventKind;
use porthole_config::lifecycle::Cause;
use porthole_config::{Name, ScopedName};

use super::labels;
use crate::error::{Error, Result};
use crate::store::{SandboxRow, Search};
use crate::write_queue::WriteQueue;

pub(crate) async fn set(
    queue: &Arc<WriteQueue>,
    tenant: Name,
    selection: Selection,
    is_quarantined: bool,
) -> Result<Applied<Selected>> {
    let labels = Vec::from_iter(selection.labels);
    let changed = queue.apply(move |tx, changes| {
        let mut rows = match (selection.name, labels.is_empty()) {
            (Some(name), true) => vec![tx.sandbox(&ScopedName { tenant, name })?],
            (None, false) => labels::search(tx, &tenant, &Search { labels, ..Search::default() })?,
            _ => return Err(Error::Invalid("give either a name or labels".into())),
        };
        if rows.is_empty() {
            return Err(Error::NotFound("no sandbox has these labels".into()));
        }
        let event = if is_quarantined { EventKind::Quarantined } else { EventKind::Released };
        for row in &mut rows {
            if std::mem::replace(&mut row.is_quarantined, is_quarantined) != is_quarantined {
                tx.record_event(row, event, Cause::ApiCall)?;
            }
            tx.update_sandbox(row)?;
            changes.update_route(tx, row)?;
            changes.update_sandbox(tx, row)?;
        }
        Ok(Selected { sandboxes: rows.into_iter().map(|row| row.name.name).collect() })
    });
    changed.await
}

/// Guards the operations that would discard the memory of a sandbox in quarantine.
pub(crate) fn require_released(row: &SandboxRow) -> Result<()> {
    if row.is_quarantined { Err(refusal(row)) } else { Ok(()) }
}

pub(crate) fn refusal(row: &SandboxRow) -> Error {
    let name = &row.name.name;
    Error::Conflict(format!(
        "the sandbox `{name}` is in quarantine, which keeps it as it is: release it first"
    ))
}
