//! Lists tenants with their usage, and sets their quotas.

use std::sync::Arc;

use porthole_api::model::{QuotaChange, TenantUsage};
use porthole_config::Name;
use porthole_config::quota::Quota;

use crate::error::Result;
use crate::log_collector::LogCollector;
use crate::write_queue::WriteQueue;

/// Lists the tenant that the caller's key is `confined_to`, or else all tenants.
pub(crate) async fn list(collector: &LogCollector, confined_to: Option<Name>) -> Result<Vec<TenantUsage>> {
    collector.catch_up().await;
    let mut traffic = collector.log.read(|log| log.traffic_of_tenants()).await?;
    let usage = collector.queue.read(move |tx| {
        let tenants = confined_to.map_or_else(|| tx.tenants(), |own| Ok(vec![own]))?;
        let usage = |name| {
            Ok(TenantUsage {
                sandboxes: tx.count_by_state(Some(&name))?.values().sum(),
                images: tx.count_images(&name)?,
                snapshots: tx.count_snapshots(&name)?,
                allocation: tx.allocation(&name)?,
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
