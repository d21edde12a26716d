//! Forgets the unnamed images that have not been used for long, and tells every host which images to keep.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use porthole_config::Period;
use porthole_wire::Role;
use porthole_wire::images::ImageRequest;
use tokio::time::timeout;

use super::host_cache::HostCache;
use crate::error::Result;
use crate::host_calls::Hosts;

const INTERVAL: Duration = Duration::from_secs(600);
/// Lets many deletions share one collection, and a host notice that a pull has ended.
const DELAY: Duration = Duration::from_secs(1);

pub(crate) async fn keep_collecting(hosts: Arc<Hosts>, keep_unused: Period) {
    let interval = keep_unused.duration().unwrap_or(INTERVAL).min(INTERVAL);
    loop {
        let _ = timeout(interval, hosts.image_released.notified()).await;
        tokio::time::sleep(DELAY).await;
        if let Err(error) = collect(&hosts, keep_unused).await {
            tracing::warn!(%error, "cannot collect unused images");
        }
    }
}

/// A host that is down or of an older release is skipped.
pub(crate) async fn collect(hosts: &Hosts, keep_unused: Period) -> Result<()> {
    let ready = hosts.watchers.with_role(Role::Host).into_iter().filter(|(_, stream)| stream.is_ready());
    // The connections are opened before the store is read, so that a host keeps an image that is added in between.
    let caches = join_all(ready.map(async |(host, _)| HostCache::open(hosts, &host).await)).await;
    let wanted = hosts.queue.transact(move |tx| {
        keep_unused
            .duration()
            .into_iter()
            .try_for_each(|period| tx.delete_unnamed_images(Timestamp::now() - period))?;
        tx.image_ids()
    });
    let wanted = wanted.await?;
    let retain = async |mut cache: HostCache| cache.ask(ImageRequest::Retain(wanted.clone())).await;
    join_all(caches.into_iter().flatten().map(retain))
        .await
        .into_iter()
        .try_for_each(|answer| Ok(answer.map(drop)?))
}
