//! What the drivers of VMs share: the files that a VM boots from, and its shape.
//!
//! An image is a folder with `kernel`, `root.img` (ext4) and, if the kernel needs them, `modules/`.

pub(super) mod disk;
pub(crate) mod files;
mod initramfs;
mod qcow2;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use porthole_config::Size;
use porthole_config::sandbox::DEFAULT_VM_MEMORY;
use porthole_runtime::write_atomically;
use rustix::thread::Gid;
use serde::{Deserialize, Serialize};

use self::disk::Disk;
use super::Launch;
use crate::guest::Guest;
use crate::storage;

const ROOT_DISK: &str = "root.img";
const SHAPE: &str = "shape.json";

/// What a VM was booted with, and so what its saved state needs. Sizes are in bytes.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub(crate) cpus: u8,
    pub(crate) memory: u64,
    pub(crate) disk: u64,
}

impl Shape {
    pub(crate) fn load(folder: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(folder.join(SHAPE))?)?)
    }

    pub(crate) fn save(self, folder: &Path) -> Result<()> {
        Ok(write_atomically(&folder.join(SHAPE), &serde_json::to_vec(&self)?)?)
    }
}

/// Readies a sandbox's folder for a start. If that is to go on from a snapshot, it returns the snapshot's
/// folder, and the disk is left to the driver. After the first start, neither image nor snapshot is needed.
pub(super) async fn furnish(Launch { guest, definition, .. }: Launch<'_>) -> Result<Option<PathBuf>> {
    // Each boot gets the helper of the day.
    let _ = fs::remove_file(guest.folder.join(files::INITRAMFS));
    let resources = definition.spec.resources;
    let disk = match (Disk::in_folder(&guest.folder)?.exists(), &definition.origin) {
        (true, _) => Disk::in_folder(&guest.folder)?.size()?,
        (false, Some(snapshot)) => return inherit(guest, guest.site.folder_of_snapshot(snapshot)).map(Some),
        (false, None) => {
            let image = definition.spec.image.as_deref().context("the sandbox has no image")?;
            for file in [files::KERNEL, ROOT_DISK] {
                ensure!(
                    image.join(file).is_file(),
                    "{image:?} is no image: it has no `{file}`; `./dev image` builds one"
                );
            }
            files::copy_kernel(image, &guest.folder).await?;
            Disk::copy_from(&image.join(ROOT_DISK), guest, resources.disk).await?
        }
    };
    let whole = |size: Option<Size>| size.map(|Size(bytes)| bytes.next_multiple_of(1 << 20));
    let shape = Shape {
        cpus: resources.cpus.unwrap_or(1),
        memory: whole(resources.memory).unwrap_or(DEFAULT_VM_MEMORY),
        disk: whole(resources.disk).unwrap_or(0).max(disk),
    };
    if shape.disk > disk {
        Disk::in_folder(&guest.folder)?.grow(guest.uid, shape.disk)?;
    }
    shape.save(&guest.folder)?;
    Ok(None)
}

fn inherit(guest: &Guest, snapshot: PathBuf) -> Result<PathBuf> {
    let shape =
        Shape::load(&snapshot).context("the snapshot that the sandbox is made from has been deleted")?;
    storage::reserve_space(guest, 0)?;
    shape.save(&guest.folder)?;
    files::link_kernel(&snapshot, &guest.folder).map(|()| snapshot)
}

/// The group through which the sandbox's user can use KVM, where the CPU has it.
pub(crate) fn kvm_group(cpuinfo: &str) -> Option<Gid> {
    let device = fs::metadata("/dev/kvm").ok()?;
    let has_extensions = cpuinfo.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
    (has_extensions && device.gid() != 0 && device.mode() & 0o060 == 0o060)
        .then(|| Gid::from_raw(device.gid()))
}
