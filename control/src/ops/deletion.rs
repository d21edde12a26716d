//! Deletes sandboxes and snapshots: on request, when a timer expires, or after a failed creation.

use std::sync::Arc;

use porthole_api::model::{Applied, RoleInstance};
use porthole_config::lifecycle::{Cause, Sleep};
use porthole_config::{Name, SandboxId, SnapshotId};
use porthole_wire::Role;
use porthole_wire::watch::EdgeChange;

use crate::error::Result;
use crate::host_calls::Hosts;
use crate::log::Log;
use crate::store::{SandboxRow, SnapshotRow, Tx};
use crate::watch::ChangeSet;

/// Deletes the sandbox that `find` returns, if any, and waits until its host has deleted its files.
pub(crate) async fn delete_sandbox(
    hosts: &Hosts,
    log: &Log,
    cause: Cause,
    find: impl FnOnce(&Tx<'_>) -> Result<Option<SandboxRow>> + Send + 'static,
) -> Result<Applied<()>> {
    let placement = Arc::clone(&hosts.placement);
    let deleted = hosts.queue.apply(move |tx, changes| {
        let Some(row) = find(tx)? else { return Ok(None) };
        let host = row.host.clone().or_else(|| placement.any_host().filter(|_| row.archive_record.is_some()));
        delete_sandbox_row(tx, changes, &row, host, cause)?;
        Ok(Some(row))
    });
    let Applied { result, unconfirmed } = deleted.await?;
    let Some(SandboxRow { id, name, settings, .. }) = result else {
        return Ok(Applied { result: (), unconfirmed });
    };
    let recorded = log.write({
        let (id, labels) = (id.clone(), settings.labels.clone());
        move |log| log.record_deletion(&id, &name, &labels)
    });
    if let Err(error) = recorded.await {
        tracing::warn!(%error, "cannot record a deletion in the log");
    }
    let cleaned = await_cleanup(hosts, &id, unconfirmed).await;
    if settings.spec.image_digest.is_some() {
        hosts.image_released.notify_one();
    }
    cleaned
}

/// Deletes a sandbox that its host reports as expired. Ignores the report if the sandbox's timers have changed.
pub(crate) async fn expire(
    hosts: Arc<Hosts>,
    log: Arc<Log>,
    host: Name,
    id: SandboxId,
    cause: Cause,
    sleep: Sleep,
) {
    let find = move |tx: &Tx<'_>| {
        Ok(tx.sandbox_on(&host, &id)?.filter(|row| row.settings.sleep == sleep && !row.is_quarantined))
    };
    if let Err(error) = delete_sandbox(&hosts, &log, cause, find).await {
        tracing::warn!(%error, "cannot delete a sandbox whose timer has expired");
    }
}

pub(crate) async fn delete_snapshot(hosts: &Hosts, id: SnapshotId) -> Result<Applied<()>> {
    let any_host = hosts.placement.any_host();
    let deleted = hosts.queue.apply(move |tx, changes| {
        tx.snapshot_with_id(&id)?
            .iter()
            .try_for_each(|row| delete_snapshot_row(tx, changes, row, any_host.as_ref()))
            .map(|()| id)
    });
    let Applied { result: id, unconfirmed } = deleted.await?;
    await_cleanup(hosts, &id, unconfirmed).await
}

/// Deletes what the previous leader left half created. No client has been told that these exist. The changes are not
/// published, because this runs before any role connects.
pub(crate) fn delete_half_created(tx: &Tx<'_>) -> Result<()> {
    let discarded = &mut ChangeSet::default();
    for row in tx.half_created_sandboxes()? {
        delete_sandbox_row(tx, discarded, &row, row.host.clone(), Cause::Crash)?;
    }
    let mut unnamed = tx.snapshots(None)?.into_iter().filter(|row| row.name.is_none());
    unnamed.try_for_each(|row| delete_snapshot_row(tx, discarded, &row, None))?;
    discarded.advance_positions(tx)
}

fn delete_sandbox_row(
    tx: &Tx<'_>,
    changes: &mut ChangeSet,
    row: &SandboxRow,
    host: Option<Name>,
    cause: Cause,
) -> Result<()> {
    tx.delete_sandbox(row, cause)?;
    changes.departed.push(row.clone());
    changes.edge.push(EdgeChange::SandboxDeleted(row.id.clone()));
    let archiving = row.migration.as_ref().filter(|migration| migration.destination.is_none());
    let archived = row.archive_record.as_ref().map(|record| &record.migration_id);
    let archived = archiving.map(|migration| &migration.migration_id).or(archived);
    host.iter().try_for_each(|host| changes.order_cleanup(tx, &row.id, host, archived.cloned()))?;
    row.destination().iter().try_for_each(|host| changes.order_cleanup(tx, &row.id, host, None))?;
    changes.update_preview_dependencies(tx, Some(row), None)
}

/// `any_host` deletes the snapshot's object in the archive, if the snapshot has no host of its own.
fn delete_snapshot_row(
    tx: &Tx<'_>,
    changes: &mut ChangeSet,
    row: &SnapshotRow,
    any_host: Option<&Name>,
) -> Result<()> {
    let main = row.host.as_ref().or(any_host);
    for host in tx.hosts_with_copies_of(&row.id)?.iter().filter(|host| Some(*host) != main) {
        changes.order_cleanup(tx, &row.id, host, None)?;
    }
    main.iter()
        .try_for_each(|host| changes.order_cleanup(tx, &row.id, host, row.upload.map(|_| row.id.clone())))?;
    tx.delete_snapshot(&row.id)
}

async fn await_cleanup(
    hosts: &Hosts,
    id: &SandboxId,
    mut unconfirmed: Vec<RoleInstance>,
) -> Result<Applied<()>> {
    if !unconfirmed.iter().any(|instance| instance.role == Role::Host) {
        unconfirmed.extend(hosts.await_cleanup(id).await?);
    }
    Ok(Applied { result: (), unconfirmed })
}
