//! What all VM drivers share: preparing a sandbox's folder from an image or a snapshot, and checking for devices.
//!
//! An image is a folder with `kernel`, `root.img` (ext4) and, if the kernel needs them, `modules/`.

pub(super) mod disk;
pub(crate) mod files;
mod initramfs;
mod qcow2;
pub(super) mod shape;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use porthole_config::Size;
use porthole_config::sandbox::DEFAULT_VM_MEMORY;
use rustix::fs::Access;
use rustix::thread::Gid;

use self::disk::Disk;
use self::shape::Shape;
use super::guest::{Guest, Launch};
use crate::error::{Context, Result, ensure};

const TUN: &str = "/dev/net/tun";
const ROOT_DISK: &str = "root.img";

/// Prepares a sandbox's folder for a start. For a clone's first start it returns the snapshot's folder, and
/// the driver must copy the disk. Later starts need neither the image nor the snapshot.
pub(super) async fn prepare_folder(Launch { guest, definition, .. }: Launch<'_>) -> Result<Option<PathBuf>> {
    // Have the initramfs rebuilt, so that every boot gets this release's helper.
    let _ = fs::remove_file(guest.folder.join(files::INITRAMFS));
    let resources = definition.spec.resources;
    let disk = match (Disk::in_folder(&guest.folder)?.exists(), &definition.origin) {
        (true, _) => Disk::in_folder(&guest.folder)?.size()?,
        (false, Some(snapshot)) => {
            return prepare_clone(guest, guest.host.paths.snapshot(snapshot)).map(Some);
        }
        (false, None) => {
            let image = definition.spec.image.as_deref().context("the sandbox has no image")?;
            for file in [files::KERNEL, ROOT_DISK] {
                let exists = image.join(file).is_file();
                ensure!(exists, "{image:?} is no image: it has no `{file}`; `./dev image` builds one");
            }
            files::copy_kernel(image, &guest.folder).await?;
            Disk::copy_from(&image.join(ROOT_DISK), guest, resources.disk).await?
        }
    };
    let round_up = |size: Option<Size>| size.map(|Size(bytes)| bytes.next_multiple_of(1 << 20));
    let shape = Shape {
        cpus: resources.cpus.unwrap_or(1),
        memory: round_up(resources.memory).unwrap_or(DEFAULT_VM_MEMORY),
        disk: round_up(resources.disk).unwrap_or(0).max(disk),
    };
    if shape.disk > disk {
        Disk::in_folder(&guest.folder)?.grow(guest.uid, shape.disk)?;
    }
    shape.save(&guest.folder)?;
    Ok(None)
}

fn prepare_clone(guest: &Guest, snapshot: PathBuf) -> Result<PathBuf> {
    let shape =
        Shape::load(&snapshot).context("the snapshot that the sandbox is made from has been deleted")?;
    guest.reserve_disk(0)?;
    shape.save(&guest.folder)?;
    files::link_kernel(&snapshot, &guest.folder).map(|()| snapshot)
}

/// The group that grants access to /dev/kvm, or `None` if KVM is not usable.
pub(crate) fn kvm_group(cpuinfo: &str) -> Option<Gid> {
    let device = fs::metadata("/dev/kvm").ok()?;
    let has_extensions = cpuinfo.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
    (has_extensions && device.gid() != 0 && device.mode() & 0o060 == 0o060)
        .then(|| Gid::from_raw(device.gid()))
}

pub(crate) fn require_tun() -> Result<()> {
    ensure!(Path::new(TUN).exists(), "{TUN} is missing; load it with: sudo modprobe tun");
    rustix::fs::access(TUN, Access::READ_OK | Access::WRITE_OK)
        .with_context(|| format!("this user may not open {TUN}; allow it with: sudo chmod 666 {TUN}"))
}
