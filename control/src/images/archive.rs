//! Copies images to the archive, from which any host of a cluster can then fetch them.

use porthole_config::Name;
use porthole_wire::images::{ImageAnswer, ImageId, ImageRequest};

use crate::error::{Error, Result};
use crate::host_cache::HostCache;
use crate::host_calls::Hosts;
use crate::random;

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

async fn upload(hosts: &Hosts, sources: &[Name], image: ImageId, manifest: String) -> Result<()> {
    let Some(deleter) = sources.first().cloned() else { return Ok(()) };
    // Each attempt has its own object, since a host may still be writing for a former leader.
    let begun = hosts.queue.commit(move |tx, changes| {
        let id = random::id();
        tx.begin_image_upload(&image, &id)?
            .iter()
            .try_for_each(|old| changes.order_object_deletion(tx, old, &deleter))?;
        tx.image_object(id, image.tenant, manifest)
    });
    let (object, mut outcome) = (begun.await?, Ok(()));
    for source in sources {
        let ask = async {
            HostCache::open(&hosts.clients, source).await?.ask(ImageRequest::Upload(object.clone())).await
        };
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
