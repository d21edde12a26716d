//! Resolves an image, from the store or at its source, and copies its blobs to a host.

use std::io;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use jiff::Timestamp;
use porthole_api::model::{ImagePull, RegistryCredentials};
use porthole_config::{Name, Size};
use porthole_images::manifest::{Defaults, Manifest};
use porthole_images::registry::{Dialer, PrivateAddress, Reach, Registry};
use porthole_images::source::{Repository, Source};
use porthole_wire::Role;
use porthole_wire::helper::printable;
use porthole_wire::host::Refusal;
use porthole_wire::images::{Blob, ImageAnswer, ImageRequest, Purpose};

use super::progress::Pulls;
use crate::auth::rights::Right;
use crate::error::{Error, Result};
use crate::host_cache::HostCache;
use crate::host_calls::Hosts;
use crate::store::{ApiKeyRow, ImageRow, Tx};

/// What the pulls of one API call share.
pub(crate) struct Puller<'a> {
    pub(crate) hosts: &'a Hosts,
    pub(crate) dialer: &'a Dialer,
    pub(crate) pulls: &'a Pulls,
    pub(crate) max_size: Size,
    pub(crate) key: &'a ApiKeyRow,
    pub(crate) credentials: Option<RegistryCredentials>,
}

/// No host collects the image's blobs while this lives.
pub(crate) struct Pull<'a> {
    puller: Puller<'a>,
    pub(crate) image: ImageRow,
    /// Set if the image has just been found in its registry.
    registry: Option<Registry<'a>>,
    is_stored: bool,
    caches: Vec<HostCache>,
    _collection: Option<CollectOnDrop<'a>>,
}

/// A new pull may fail and leave blobs, or succeed and replace an image.
struct CollectOnDrop<'a>(&'a Hosts);

impl Drop for CollectOnDrop<'_> {
    fn drop(&mut self) {
        self.0.image_released.notify_one();
    }
}

impl<'a> Puller<'a> {
    /// For an image that the store has.
    pub(crate) fn resume(self, image: ImageRow) -> Pull<'a> {
        Pull { puller: self, image, registry: None, is_stored: true, caches: Vec::new(), _collection: None }
    }

    /// Looks the image up at its source. A path is on `host`, or else on [`Self::default_host`].
    pub(crate) async fn begin(
        self,
        tenant: Name,
        name: String,
        source: Source,
        host: Option<Name>,
    ) -> Result<Pull<'a>> {
        let (text, mut registry, mut caches) = (source.to_string(), None, Vec::new());
        let _collection = Some(CollectOnDrop(self.hosts));
        let found = match source {
            Source::Registry(repository) => registry.insert(self.registry(repository)?).resolve().await,
            Source::Local(_) => {
                Right::Operate.require(self.key, "an image on the host's disk")?;
                let mut cache =
                    HostCache::open(&self.hosts.clients, &host.map_or_else(|| self.default_host(), Ok)?)
                        .await?;
                let load = ImageRequest::Load {
                    tenant: tenant.clone(),
                    source: text.clone(),
                    max_size: self.max_size,
                };
                let answer = cache.ask(load).await.map_err(|refusal| failure(&text, refusal.into()))?;
                let ImageAnswer::Loaded { manifest, configuration } = answer else {
                    return Err(Refusal::HostUnavailable.into());
                };
                caches.push(cache);
                Manifest::parse(manifest)
                    .and_then(|manifest| Ok((manifest, Defaults::parse(configuration.as_bytes())?)))
            }
        };
        let (manifest, defaults) = found.map_err(|error| failure(&text, error))?;
        if manifest.size() > self.max_size.0 {
            return Err(failure(
                &text,
                anyhow::anyhow!("it has more than {}, which is [images] max_size", self.max_size),
            ));
        }
        let now = Timestamp::now();
        let image =
            ImageRow { tenant, name, source: text, manifest, defaults, created_at: now, used_at: now };
        Ok(Pull { puller: self, image, registry, is_stored: false, caches, _collection })
    }

    /// Control's own machine if that is a host, since the operator's paths are likeliest to be there.
    pub(crate) fn default_host(&self) -> Result<Name> {
        let (watchers, own) = (&self.hosts.watchers, &self.hosts.watchers.own_machine);
        let host =
            watchers.of(own, Role::Host).map(|_| own.clone()).or_else(|| self.hosts.placement.any_host());
        Ok(host.ok_or(Refusal::HostUnavailable)?)
    }

    fn registry(&self, repository: Repository) -> anyhow::Result<Registry<'a>> {
        let reach = if Right::Operate.is_held_by(self.key) { Reach::Any } else { Reach::Public };
        let login = self.credentials.as_ref().map(|login| (login.username.as_str(), &login.password));
        Registry::new(self.dialer, repository, reach, login)
    }
}

