//! Forgets the unnamed images that have not been used for long, and tells every host which images to keep.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use porthole_config::{Name, Period};
use porthole_wire::Role;
use porthole_wire::images::ImageRequest;
use tokio::time::timeout;

use crate::error::Result;
use crate::host_cache::HostCache;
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

/// A draining host keeps only the images that the archive lacks. A host that is down or of an older release is skipped.
pub(crate) async fn collect(hosts: &Hosts, keep_unused: Period) -> Result<()> {
    let ready = hosts.watchers.with_role(Role::Host).into_iter().filter(|(_, stream)| stream.is_ready());
    // The connections are opened before the store is read, so that a host keeps an image that is added in between.
    let caches = join_all(
        ready.map(async |(host, _)| Some((HostCache::open(&hosts.clients, &host).await.ok()?, host))),
    )
    .await;
    let deleter = hosts.placement.any_host().filter(|host| hosts.placement.has_archive(host));
    let wanted = hosts.queue.commit(move |tx, changes| {
        keep_unused
            .duration()
            .into_iter()
            .try_for_each(|period| tx.delete_unnamed_images(Timestamp::now() - period))?;
        if let Some(host) = deleter {
            tx.take_unused_image_objects()?
                .iter()
                .try_for_each(|id| changes.order_object_deletion(tx, id, &host))?;
        }
        let draining = tx.machines()?.into_iter().filter(|row| row.is_draining).map(|row| row.member.name);
        let unarchived = tx.unarchived_images()?.into_iter().map(|(image, _)| image);
        Ok((tx.image_ids()?, Vec::from_iter(unarchived), Vec::from_iter(draining)))
    });
    let (all, unarchived, draining) = wanted.await?;
    let retain = async |(mut cache, host): (HostCache, Name)| {
        cache
            .ask(ImageRequest::Retain(if draining.contains(&host) { &unarchived } else { &all }.clone()))
            .await
    };
    join_all(caches.into_iter().flatten().map(retain))
        .await
        .into_iter()
        .try_for_each(|answer| Ok(answer.map(drop)?))
}
