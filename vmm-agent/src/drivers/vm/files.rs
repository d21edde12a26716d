//! The files that make up a VM, and their permissions.
//!
//! A VMM may open the files in its sandbox's folder but not change the folder's entries, so it cannot plant a
//! symlink for root to follow. A file that sandboxes share by hard link is read-only.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use super::initramfs;
use super::shape::SHAPE;
use crate::drivers::guest::Guest;
use crate::error::{Context, Result};
use crate::resources::storage::copy;

pub(crate) const KERNEL: &str = "kernel";
pub(crate) const INITRAMFS: &str = "initramfs";
/// The read-only disk of an OCI image.
pub(crate) const IMAGE_DISK: &str = "image";
pub(super) const MODULES: &str = "modules";
const PORTABLE_FILES: [&str; 6] = [KERNEL, INITRAMFS, IMAGE_DISK, SHAPE, "memory", "devices"];
const PORTABLE_FOLDERS: [&str; 2] = [MODULES, "saved"];

pub(crate) async fn copy_kernel(image: &Path, folder: &Path) -> Result<()> {
    remove_read_only(folder);
    copy(&image.join(KERNEL), &folder.join(KERNEL)).await?;
    if image.join(MODULES).exists() {
        copy(&image.join(MODULES), &folder.join(MODULES)).await?;
    }
    make_read_only(&folder.join(KERNEL))
}

/// Shares what no VM changes: the kernel, its modules, and an OCI image's disk.
pub(crate) fn link_read_only(from: &Path, to: &Path) -> Result<()> {
    remove_read_only(to);
    fs::hard_link(from.join(KERNEL), to.join(KERNEL))?;
    image_disk(from).into_iter().try_for_each(|disk| fs::hard_link(disk, to.join(IMAGE_DISK)))?;
    fs::create_dir(to.join(MODULES))?;
    for module in fs::read_dir(from.join(MODULES)).into_iter().flatten() {
        let module = module?;
        fs::hard_link(module.path(), to.join(MODULES).join(module.file_name()))?;
    }
    Ok(())
}

fn remove_read_only(folder: &Path) {
    let _ = (
        [KERNEL, IMAGE_DISK].map(|file| fs::remove_file(folder.join(file))),
        fs::remove_dir_all(folder.join(MODULES)),
    );
}

/// `None` unless the VM has an OCI image.
pub(crate) fn image_disk(folder: &Path) -> Option<PathBuf> {
    Some(folder.join(IMAGE_DISK)).filter(|disk| disk.exists())
}

/// Whether a path, relative to a sandbox's folder, names one of a VM's files. Only these files are migrated.
pub(crate) fn is_portable(name: &str) -> bool {
    let is_plain = |name: &str| !name.is_empty() && !name.starts_with('.') && !name.contains('/');
    let is_layer = |number: &str| number.parse::<u32>().is_ok();
    match name.split_once('/') {
        Some((folder, file)) => PORTABLE_FOLDERS.contains(&folder) && is_plain(file),
        None => PORTABLE_FILES.contains(&name) || name.strip_prefix("disk.").is_some_and(is_layer),
    }
}

/// Lists the VM's files in a sandbox's folder, with the total disk space that they use.
pub(crate) fn portable(folder: &Path) -> (Vec<String>, u64) {
    let inside = |prefix: String| {
        let entries = fs::read_dir(folder.join(&prefix)).into_iter().flatten().flatten();
        entries.filter_map(move |entry| {
            Some((format!("{prefix}{}", entry.file_name().to_str()?), entry.metadata().ok()?))
        })
    };
    let all =
        PORTABLE_FOLDERS.map(|inner| format!("{inner}/")).into_iter().chain([String::new()]).flat_map(inside);
    let found = Vec::from_iter(all.filter(|(name, metadata)| metadata.is_file() && is_portable(name)));
    let bytes = found.iter().map(|(_, metadata)| metadata.blocks() * 512).sum();
    (found.into_iter().map(|(name, _)| name).collect(), bytes)
}

/// Writes the initramfs if it is missing, and lets the VMM's user enter the sandbox's folder.
pub(crate) fn open_to_vmm(guest: &Guest) -> Result<()> {
    let initramfs = guest.folder.join(INITRAMFS);
    if !initramfs.exists() {
        let archive = initramfs::build(&guest.folder.join(MODULES), image_disk(&guest.folder).is_some())?;
        fs::write(&initramfs, archive).context("cannot write the initramfs")?;
    }
    make_read_only(&initramfs)?;
    chown(&guest.folder, None, Some(guest.uid))?;
    Ok(fs::set_permissions(&guest.folder, Permissions::from_mode(0o710))?)
}

pub(crate) fn make_writable(file: &Path, uid: u32) -> Result<()> {
    chown(file, None, Some(uid))?;
    Ok(fs::set_permissions(file, Permissions::from_mode(0o660))?)
}

/// Makes the file world-readable, so that the folder's permissions alone control access.
pub(crate) fn make_read_only(file: &Path) -> Result<()> {
    Ok(fs::set_permissions(file, Permissions::from_mode(0o444))?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_names_of_vm_files_are_portable() {
        for name in ["kernel", "disk.0", "disk.12", "modules/virtio.ko", "saved/state"] {
            assert!(super::is_portable(name), "{name}");
        }
        for name in [
            "",
            "record.json",
            "/kernel",
            "../kernel",
            "modules/..",
            "modules/../x",
            "modules/",
            "disk.x",
            "jail/a",
        ] {
            assert!(!super::is_portable(name), "{name}");
        }
    }
}
