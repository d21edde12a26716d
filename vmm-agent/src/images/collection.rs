//! Deletes the images and blobs that nothing uses.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use porthole_config::{Digest, Name};
use porthole_images::manifest::Manifest;
use porthole_wire::images::ImageId;

use super::{BLOBS, ImageCache, MANIFEST, UNPACKED};
use crate::error::Result;

/// Control made its list of `wanted` images after `start`, so the list has every image that was complete by then.
/// Blocks.
pub(super) fn collect(cache: &ImageCache, wanted: &HashSet<ImageId>, start: Instant) -> Result<()> {
    // Dropping the trash does the slow deleting, after the pins have been unlocked.
    let (trash, mut count) = (cache.scratch()?, 0);
    let mut discard = |path: PathBuf| {
        count += 1;
        fs::rename(path, trash.path().join(count.to_string()))
    };
    let pinned = cache.pins.since(start);
    for (tenant, folder) in entries(&cache.folder, |name| name.parse::<Name>().ok()) {
        let of_tenant = pinned.iter().filter(|(image, _)| image.tenant == tenant);
        let mut needed = HashSet::<_>::from_iter(of_tenant.flat_map(|(_, pinned)| pinned.blobs.clone()));
        for (digest, unpacked) in entries(&folder.join(UNPACKED), Digest::from_hex) {
            let (image, manifest) = (ImageId { tenant: tenant.clone(), digest }, unpacked.join(MANIFEST));
            if wanted.contains(&image) || pinned.contains_key(&image) || manifest.metadata()?.nlink() > 1 {
                let manifest = Manifest::parse(fs::read_to_string(manifest)?)?;
                needed.extend(manifest.blobs().map(|blob| blob.digest.clone()));
            } else {
                discard(unpacked)?;
            }
        }
        let blobs = entries(&folder.join(BLOBS), Digest::from_hex).into_iter();
        blobs.filter(|(digest, _)| !needed.contains(digest)).try_for_each(|(_, blob)| discard(blob))?;
    }
    Ok(())
}

fn entries<T>(folder: &Path, parse: impl Fn(&str) -> Option<T>) -> Vec<(T, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((parse(entry.file_name().to_str()?)?, entry.path()))).collect()
}
