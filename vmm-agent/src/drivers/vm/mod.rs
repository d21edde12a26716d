//! What all VM drivers share: preparing a sandbox's folder from an image or a snapshot, and checking for devices.
//!
//! An image is a folder with `kernel`, `root.img` (ext4) and, if the kernel needs them, `modules/`. A VM with an OCI
//! image has that image as a second, read-only disk, and its own disk starts empty.

pub(super) mod disk;
pub(crate) mod files;
mod initramfs;
pub(crate) mod kvm;
mod qcow2;
pub(crate) mod shape;

use std::fs;
use std::path::{Path, PathBuf};

use porthole_config::Size;
use porthole_config::sandbox::{DEFAULT_OVERLAY_DISK, DEFAULT_VM_MEMORY, Driver};
use porthole_wire::helper::Trust;
use porthole_wire::watch::Definition;
use rustix::fs::Access;

use self::disk::Disk;
use self::shape::Shape;
use super::boot_snapshots::Key;
use super::guest::{Guest, Launch};
use crate::error::{Context, Result, ensure};

const TUN: &str = "/dev/net/tun";
const ROOT_DISK: &str = "root.img";
const ELF_VARIANT: &str = "elf";
/// Relative to the folder above this program's.
const BASE_IMAGE: &str = "share/porthole/image";

/// False until a VM's first start. Later starts need neither its image nor its snapshot.
pub(crate) fn has_disk(guest: &Guest) -> Result<bool> {
    Ok(Disk::in_folder(&guest.folder)?.exists())
}

/// Makes the next start a first start again.
pub(crate) fn remove_disk(guest: &Guest) -> Result<()> {
    let disk = Disk::in_folder(&guest.folder)?;
    Ok(disk.layers.iter().try_for_each(|layer| fs::remove_file(disk.path(*layer)))?)
}

/// `None` if the VM is always booted. A boot also reports what is wrong with an image.
pub(crate) fn boot_snapshot_key(guest: &Guest, definition: &Definition, trust: &Trust) -> Option<Key> {
    let image = image_folder(guest, definition).ok()?;
    let kernel = kernel_folder(&image, definition.spec.driver);
    Key::new(
        definition,
        &[kernel.join(files::KERNEL), kernel.join(files::MODULES), image.join(ROOT_DISK)],
        trust,
    )
}

pub(super) async fn prepare_boot(Launch { guest, definition, .. }: Launch<'_>) -> Result<()> {
    // Have the initramfs rebuilt, so that every boot gets this release's helper.
    let _ = fs::remove_file(guest.folder.join(files::INITRAMFS));
    let resources = definition.spec.resources;
    let disk = match has_disk(guest)? {
        true => Disk::in_folder(&guest.folder)?.size()?,
        false => create_disk(guest, definition).await?,
    };
    let round_up = |size: Option<Size>| size.map(|Size(bytes)| bytes.next_multiple_of(1 << 20));
    let shape = Shape {
        cpus: resources.cpus.unwrap_or(1),
        memory: round_up(resources.memory).unwrap_or(DEFAULT_VM_MEMORY),
        disk: round_up(resources.disk).unwrap_or(0).max(disk),
        uses_kvm: kvm::require_usable().is_ok(),
    };
    if shape.disk > disk {
        Disk::in_folder(&guest.folder)?.grow(guest.uid, shape.disk)?;
    }
    shape.save(&guest.folder)
}

/// The driver must still copy the snapshot's disk.
pub(super) fn prepare_clone(guest: &Guest, snapshot: &Path) -> Result<()> {
    let shape =
        Shape::load(snapshot).context("the snapshot that the sandbox is made from has been deleted")?;
    guest.reserve_disk(0)?;
    shape.save(&guest.folder)?;
    files::link_read_only(snapshot, &guest.folder)
}

/// Gives a new VM its kernel and disk, and returns the disk's size.
async fn create_disk(
    guest: &Guest,
    definition @ Definition { spec, oci_image, .. }: &Definition,
) -> Result<u64> {
    // A crash may have left an upper layer, which does not belong on the new disk.
    remove_disk(guest)?;
    let folder = image_folder(guest, definition)?;
    let require = |file: &str| {
        ensure!(
            folder.join(file).is_file(),
            "{folder:?} is no image: it has no `{file}`, or that is a broken link"
        );
        Ok(folder.join(file))
    };
    require(files::KERNEL)?;
    files::copy_kernel(&kernel_folder(&folder, spec.driver), &guest.folder).await?;
    let Some(image) = oci_image else {
        return Disk::copy_from(&require(ROOT_DISK)?, guest, spec.resources.disk).await;
    };
    fs::hard_link(guest.host.images.disk_of(image)?, guest.folder.join(files::IMAGE_DISK))?;
    Disk::create_empty(guest, spec.resources.disk.unwrap_or(DEFAULT_OVERLAY_DISK)).await
}

/// For an OCI image, only the folder's kernel is used.
fn image_folder(guest: &Guest, Definition { spec, oci_image, .. }: &Definition) -> Result<PathBuf> {
    let folder =
        if oci_image.is_some() { guest.host.kernel.clone() } else { spec.image.as_ref().map(PathBuf::from) };
    folder.map_or_else(base_image, Ok)
}

fn kernel_folder(image: &Path, driver: Driver) -> PathBuf {
    // Firecracker boots only an uncompressed kernel.
    let has_elf = driver == Driver::Firecracker && image.join(ELF_VARIANT).is_dir();
    image.join(if has_elf { ELF_VARIANT } else { "" })
}

/// The image that the package installs, for VMs that name none.
pub(crate) fn base_image() -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    let image = program.ancestors().nth(2).unwrap_or(Path::new("/")).join(BASE_IMAGE);
    ensure!(
        image.is_dir(),
        "there is no base image in {image:?}; install Porthole's package, or name the folder that `./dev image` builds: with --image, or for OCI images in [host] kernel"
    );
    Ok(image)
}

pub(crate) fn require_tun() -> Result<()> {
    ensure!(Path::new(TUN).exists(), "{TUN} is missing; load it with: sudo modprobe tun");
    rustix::fs::access(TUN, Access::READ_OK | Access::WRITE_OK)
        .with_context(|| format!("this user may not open {TUN}; allow it with: sudo chmod 666 {TUN}"))
}
