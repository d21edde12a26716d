//! Copies an image's blobs to and from the archive.

use std::io::{self, Read};

use porthole_images::manifest::Manifest;
use porthole_wire::images::ArchivedImage;
use tokio::fs::File;
use tokio::io::{AsyncReadExt, BufReader};
use tokio::task::block_in_place;
use tokio_util::io::SyncIoBridge;

use super::ImageCache;
use crate::archive::{Archive, object_name};
use crate::error::Result;

const BUFFER_BYTES: usize = 256 << 10;

pub(super) async fn upload(
    cache: &ImageCache,
    archive: &Archive,
    image: &ArchivedImage,
    manifest: &Manifest,
) -> Result<()> {
    let paths =
        Vec::from_iter(manifest.blobs().map(|blob| (cache.blob(&image.tenant, &blob.digest), blob.size)));
    let write = |mut output| async move {
        for (path, size) in paths {
            let mut contents = BufReader::with_capacity(BUFFER_BYTES, File::open(path).await?.take(size));
            tokio::io::copy_buf(&mut contents, &mut output).await?;
        }
        Ok(output)
    };
    archive.put_encrypted(&object_name(&image.id, &image.id), &image.key, write).await
}

pub(super) async fn fetch(
    cache: &ImageCache,
    archive: &Archive,
    image: &ArchivedImage,
    manifest: &Manifest,
) -> Result<()> {
    let mut input =
        SyncIoBridge::new(archive.get_decrypted(&object_name(&image.id, &image.id), &image.key).await?);
    block_in_place(|| {
        manifest.blobs().try_for_each(|blob| match cache.blob(&image.tenant, &blob.digest).exists() {
            true => Ok(io::copy(&mut (&mut input).take(blob.size), &mut io::sink()).map(drop)?),
            false => cache.store(&image.tenant, blob, &mut input),
        })
    })
}
