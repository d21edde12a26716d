//! Makes snapshots and images usable on every host of a cluster, by copies in the archive.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use porthole_config::{Name, SnapshotId};
use porthole_wire::Role;
use porthole_wire::host::{Refusal, Request};
use porthole_wire::watch::GatewayChange;
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::host_calls::Hosts;
use crate::images;
use crate::store::{SandboxRow, SnapshotRow, Upload};
use crate::watch::unconfirmed;

const RETRY_INTERVAL: Duration = Duration::from_secs(300);
const UPLOADS_AT_ONCE: usize = 8;

pub(crate) async fn keep_uploading(hosts: Arc<Hosts>) {
    loop {
        let _ = timeout(RETRY_INTERVAL, hosts.upload_wanted.notified()).await;
        if let Err(error) = upload_all(&hosts).await {
            tracing::warn!(%error, "cannot copy snapshots and images to the archive");
        }
    }
}

/// Does nothing if the archive has the snapshot.
pub(crate) async fn upload_snapshot(hosts: &Hosts, row: &SnapshotRow) -> Result<()> {
    let Some(host) = row.host.clone().filter(|_| !row.is_archived()) else { return Ok(()) };
    if !hosts.placement.has_archive(&host) {
        return Err(Error::Conflict(format!(
            "the snapshot is only on `{host}`, whose settings have no [archive]"
        )));
    }
    let id = row.id.clone();
    let key = hosts.queue.transact(move |tx| {
        tx.set_snapshot_upload(&id, Upload::Begun).and_then(|_| tx.archive_key(&id, &id))
    });
    let key = key.await?;
    // The gateway sends its state before it acknowledges, so the state is stored once the update is confirmed.
    if !unconfirmed(hosts.watchers.send(&host, &[GatewayChange::ExportGatewayState(row.id.clone())]))
        .await
        .is_empty()
    {
        return Err(Refusal::HostUnavailable.into());
    }
    let (uploaded, id) =
        (hosts.clients.link(&host).call(&row.id, Request::UploadSnapshot(key)).await, row.id.clone());
    let stage = if uploaded.is_ok() { Upload::Done } else { Upload::Begun };
    let recorded = hosts.queue.commit(move |tx, changes| match tx.set_snapshot_upload(&id, stage)? {
        true => Ok(uploaded.map(drop)?),
        // The snapshot's deletion may have come before the upload's last bytes.
        false => changes.order_object_deletion(tx, &id, &host),
    });
    recorded.await
}

/// Gives a new sandbox's host the snapshot that the sandbox starts from, if another host has taken that.
pub(crate) async fn provide_snapshot(hosts: &Hosts, row: &SandboxRow) -> Result<()> {
    let Some((id, host)) = row.origin.clone().zip(row.host.clone()).filter(|_| hosts.watchers.is_cluster)
    else {
        return Ok(());
    };
    let copy = (id.clone(), host.clone());
    let key = hosts.queue.transact(move |tx| {
        let (id, host) = &copy;
        let is_elsewhere = tx.snapshot_with_id(id)?.is_some_and(|row| row.host.as_ref() != Some(host));
        is_elsewhere.then(|| tx.add_snapshot_copy(id, host).and_then(|()| tx.archive_key(id, id))).transpose()
    });
    let Some(key) = key.await? else { return Ok(()) };
    // The host may still be deleting the copy that it had before it was drained.
    hosts.await_cleanup(&id).await?;
    hosts.clients.link(&host).call(&id, Request::FetchSnapshot(key)).await?;
    let checked =
        hosts.queue.commit(move |tx, changes| match tx.hosts_with_copies_of(&id)?.contains(&host) {
            true => Ok(()),
            // The snapshot's deletion may have come before the fetch had ended.
            false => changes.order_cleanup(tx, &id, &host, None),
        });
    checked.await
}

/// Moves a draining host's snapshots and images to the archive. Returns those that stay, each with the reason.
pub(crate) async fn evacuate(hosts: &Hosts, host: &Name) -> Result<BTreeMap<String, String>> {
    let (mut left, own) = (BTreeMap::new(), host.clone());
    for row in hosts.queue.read(move |tx| tx.snapshots_on(&own)).await? {
        if let Some(name) = &row.name
            && let Err(error) = upload_snapshot(hosts, &row).await
        {
            left.insert(format!("the snapshot {name}"), error.to_string());
        }
    }
    let own = host.clone();
    let released = hosts.queue.commit(move |tx, changes| {
        let released: Vec<SnapshotId> = tx.release_archived_snapshots(&own)?;
        released.iter().try_for_each(|id| changes.order_cleanup(tx, id, &own, None)).map(|()| released)
    });
    for id in released.await? {
        hosts.await_cleanup(&id).await?;
    }
    if hosts.placement.has_archive(host) {
        let failures = images::archive::upload_missing(hosts, std::slice::from_ref(host)).await?.into_iter();
        left.extend(
            failures.map(|(image, error)| (format!("the image {}", image.digest), error.to_string())),
        );
    }
    Ok(left)
}

async fn upload_all(hosts: &Hosts) -> Result<()> {
    let mut sources = Vec::from_iter(hosts.watchers.with_role(Role::Host).into_iter().map(|(host, _)| host));
    sources.retain(|host| hosts.placement.has_archive(host) && hosts.placement.is_up(host));
    if sources.is_empty() {
        return Ok(());
    }
    let mut snapshots = hosts.queue.read(|tx| tx.unarchived_snapshots()).await?;
    snapshots.retain(|row| row.host.as_ref().is_some_and(|host| sources.contains(host)));
    let uploads = stream::iter(snapshots).map(|row| async move { upload_snapshot(hosts, &row).await });
    let (snapshots, images) = tokio::join!(
        uploads.buffer_unordered(UPLOADS_AT_ONCE).collect::<Vec<_>>(),
        images::archive::upload_missing(hosts, &sources)
    );
    snapshots.into_iter().chain(images?.into_iter().map(|(_, error)| Err(error))).collect()
}
