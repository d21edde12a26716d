//! The host's cache of OCI images.
//!
//! Each tenant has a folder with `blobs/DIGEST` and `unpacked/DIGEST`. Blobs are kept, so that another image with the
//! same layers, or another host, need not download them. Everything appears by a rename, once it is complete.

mod archiving;
mod collection;
mod pins;
pub(crate) mod server;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{self, SHA256};
use porthole_config::{Digest, Name, Size};
use porthole_images::layers::{self, Usage};
use porthole_images::manifest::Manifest;
use porthole_wire::helper::image_disk::{OWNERS, ROOTFS};
use porthole_wire::host::Refusal;
use porthole_wire::images::{Blob, ImageId};
use tempfile::TempDir;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use self::pins::Pins;
use crate::error::{Context, Result, ensure};
use crate::resources::{ext4, storage};

const BLOBS: &str = "blobs";
const UNPACKED: &str = "unpacked";
/// Holds what is being written or deleted. No tenant has this name.
const SCRATCH: &str = "_scratch";

/// The entries of an unpacked image. The tree is what a VM's disk holds.
const TREE: &str = "tree";
const DISK: &str = "disk.img";
const USAGE: &str = "usage.json";
/// Each `process` sandbox has a hard link to this file, so its link count tells whether the image is in use.
const MANIFEST: &str = "manifest.json";
/// That link's name in the sandbox's folder.
const LINK: &str = "image-manifest.json";

const DISK_HEADROOM: u64 = 256 << 20;
const MAX_UNPACKS_AT_ONCE: usize = 2;

pub(crate) struct ImageCache {
    folder: PathBuf,
    pins: Pins,
    unpacks: Semaphore,
}

impl ImageCache {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self { folder, pins: Pins::default(), unpacks: Semaphore::new(MAX_UNPACKS_AT_ONCE) }
    }

    /// Deletes what an earlier host process left unfinished.
    pub(crate) async fn clear_scratch(&self) -> io::Result<()> {
        storage::remove_folder(&self.folder.join(SCRATCH)).await
    }

    /// The image's root folder. The image is kept for as long as the sandbox's folder exists.
    pub(crate) fn root_for(&self, image: &ImageId, sandbox: &Path) -> Result<PathBuf> {
        let unpacked = self.unpacked(image);
        ensure!(unpacked.exists(), "{}", missing(image));
        if !sandbox.join(LINK).exists() {
            fs::hard_link(unpacked.join(MANIFEST), sandbox.join(LINK))?;
        }
        Ok(unpacked.join(TREE).join(ROOTFS))
    }

    /// The image's read-only disk, to which a VM makes a hard link.
    pub(crate) fn disk_of(&self, image: &ImageId) -> Result<PathBuf> {
        Some(self.unpacked(image).join(DISK)).filter(|disk| disk.exists()).with_context(|| missing(image))
    }

    fn unpacked(&self, ImageId { tenant, digest }: &ImageId) -> PathBuf {
        self.folder.join(tenant.as_str()).join(UNPACKED).join(digest.hex())
    }

    fn blob(&self, tenant: &Name, digest: &Digest) -> PathBuf {
        self.folder.join(tenant.as_str()).join(BLOBS).join(digest.hex())
    }

    /// A folder that does not outlive this host process.
    pub(crate) fn scratch(&self) -> io::Result<TempDir> {
        fs::create_dir_all(self.folder.join(SCRATCH))?;
        TempDir::new_in(self.folder.join(SCRATCH))
    }

    fn missing_blobs(&self, tenant: &Name, manifest: &Manifest) -> Vec<Blob> {
        let mut missing = Vec::new();
        for blob in manifest.blobs() {
            if !self.blob(tenant, &blob.digest).exists() && !missing.contains(blob) {
                missing.push(blob.clone());
            }
        }
        missing
    }

    fn require_space(&self, bytes: u64) -> Result<()> {
        fs::create_dir_all(&self.folder)?;
        if storage::free_space(&self.folder)? < bytes.saturating_add(DISK_HEADROOM) {
            return Err(Refusal::DiskFull(format!(
                "the host's disk is too full for {} MiB more",
                bytes.div_ceil(1 << 20)
            ))
            .into());
        }
        Ok(())
    }

    /// Stores a blob if its contents match its digest. Blocks.
    fn store(&self, tenant: &Name, blob: &Blob, contents: impl Read) -> Result<()> {
        self.require_space(blob.size)?;
        let scratch = self.scratch()?;
        let (draft, mut hash) = (scratch.path().join(BLOBS), digest::Context::new(&SHA256));
        let (mut file, mut contents, mut chunk) =
            (File::create(&draft)?, contents.take(blob.size), vec![0; 256 * 1024]);
        while let length @ 1.. = contents.read(&mut chunk)? {
            hash.update(&chunk[..length]);
            file.write_all(&chunk[..length])?;
        }
        let is_intact = contents.limit() == 0 && Digest::from_sha256(hash.finish().as_ref()) == blob.digest;
        ensure!(is_intact, "the contents of {} do not match that digest", blob.digest);
        file.sync_all()?;
        Ok(publish(&draft, &self.blob(tenant, &blob.digest))?)
    }

    async fn unpack(&self, image: &ImageId, manifest: &Manifest, max_size: Size) -> Result<()> {
        let (_permit, scratch, unpacked) =
            (self.unpacks.acquire().await, self.scratch()?, self.unpacked(image));
        let open = |layer: &Blob| File::open(self.blob(&image.tenant, &layer.digest));
        let (layers, text) =
            (manifest.layers.iter().map(open).collect::<io::Result<_>>()?, manifest.text.clone());
        let unpack = move || {
            let draft = scratch.path().join(UNPACKED);
            let tree = draft.join(TREE);
            fs::create_dir_all(tree.join(ROOTFS))?;
            let usage =
                layers::unpack(layers, &tree.join(ROOTFS), File::create(tree.join(OWNERS))?, max_size)?;
            fs::write(draft.join(USAGE), serde_json::to_vec(&usage)?)?;
            fs::write(draft.join(MANIFEST), text)?;
            rustix::fs::syncfs(File::open(&draft)?)?;
            publish(&draft, &unpacked)
        };
        Ok(spawn_blocking(unpack).await??)
    }

    async fn build_disk(&self, image: &ImageId) -> Result<()> {
        let (_permit, scratch, unpacked) =
            (self.unpacks.acquire().await, self.scratch()?, self.unpacked(image));
        let Usage { bytes, entries } = serde_json::from_slice(&fs::read(unpacked.join(USAGE))?)?;
        let draft = scratch.path().join(DISK);
        self.require_space(bytes)?;
        ext4::pack(&unpacked.join(TREE), &draft, bytes, entries)
            .await
            .context("cannot make the image's disk")?;
        storage::sync(&draft).await?;
        Ok(publish(&draft, &unpacked.join(DISK))?)
    }
}

fn publish(draft: &Path, path: &Path) -> io::Result<()> {
    let folder = path.with_file_name("");
    fs::create_dir_all(&folder)?;
    fs::rename(draft, path)?;
    File::open(folder)?.sync_all()
}

fn missing(image: &ImageId) -> String {
    format!("this host does not have the image {}; delete the sandbox and create it again", image.digest)
}
