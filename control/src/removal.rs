//! Deletes sandboxes and snapshots: by order, by a timer, or because their creation has failed.

use std::sync::Arc;

use porthole_api::model::{Applied, Post};
use porthole_config::lifecycle::{Cause, Sleep};
use porthole_config::{Name, SandboxId};
use porthole_wire::Role;
use porthole_wire::watch::EdgeChange;

use crate::error::Result;
use crate::news::News;
use crate::service::Service;
use crate::store::{SandboxRow, SnapshotRow, Tx};

/// Deletes the sandbox that `find` returns, if any, and waits until nothing is left of it.
pub(crate) async fn remove(
    service: &Arc<Service>,
    cause: Cause,
    find: impl FnOnce(&Tx<'_>) -> Result<Option<SandboxRow>> + Send + 'static,
) -> Result<Applied<()>> {
    let shared = Arc::clone(service);
    let deleted = service.change(move |tx, news| {
        let Some(row) = find(tx)? else { return Ok(None) };
        let host = row.host.clone().or_else(|| shared.any_host().filter(|_| row.archive_record.is_some()));
        delete(tx, news, &row, host, cause).map(|()| Some(row))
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
    await_hosts(service, &id, unconfirmed).await
}

/// The host's word counts only if it went by the rules as they stand.
pub(crate) async fn expire(service: Arc<Service>, host: Name, id: SandboxId, cause: Cause, sleep: Sleep) {
    let find = move |tx: &Tx<'_>| {
        Ok(tx.sandbox_on(&host, &id)?.filter(|row| row.sleep == sleep && !row.is_quarantined))
    };
    if let Err(error) = remove(&service, cause, find).await {
        tracing::warn!(%error, "cannot delete a sandbox whose time is up");
    }
}

pub(crate) async fn remove_snapshot(service: &Arc<Service>, row: SnapshotRow) -> Result<Applied<()>> {
    let deleted = service.change(move |tx, news| delete_snapshot(tx, news, &row).map(|()| row.id));
    let Applied { result: id, unconfirmed } = deleted.await?;
    await_hosts(service, &id, unconfirmed).await
}

/// For when control takes office: whoever asked for these has had no answer. The roles learn of it from their snapshots.
pub(crate) fn remove_half_made(tx: &Tx<'_>) -> Result<()> {
    let untold = &mut News::default();
    tx.half_made_sandboxes()?
        .iter()
        .try_for_each(|row| delete(tx, untold, row, row.host.clone(), Cause::Crash))?;
    tx.snapshots(None)?
        .iter()
        .filter(|row| row.name.is_none())
        .try_for_each(|row| delete_snapshot(tx, untold, row))
}

fn delete(tx: &Tx<'_>, news: &mut News, row: &SandboxRow, host: Option<Name>, cause: Cause) -> Result<()> {
    tx.delete_sandbox(row, cause)?;
    news.departed.push(row.clone());
    news.edge.push(EdgeChange::SandboxDeleted(row.id.clone()));
    let being_archived = row
        .journey
        .iter()
        .filter(|journey| journey.destination.is_none())
        .map(|journey| &journey.migration_id);
    let archived = being_archived
        .chain(row.archive_record.iter().map(|archive_record| &archive_record.migration_id))
        .next();
    host.iter().try_for_each(|host| news.see_off(tx, &row.id, host, archived.cloned()))?;
    row.destination().iter().try_for_each(|host| news.see_off(tx, &row.id, host, None))?;
    news.preview_needs(tx, Some(row), None)
}

fn delete_snapshot(tx: &Tx<'_>, news: &mut News, row: &SnapshotRow) -> Result<()> {
    tx.delete_snapshot(&row.id).and_then(|()| news.see_off(tx, &row.id, &row.host, None))
}

async fn await_hosts(
    service: &Arc<Service>,
    id: &SandboxId,
    mut unconfirmed: Vec<Post>,
) -> Result<Applied<()>> {
    if !unconfirmed.iter().any(|post| post.role == Role::Host) {
        unconfirmed.extend(service.await_clearing(id).await?);
    }
    Ok(Applied { result: (), unconfirmed })
}
