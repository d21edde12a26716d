//! Takes, lists and deletes snapshots of VMs.

use std::sync::Arc;

use porthole_api::model::{Applied, Named, NewSnapshot, Snapshot};
use porthole_config::{Name, ScopedName};
use porthole_wire::host::{Refusal, Request};
use porthole_wire::watch::GatewayChange;

use crate::error::{Error, Result};
use crate::host_calls::Hosts;
use crate::leader::Leader;
use crate::ops::{deletion, migration, quarantine};
use crate::store::{SandboxRow, SnapshotRow, Tx};
use crate::write_queue::WriteQueue;

pub(crate) async fn list(queue: &Arc<WriteQueue>, tenant: Name) -> Result<Vec<Snapshot>> {
    let rows = queue.read(move |tx| tx.snapshots(Some(&tenant))).await?;
    let to_api = |row: SnapshotRow| {
        let (archived, SnapshotRow { name, inherited, created_at, host, .. }) = (row.is_archived(), row);
        Some(Snapshot { name: name?, sandbox: inherited.parent, host, archived, created_at })
    };
    Ok(rows.into_iter().filter_map(to_api).collect())
}

pub(crate) async fn create(leader: &Leader, tenant: Name, new: NewSnapshot) -> Result<Snapshot> {
    let (Leader { queue, hosts, .. }, NewSnapshot { name, sandbox }) = (leader, new);
    let parent = leader.created_sandbox(ScopedName { tenant, name: sandbox.clone() }).await?;
    let scoped = parent.name.sibling(&name);
    if queue.read(move |tx| tx.snapshot(&scoped)).await.is_ok() {
        return Err(Error::taken("snapshot", &name));
    }
    let tenant = parent.name.tenant.clone();
    let require_room = move |tx: &Tx<'_>| tx.require_room_for_snapshot(&tenant);
    queue.read(require_room.clone()).await?;
    let row = take(hosts, parent).await?;
    let named = queue.transact({
        let (id, name) = (row.id.clone(), name.clone());
        move |tx| require_room(tx).and_then(|()| tx.name_snapshot(&id, &name))
    });
    if let Err(error) = named.await {
        return deletion::delete_snapshot(hosts, row.id).await.and(Err(error));
    }
    hosts.upload_wanted.notify_one();
    Ok(Snapshot { name, sandbox, host: row.host, archived: false, created_at: row.created_at })
}

pub(crate) async fn delete(hosts: &Hosts, name: ScopedName) -> Result<Applied<Named>> {
    let named = Named { name: name.name.clone() };
    let row = hosts.queue.read(move |tx| tx.snapshot(&name)).await?;
    Ok(deletion::delete_snapshot(hosts, row.id).await?.with(named))
}

/// Takes a snapshot that has no name yet. The row is written before the files, so that a crash leaves no orphaned files.
pub(crate) async fn take(hosts: &Hosts, parent: SandboxRow) -> Result<SnapshotRow> {
    quarantine::require_released(&parent)?;
    if !parent.settings.spec.driver.runs_vm() {
        let (name, driver) = (parent.name.name, parent.settings.spec.driver);
        return Err(Error::Conflict(format!(
            "only a VM that Porthole runs can be copied, and `{name}` has the {driver} driver"
        )));
    }
    if !parent.settings.spec.is_portable() {
        return Err(Error::Conflict(format!(
            "`{}` has mounts, whose open files cannot be copied",
            parent.name.name
        )));
    }
    let parent = migration::await_finished(hosts, parent).await?;
    let host = hosts.assign(parent.clone(), None).await?;
    let (tenant, row) = (parent.name.tenant.clone(), SnapshotRow::of(parent, host.clone()));
    let row = hosts.queue.transact(move |tx| tx.insert_snapshot(&tenant, &row).map(|()| row)).await?;
    let request = Request::Snapshot(row.id.clone());
    if let Err(refusal) = hosts.clients.link(&host).call(&row.sandbox, request).await {
        let error = match refusal {
            Refusal::NoSandbox => Error::Conflict("the sandbox has just been moved or deleted".into()),
            refusal => refusal.into(),
        };
        return deletion::delete_snapshot(hosts, row.id).await.and(Err(error));
    }
    let applied = hosts.queue.apply(move |_, changes| {
        let snapshot = GatewayChange::Snapshot { id: row.id.clone(), of: row.sandbox.clone() };
        changes.on(&host).gateway.push(snapshot);
        Ok(row)
    });
    Ok(applied.await?.result)
}
