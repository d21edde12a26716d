//! Lists tenants with their usage, sets their quotas, and deletes them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use porthole_api::model::{Applied, Named, QuotaChange, RoleInstance, TenantUsage};
use porthole_config::lifecycle::Cause;
use porthole_config::quota::Quota;
use porthole_config::{Name, ScopedName};
use tokio::time::{Instant, sleep};

use super::{deletion, quarantine};
use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::log::{Filter, Log};
use crate::log_collector::LogCollector;
use crate::store::{SandboxRow, Search, Tx};
use crate::watch::ChangeSet;
use crate::write_queue::WriteQueue;

const SANDBOXES_PER_PAGE: u32 = 256;
const DELETIONS_AT_ONCE: usize = 16;
const EXPORT_TIMEOUT: Duration = Duration::from_secs(30);
const EXPORT_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Lists the tenant that the caller's key is `confined_to`, or else all tenants.
pub(crate) async fn list(collector: &LogCollector, confined_to: Option<Name>) -> Result<Vec<TenantUsage>> {
    collector.catch_up().await;
    let mut traffic = collector.log.read(|log| log.traffic_of_tenants()).await?;
    let usage = collector.queue.read(move |tx| {
        let tenants = confined_to.map_or_else(|| tx.tenants(), |own| Ok(vec![own]))?;
        let usage = |name| {
            Ok(TenantUsage {
                sandboxes: tx.count_sandboxes(&name)?,
                images: tx.count_images(&name)?,
                snapshots: tx.count_snapshots(&name)?,
                allocation: tx.allocation(&name)?,
                deleting: tx.is_being_deleted(&name)?,
                quota: tx.quota(&name)?,
                traffic: traffic.remove(&name).unwrap_or_default(),
                name,
            })
        };
        tenants.into_iter().map(usage).collect()
    });
    usage.await
}

/// Deletes nothing that the tenant already has.
pub(crate) async fn change_quota(
    queue: &Arc<WriteQueue>,
    tenant: Name,
    change: QuotaChange,
) -> Result<Quota> {
    let changed = queue.transact(move |tx| {
        let quota = change.over(tx.quota(&tenant)?);
        tx.set_quota(&tenant, quota).map(|()| quota)
    });
    changed.await
}

/// First takes the tenant's access away, and deletes the tenant itself last. So a call that fails can be repeated.
pub(crate) async fn delete(leader: &Leader, name: Name) -> Result<Applied<Named>> {
    let Leader { queue, hosts, collector, .. } = leader;
    let tenant = name.clone();
    let mut unconfirmed = queue.apply(move |tx, changes| lock_out(tx, changes, &tenant)).await?.unconfirmed;
    unconfirmed.extend(delete_sandboxes(leader, &name).await?);
    let tenant = name.clone();
    for snapshot in queue.read(move |tx| tx.snapshots(Some(&tenant))).await? {
        unconfirmed.extend(deletion::delete_snapshot(hosts, snapshot.id).await?.unconfirmed);
    }

    queue.publisher.departures.forget(&name);
    collector.catch_up().await;
    if leader.installation.log_exporter.is_some() {
        await_export(&collector.log, name.clone()).await?;
    }
    let mut next = Some(0);
    while let Some(after) = next {
        let tenant = name.clone();
        next = collector.log.write(move |log| log.purge_tenant(&tenant, after)).await?;
    }

    let deleted = queue.apply(move |tx, changes| {
        lock_out(tx, changes, &name)?;
        if tx.count_sandboxes(&name)? > 0 || !tx.snapshots(Some(&name))?.is_empty() {
            return Err(Error::Conflict(
                "the tenant has just been given a sandbox or a snapshot; try again".into(),
            ));
        }
        let secrets = tx.secrets(&name)?;
        tx.delete_tenant(&name)?;
        // A gateway that has missed a sandbox's deletion may still have its secrets.
        let scoped = secrets.into_iter().map(|secret| ScopedName { tenant: name.clone(), name: secret.name });
        Vec::from_iter(scoped).iter().try_for_each(|secret| changes.update_secret(tx, secret))?;
        tx.compiler.keep_only(&tx.plugin_digests()?).map(|()| Named { name })
    });
    let mut deleted = deleted.await?;
    hosts.image_released.notify_one();
    deleted.unconfirmed =
        BTreeSet::from_iter(unconfirmed.into_iter().chain(deleted.unconfirmed)).into_iter().collect();
    Ok(deleted)
}

async fn await_export(log: &Log, tenant: Name) -> Result<()> {
    let filter = Filter { tenant: Some(tenant), ..Filter::default() };
    let (last, deadline) =
        (log.read(move |log| log.before_last(&filter, 0)).await?, Instant::now() + EXPORT_TIMEOUT);
    while !log.read(move |log| log.is_exported(last)).await? {
        if Instant::now() > deadline {
            return Err(Error::Conflict(
                "the tenant's keys, sandboxes and snapshots are deleted, but the rest waits for its egress log to be exported: \
                 run this again once the receiver works, or [telemetry] egress_log is removed".into(),
            ));
        }
        sleep(EXPORT_POLL_INTERVAL).await;
    }
    Ok(())
}

/// Revokes the tenant's keys, and leaves it no quota for anything new.
fn lock_out(tx: &Tx<'_>, changes: &mut ChangeSet, tenant: &Name) -> Result<()> {
    tx.require_tenant(tenant)?;
    if *tenant == Name::default_tenant() {
        return Err(Error::Conflict(format!("the tenant `{tenant}` cannot be deleted")));
    } else if let Some(ceiling) = tx.ceiling()?.filter(|ceiling| ceiling.tenant == *tenant) {
        return Err(Error::Conflict(format!(
            "the tenant's policy `{}` is the ceiling: set another first",
            ceiling.name
        )));
    } else if let Some(name) = tx.any_quarantined_sandbox(tenant)? {
        return Err(quarantine::refusal(&tx.sandbox(&ScopedName { tenant: tenant.clone(), name })?));
    }
    if tx.is_being_deleted(tenant)? {
        return Ok(());
    }
    tx.api_keys(Some(tenant))?.iter().try_for_each(|key| tx.revoke_api_key(&key.id))?;
    changes.api_keys = Some(tx.api_key_fingerprints()?);
    tx.set_quota(
        tenant,
        Quota { sandboxes: Some(0), images: Some(0), snapshots: Some(0), ..Quota::default() },
    )?;
    tx.begin_tenant_deletion(tenant)
}

async fn delete_sandboxes(leader: &Leader, tenant: &Name) -> Result<Vec<RoleInstance>> {
    let mut unconfirmed = BTreeSet::new();
    loop {
        let (tenant, search) =
            (tenant.clone(), Search { limit: Some(SANDBOXES_PER_PAGE), ..Search::default() });
        let page = leader.queue.read(move |tx| tx.sandboxes(&tenant, &search)).await?;
        if page.is_empty() {
            return Ok(unconfirmed.into_iter().collect());
        }
        let delete = |SandboxRow { id, .. }| {
            let find = move |tx: &Tx<'_>| {
                let row = tx.sandbox_with_id(&id)?;
                row.iter().try_for_each(quarantine::require_released).map(|()| row)
            };
            deletion::delete_sandbox(&leader.hosts, &leader.collector.log, Cause::ApiCall, find)
        };
        let deleted: Vec<_> =
            stream::iter(page).map(delete).buffer_unordered(DELETIONS_AT_ONCE).try_collect().await?;
        unconfirmed.extend(deleted.into_iter().flat_map(|deleted| deleted.unconfirmed));
    }
}
