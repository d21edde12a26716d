//! The files that a VM boots from.
//!
//! A VMM may use the files in its folder, but not the folder's entries: root must never follow a link that
//! it has planted. A file that several sandboxes have, as hard links, is one that none can write.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use porthole_wire::host::Refusal;
use tokio::process::Command;

use super::initramfs;
use crate::guest::Guest;
use crate::memory::Promise;

pub(crate) const KERNEL: &str = "kernel";
pub(crate) const INITRAMFS: &str = "initramfs";
const MODULES: &str = "modules";

/// What is left free for the store, and for the VMs that are running.
const RESERVED_BYTES: u64 = 64 << 20;

pub(crate) async fn copy_kernel(image: &Path, folder: &Path) -> Result<()> {
    remove_kernel(folder);
    copy(&image.join(KERNEL), &folder.join(KERNEL)).await?;
    if image.join(MODULES).exists() {
        copy(&image.join(MODULES), &folder.join(MODULES)).await?;
    }
    make_read_only(&folder.join(KERNEL))
}

pub(crate) fn link_kernel(from: &Path, to: &Path) -> Result<()> {
    remove_kernel(to);
    fs::hard_link(from.join(KERNEL), to.join(KERNEL))?;
    fs::create_dir(to.join(MODULES))?;
    for module in fs::read_dir(from.join(MODULES)).into_iter().flatten() {
        let module = module?;
        fs::hard_link(module.path(), to.join(MODULES).join(module.file_name()))?;
    }
    Ok(())
}

fn remove_kernel(folder: &Path) {
    let _ = (fs::remove_file(folder.join(KERNEL)), fs::remove_dir_all(folder.join(MODULES)));
}

/// Writes the initramfs if there is none, and lets the VMM into the folder.
pub(crate) fn open_to_vmm(guest: &Guest) -> Result<()> {
    let initramfs = guest.folder.join(INITRAMFS);
    if !initramfs.exists() {
        let archive = initramfs::build(&guest.folder.join(MODULES))?;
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

/// Who can read it depends on the folder alone.
pub(crate) fn make_read_only(file: &Path) -> Result<()> {
    Ok(fs::set_permissions(file, Permissions::from_mode(0o444))?)
}

/// Until the result is dropped, others that are about to write count these bytes as taken.
pub(crate) fn reserve_space(guest: &Guest, bytes: u64) -> Result<Promise> {
    let disk = rustix::fs::statvfs(&guest.folder)?;
    let free = (disk.f_bavail * disk.f_frsize).saturating_sub(RESERVED_BYTES);
    guest.site.disk.promise(bytes.max(1), free).map_err(|spare| {
        let (needed, spare) = (bytes.div_ceil(1 << 20).max(1), spare >> 20);
        Refusal::DiskFull(format!(
            "the host's disk is too full: this may take {needed} MiB, and {spare} MiB can be spared"
        ))
        .into()
    })
}

/// `cp` shares blocks where the file system can, and keeps holes where it cannot.
pub(crate) async fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut cp = Command::new("cp");
    let output = cp
        .args(["-rLT", "--reflink=auto", "--"])
        .arg(from)
        .arg(to)
        .output()
        .await
        .context("cannot run cp")?;
    ensure!(
        output.status.success(),
        "cannot copy the image: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

/// For a file or a folder.
pub(crate) async fn sync(path: &Path) -> Result<()> {
    Ok(tokio::fs::File::open(path).await?.sync_all().await?)
}
