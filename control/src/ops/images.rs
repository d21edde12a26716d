//! Adds, lists and deletes OCI images, and finds the image that a new sandbox names.

use std::sync::Arc;

use porthole_api::model::{Image, NewImage, RegistryCredentials};
use porthole_config::Name;
use porthole_images::source::Source;
use porthole_wire::Role;
use porthole_wire::images::Purpose;

use crate::error::{Error, Result};
use crate::images::collector;
use crate::images::pull::{Pull, Puller};
use crate::leader::Leader;
use crate::store::{ApiKeyRow, ImageRow};
use crate::write_queue::WriteQueue;

pub(crate) async fn add(leader: &Leader, key: &ApiKeyRow, tenant: Name, new: NewImage) -> Result<Image> {
    let NewImage { name, source, credentials, host } = new;
    let puller = puller(leader, key, credentials);
    let host = host.map_or_else(|| puller.default_host(), Ok)?;
    leader.hosts.watchers.of(&host, Role::Host).ok_or_else(|| Error::missing("host", &host))?;
    let mut pull = puller.begin(tenant, name.to_string(), source.parse()?, Some(host.clone())).await?;
    pull.finish_on(&host, Purpose::Any).await.map(|()| to_api(pull.image))
}

pub(crate) async fn list(queue: &Arc<WriteQueue>, tenant: Name) -> Result<Vec<Image>> {
    Ok(queue.read(move |tx| tx.images(&tenant)).await?.into_iter().map(to_api).collect())
}

/// A host keeps the image's files until no sandbox needs them.
pub(crate) async fn delete(leader: &Leader, tenant: Name, name: String) -> Result<Image> {
    let missing = Error::NotFound(format!("there is no image named {name:?}"));
    let row = find(&leader.queue, &tenant, &name).await?.ok_or(missing)?;
    let name = row.name.clone();
    leader.queue.transact(move |tx| tx.delete_image(&tenant, &name)).await?;
    collector::collect(&leader.hosts, leader.settings().images.keep_unused).await.map(|()| to_api(row))
}

/// Finds an image by its name or its source. A registry is asked only for an image that the tenant does not have. A
/// path is read every time, since its contents may have changed.
pub(super) async fn for_sandbox<'a>(
    puller: Puller<'a>,
    tenant: Name,
    image: &str,
    host: Option<Name>,
) -> Result<Pull<'a>> {
    let source = image.parse::<Source>();
    if !matches!(source, Ok(Source::Local(_)))
        && let Some(row) = find(&puller.hosts.queue, &tenant, image).await?
    {
        return Ok(puller.resume(row));
    }
    let source = source?;
    puller.begin(tenant, source.to_string(), source, host).await.map_err(|error| match error {
        Error::PullFailed(reason) if image.parse::<Name>().is_ok() => {
            Error::PullFailed(format!("there is no image named `{image}`, and Porthole {reason}"))
        }
        error => error,
    })
}

pub(super) fn puller<'a>(
    leader: &'a Leader,
    key: &'a ApiKeyRow,
    credentials: Option<RegistryCredentials>,
) -> Puller<'a> {
    let Leader { hosts, installation, pulls, .. } = leader;
    let (dialer, max_size) = (&installation.registry_dialer, installation.settings.images.max_size);
    Puller { hosts, dialer, pulls, max_size, key, credentials }
}

/// A name comes before a source of the same spelling.
async fn find(queue: &Arc<WriteQueue>, tenant: &Name, image: &str) -> Result<Option<ImageRow>> {
    let name = image.parse::<Name>().map(|name| name.to_string());
    let (tenant, names) = (tenant.clone(), [name, image.parse::<Source>().map(|source| source.to_string())]);
    queue
        .read(move |tx| {
            names.iter().flatten().find_map(|name| tx.image(&tenant, name).transpose()).transpose()
        })
        .await
}

fn to_api(ImageRow { name, source, manifest, created_at, used_at, .. }: ImageRow) -> Image {
    Image { name, source, size: manifest.size(), digest: manifest.digest, created_at, used_at }
}
