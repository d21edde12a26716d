//! Serves one of control's connections to the image cache.

use std::fs;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use porthole_config::{Name, Size};
use porthole_images::local::LocalImage;
use porthole_images::manifest::{MAX_DOCUMENT_BYTES, Manifest};
use porthole_images::source::Source;
use porthole_runtime::{drain, json_lines};
use porthole_wire::host::Refusal;
use porthole_wire::images::{ArchivedImage, ImageAnswer, ImageId, ImageRequest, MAX_LINE_BYTES, Purpose};
use tokio::io::{AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::block_in_place;
use tokio_util::io::SyncIoBridge;

use super::pins::Pin;
use super::{ImageCache, archiving, collection};
use crate::archive::Archive;
use crate::error::{Context, Result, bail, ensure};

/// Returns control's end of a new connection. `has_vmm` tells whether this host can run VMs.
pub(crate) fn accept(
    cache: Arc<ImageCache>,
    archive: Result<Arc<Archive>, Refusal>,
    has_vmm: fn() -> bool,
    on_collected: impl Fn() + Send + Sync + 'static,
) -> Result<OwnedFd> {
    let (ours, theirs) = UnixStream::pair()?;
    let control = BufReader::new(ours);
    let session = Session {
        cache,
        archive,
        control,
        has_vmm,
        on_collected: Box::new(on_collected),
        opened_at: Instant::now(),
        pins: Vec::new(),
        preparing: None,
    };
    tokio::spawn(drain::as_work(session.serve()));
    Ok(theirs.into_std()?.into())
}

struct Session {
    cache: Arc<ImageCache>,
    archive: Result<Arc<Archive>, Refusal>,
    control: BufReader<UnixStream>,
    has_vmm: fn() -> bool,
    /// Called when unused images have been deleted.
    on_collected: Box<dyn Fn() + Send + Sync>,
    opened_at: Instant,
    pins: Vec<Pin>,
    /// Held while control sends the missing blobs.
    preparing: Option<OwnedMutexGuard<()>>,
}

impl Session {
    /// Returns when control closes the connection, or a request fails.
    async fn serve(mut self) -> Result<()> {
        loop {
            let request = json_lines::read(&mut self.control, MAX_LINE_BYTES).await?;
            match self.handle(request).await {
                Ok(Some(answer)) => self.answer(Ok(answer)).await?,
                Ok(None) => {}
                Err(error) => {
                    self.answer(Err(error.into())).await?;
                    // Control may still be sending a blob, and reads the answer only afterwards.
                    return Ok(tokio::io::copy(&mut self.control, &mut tokio::io::sink()).await.map(drop)?);
                }
            }
        }
    }

    async fn answer(&mut self, answer: Result<ImageAnswer, Refusal>) -> Result<()> {
        Ok(json_lines::write(&mut self.control, &answer).await?)
    }

    /// Returns `None` if it has answered already.
    async fn handle(&mut self, request: ImageRequest) -> Result<Option<ImageAnswer>> {
        let cache = Arc::clone(&self.cache);
        match request {
            ImageRequest::Prepare { tenant, manifest, purpose, max_size } => {
                return self.prepare(tenant, Manifest::parse(manifest)?, purpose, max_size).await.map(Some);
            }
            ImageRequest::Load { tenant, source, max_size } => {
                return block_in_place(|| self.load(tenant, &source, max_size)).map(Some);
            }
            ImageRequest::Get { tenant, blob } => {
                let file = tokio::fs::File::open(cache.blob(&tenant, &blob.digest)).await?;
                self.answer(Ok(ImageAnswer::Done)).await?;
                let mut contents = BufReader::with_capacity(256 * 1024, file.take(blob.size));
                return Ok(tokio::io::copy_buf(&mut contents, &mut self.control).await.map(|_| None)?);
            }
            ImageRequest::Put { tenant, blob } => {
                block_in_place(|| cache.store(&tenant, &blob, SyncIoBridge::new(&mut self.control)))?
            }
            ImageRequest::Upload(image) => {
                let (manifest, _) = self.pin(&image)?;
                let missing = cache.missing_blobs(&image.tenant, &manifest);
                if !missing.is_empty() {
                    return Ok(Some(ImageAnswer::Missing(missing)));
                }
                archiving::upload(&cache, &*self.archive.clone()?, &image, &manifest).await?
            }
            ImageRequest::Fetch(image) => {
                let (manifest, preparing) = self.pin(&image)?;
                // Many creations may ask at once, and only the first need download.
                let _turn = preparing.lock().await;
                if !cache.missing_blobs(&image.tenant, &manifest).is_empty() {
                    archiving::fetch(&cache, &*self.archive.clone()?, &image, &manifest).await?
                }
            }
            ImageRequest::Retain(wanted) => {
                block_in_place(|| {
                    collection::collect(&cache, &wanted.into_iter().collect(), self.opened_at)
                })?;
                (self.on_collected)()
            }
        }
        Ok(Some(ImageAnswer::Done))
    }

    /// Keeps the image's blobs for as long as this connection lasts. Returns its manifest, and the lock that is held while
    /// blobs are added.
    fn pin(&mut self, image: &ArchivedImage) -> Result<(Manifest, Arc<Mutex<()>>)> {
        let manifest = Manifest::parse(image.manifest.clone())?;
        let pin = self
            .cache
            .pins
            .pin(&ImageId { tenant: image.tenant.clone(), digest: manifest.digest.clone() }, &manifest);
        let preparing = Arc::clone(&pin.preparing);
        self.pins.push(pin);
        Ok((manifest, preparing))
    }

    async fn prepare(
        &mut self,
        tenant: Name,
        manifest: Manifest,
        purpose: Purpose,
        max_size: Size,
    ) -> Result<ImageAnswer> {
        let (cache, image) = (&self.cache, ImageId { tenant, digest: manifest.digest.clone() });
        let pin = cache.pins.pin(&image, &manifest);
        let preparing = match self.preparing.take() {
            Some(preparing) => preparing,
            None => Arc::clone(&pin.preparing).lock_owned().await,
        };
        self.pins.push(pin);
        if !cache.unpacked(&image).exists() {
            let missing = cache.missing_blobs(&image.tenant, &manifest);
            if !missing.is_empty() {
                cache.require_space(missing.iter().fold(0, |sum, blob| sum.saturating_add(blob.size)))?;
                self.preparing = Some(preparing);
                return Ok(ImageAnswer::Missing(missing));
            }
            cache.unpack(&image, &manifest, max_size).await?;
        }
        let needs_disk = purpose == Purpose::Vm || (purpose == Purpose::Any && (self.has_vmm)());
        if needs_disk && cache.disk_of(&image).is_err() {
            cache.build_disk(&image).await?;
        }
        Ok(ImageAnswer::Missing(Vec::new()))
    }

    fn load(&mut self, tenant: Name, source: &str, max_size: Size) -> Result<ImageAnswer> {
        let Ok(Source::Local(source)) = source.parse() else { bail!("it is not on the host's disk") };
        let (cache, scratch) = (&self.cache, self.cache.scratch()?);
        let image = LocalImage::open(&source, scratch.path(), max_size.0)?;
        let manifest = &image.manifest;
        ensure!(manifest.size() <= max_size.0, "it has more than {max_size}, which is [images] max_size");
        self.pins.push(
            cache.pins.pin(&ImageId { tenant: tenant.clone(), digest: manifest.digest.clone() }, manifest),
        );
        for blob in cache.missing_blobs(&tenant, manifest) {
            cache.store(&tenant, &blob, image.open_blob(&blob.digest)?)?;
        }
        let (config, mut configuration) =
            (fs::File::open(cache.blob(&tenant, &manifest.config.digest))?, String::new());
        config
            .take(MAX_DOCUMENT_BYTES)
            .read_to_string(&mut configuration)
            .context("cannot read its configuration")?;
        Ok(ImageAnswer::Loaded { manifest: manifest.text.clone(), configuration })
    }
}
