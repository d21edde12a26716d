//! Copies images to the archive, from which any host of a cluster can then fetch them.

use porthole_config::Name;
use porthole_wire::images::{ArchivedImage, ImageAnswer, ImageId, ImageRequest};
use porthole_wire::migration::MigrationId;

use super::host_cache::HostCache;
use crate::error::{Error, Result};
use crate::host_calls::Hosts;
use crate::random;
use crate::store::{ImageRow, Tx};

/// Uploads each image that the archive lacks, if one of the `sources` has it. Returns the failures.
pub(crate) async fn upload_missing(hosts: &Hosts, sources: &[Name]) -> Result<Vec<(ImageId, Error)>> {
    let (_turn, mut failures) = (hosts.image_uploads.lock().await, Vec::new());
    for (image, manifest) in hosts.queue.read(|tx| tx.unarchived_images()).await? {
        if let Err(error) = upload(hosts, sources, image.clone(), manifest).await {
            failures.push((image, error));
        }
    }
    Ok(failures)
}

/// Has `host` fetch the image's missing blobs, if it can. The host keeps them while the result lives.
pub(super) async fn fetch(hosts: &Hosts, host: &Name, image: &ImageRow) -> Result<Option<HostCache>> {
    if !hosts.placement.has_archive(host) {
        return Ok(None);
    }
    let (tenant, digest, manifest) =
        (image.tenant.clone(), image.manifest.digest.clone(), image.manifest.text.clone());
    let found = hosts.queue.read(move |tx| {
        tx.archived_image(&tenant, &digest)?.map(|id| describe(tx, id, tenant, manifest)).transpose()
    });
    let Some(object) = found.await? else { return Ok(None) };
    let mut cache = HostCache::open(hosts, host).await?;
    cache.ask(ImageRequest::Fetch(object)).await?;
    Ok(Some(cache))
}

async fn upload(hosts: &Hosts, sources: &[Name], image: ImageId, manifest: String) -> Result<()> {
    let Some(deleter) = sources.first().cloned() else { return Ok(()) };
    // Each attempt has its own object, since a host may still be writing for a former leader.
    let begun = hosts.queue.commit(move |tx, changes| {
        let id = random::id();
        tx.begin_image_upload(&image, &id)?
            .iter()
            .try_for_each(|old| changes.order_object_deletion(tx, old, &deleter))?;
        describe(tx, id, image.tenant, manifest)
    });
    let (object, mut outcome) = (begun.await?, Ok(()));
    for source in sources {
        let ask =
            async { HostCache::open(hosts, source).await?.ask(ImageRequest::Upload(object.clone())).await };
        match ask.await {
            Ok(ImageAnswer::Done) => {
                let source = source.clone();
                let finished =
                    hosts.queue.commit(move |tx, changes| match tx.finish_image_upload(&object.id)? {
                        true => Ok(()),
                        false => changes.order_object_deletion(tx, &object.id, &source),
                    });
                return finished.await;
            }
            Ok(_) => {}
            Err(refusal) => outcome = Err(refusal.into()),
        }
    }
    outcome
}

fn describe(tx: &Tx<'_>, id: MigrationId, tenant: Name, manifest: String) -> Result<ArchivedImage> {
    Ok(ArchivedImage { key: tx.archive_key(&id, &id)?, id, tenant, manifest })
}