impl Pull<'_> {
    /// Makes the image ready on `host`, and then records it in the store.
    pub(crate) async fn finish_on(&mut self, host: &Name, purpose: Purpose) -> Result<()> {
        if !self.is_stored {
            // Recording the image checks again, but by then the image has been downloaded.
            let (tenant, name) = (self.image.tenant.clone(), self.image.name.clone());
            self.puller.hosts.queue.read(move |tx| tx.require_room_for_image(&tenant, &name)).await?;
        }
        match self
            .puller
            .hosts
            .fetch_image(host, self.image.tenant.clone(), self.image.manifest.digest.clone())
            .await
        {
            Ok(fetched) => self.caches.extend(fetched.map(|(cache, _)| cache)),
            // Another host or the registry may still have it.
            Err(error) => tracing::warn!(%host, %error, "cannot fetch an image from the archive"),
        }
        let mut cache = HostCache::open(&self.puller.hosts.clients, host).await?;
        self.install(&mut cache, host, purpose).await.map_err(|error| failure(&self.image.source, error))?;
        self.caches.push(cache);
        let (image, is_stored, key) = (self.image.clone(), self.is_stored, self.puller.key.clone());
        let record = move |tx: &Tx<'_>| match is_stored {
            true => tx.mark_image_used(&image.tenant, &image.name),
            false => tx.require_unrevoked(&key).and_then(|()| tx.put_image(&image)),
        };
        self.puller.hosts.queue.transact(record).await?;
        if !is_stored {
            self.puller.hosts.upload_wanted.notify_one();
        }
        Ok(())
    }

    async fn install(&mut self, cache: &mut HostCache, host: &Name, purpose: Purpose) -> anyhow::Result<()> {
        let (ImageRow { tenant, source, manifest, .. }, max_size) =
            (self.image.clone(), self.puller.max_size);
        let prepare = || ImageRequest::Prepare {
            tenant: tenant.clone(),
            manifest: manifest.text.clone(),
            purpose,
            max_size,
        };
        let total_bytes = manifest.size();
        let progress = ImagePull { source, host: host.clone(), received_bytes: total_bytes, total_bytes };
        let progress = self.puller.pulls.begin(tenant.clone(), progress);
        while let ImageAnswer::Missing(blobs) = cache.ask(prepare()).await?
            && !blobs.is_empty()
        {
            progress.lock().received_bytes =
                blobs.iter().fold(total_bytes, |rest, blob| rest.saturating_sub(blob.size));
            for blob in blobs {
                let count = |chunk: &Bytes| progress.lock().received_bytes += chunk.len() as u64;
                let contents = self.open_blob(&blob, host).await?.inspect_ok(count);
                cache.put(tenant.clone(), blob, contents).await?;
            }
        }
        Ok(())
    }

    /// An image that is already known comes from another host if possible. Its registry may be gone, or need
    /// credentials that this call lacks.
    async fn open_blob(
        &mut self,
        blob: &Blob,
        destination: &Name,
    ) -> anyhow::Result<BoxStream<'static, io::Result<Bytes>>> {
        let hosts = self.puller.hosts;
        let mut peers = if self.registry.is_none() {
            Vec::from_iter(hosts.watchers.with_role(Role::Host))
        } else {
            Vec::new()
        };
        peers.retain(|(peer, stream)| peer != destination && stream.is_ready());
        for (peer, _) in peers {
            let get = async {
                HostCache::open(&hosts.clients, &peer)
                    .await?
                    .get(self.image.tenant.clone(), blob.clone())
                    .await
            };
            if let Ok(contents) = get.await {
                return Ok(contents.boxed());
            }
        }
        let registry = match (self.registry.take(), self.image.source.parse()?) {
            (Some(registry), _) => registry,
            (None, Source::Registry(repository)) => self.puller.registry(repository)?,
            (None, Source::Local(_)) => anyhow::bail!("no host that is up has it; add it again"),
        };
        let body = self.registry.insert(registry).blob(&blob.digest).await?;
        Ok(body.into_data_stream().map_err(io::Error::other).boxed())
    }
}

fn failure(source: &str, error: anyhow::Error) -> Error {
    let message = format!("cannot get the image {source}: {}", printable(&format!("{error:#}")));
    match error.downcast_ref() {
        _ if error.is::<PrivateAddress>() => Error::Forbidden(message),
        Some(Refusal::DiskFull(_)) => Refusal::DiskFull(message).into(),
        Some(refusal @ (Refusal::HostUnavailable | Refusal::Timeout)) => refusal.clone().into(),
        _ => Error::PullFailed(message),
    }
}
