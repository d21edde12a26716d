//! Deletes sandboxes and snapshots: by order, by a timer, or because their creation has failed.

use std::sync::Arc;

use porthole_config::life::{Cause, Sleep};
use porthole_config::{SandboxId, SnapshotId};
use porthole_wire::Role;

use crate::error::Result;
use crate::model::{Applied, EventKind};
use crate::service::Service;
use crate::store::{SandboxRow, Tx};

/// Deletes the sandbox that `find` returns, if any, and waits until nothing is left of it.
pub(crate) async fn remove(
    service: &Arc<Service>,
    cause: Cause,
    find: impl FnOnce(&Tx<'_>) -> Result<Option<SandboxRow>> + Send + 'static,
) -> Result<Applied<()>> {
    let deleted = service.change(move |tx, news| {
        let Some(row) = find(tx)? else { return Ok(None) };
        tx.delete_sandbox(&row.id)?;
        tx.note_event(&row, EventKind::Deleted, cause)?;
        news.delete(&row.id);
        news.preview_needs(tx, Some(&row), None)?;
        Ok(Some(row))
    });
    let Applied { result, unconfirmed } = deleted.await?;
    let Some(SandboxRow { id, name, .. }) = result else { return Ok(Applied { result: (), unconfirmed }) };
    let noted = service.log.write({
        let id = id.clone();
        move |log| log.note_deletion(&id, &name)
    });
    if let Err(error) = noted.await {
        tracing::warn!(%error, "cannot note a deletion in the log");
    }
    await_host(service, &id, unconfirmed).await
}

/// The host's word counts only if it went by the rules as they stand.
pub(crate) async fn expire(service: Arc<Service>, id: SandboxId, cause: Cause, sleep: Sleep) {
    let find = move |tx: &Tx<'_>| {
        Ok(tx.sandbox_with_id(&id)?.filter(|row| row.sleep == sleep && !row.is_quarantined))
    };
    if let Err(error) = remove(&service, cause, find).await {
        tracing::warn!(%error, "cannot delete a sandbox whose time is up");
    }
}

pub(crate) async fn remove_snapshot(service: &Arc<Service>, id: SnapshotId) -> Result<Applied<()>> {
    let deleted = service.change(move |tx, news| {
        news.delete(&id);
        tx.delete_snapshot(&id).map(|()| id)
    });
    let Applied { result: id, unconfirmed } = deleted.await?;
    await_host(service, &id, unconfirmed).await
}

async fn await_host(
    service: &Arc<Service>,
    id: &SandboxId,
    mut unconfirmed: Vec<Role>,
) -> Result<Applied<()>> {
    if !unconfirmed.contains(&Role::Host) && !service.is_removed(id).await? {
        unconfirmed.push(Role::Host);
    }
    Ok(Applied { result: (), unconfirmed })
}
