//! Boots a VM: loads kernel modules, switches from the initramfs to the root disk, and mounts the standard file
//! systems.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::{Duration, Instant};

use porthole_helper_protocol::image_disk;
use rustix::ioctl::{Getter, Opcode, Setter, ioctl, opcode};
use rustix::mount::{MountFlags, mount};

use crate::{network, overlay};

const DISKS: [&str; 2] = ["/dev/vda", "/dev/vdb"];
const OWN_DISK: &str = "/disk";
const OVERLAY: &str = "/overlay";

/// (type, mount point, options)
type Filesystem = (&'static str, &'static str, &'static std::ffi::CStr);

const FILESYSTEMS: [Filesystem; 5] = [
    ("devtmpfs", "/dev", c""),
    ("devpts", "/dev/pts", c"ptmxmode=666"),
    ("tmpfs", "/dev/shm", c"mode=1777"),
    ("proc", "/proc", c""),
    ("sysfs", "/sys", c""),
];
const SCRATCH: &[Filesystem] = &[("tmpfs", "/run", c"mode=755"), ("tmpfs", "/tmp", c"mode=1777")];
/// OCI images keep files in /run and /tmp, which must not be covered.
const SCRATCH_OF_OCI_IMAGE: &[Filesystem] = &[("tmpfs", "/run/porthole", c"mode=755")];

pub(crate) fn bring_up() -> io::Result<()> {
    mount_filesystem(FILESYSTEMS[0])?;
    load_modules()?;
    let has_oci_image = Path::new("/").join(image_disk::MARKER).exists();
    switch_root(has_oci_image)
        .map_err(|error| io::Error::other(format!("cannot mount the root disk: {error}")))?;
    let scratch = if has_oci_image { SCRATCH_OF_OCI_IMAGE } else { SCRATCH };
    FILESYSTEMS.iter().chain(scratch).copied().try_for_each(mount_filesystem)?;
    for (link, target) in [("fd", "fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")] {
        symlink(format!("/proc/self/{target}"), format!("/dev/{link}"))?;
    }
    fs::create_dir_all("/root")?;
    // Some OCI images have no /tmp.
    if fs::create_dir("/tmp").is_ok() {
        rustix::fs::chmod("/tmp", rustix::fs::Mode::from_raw_mode(0o1777))?;
    }
    network::configure().map_err(|error| io::Error::other(format!("cannot configure eth0: {error}")))
}

/// Grows the file system of the VM's own disk to fill the disk, which may have been enlarged. Errors are ignored, since the file system
/// is usable at its old size.
#[allow(unsafe_code)]
fn grow(device: &Path) {
    const RESIZE: Opcode = opcode::write::<u64>(b'f', 16);
    let grow = || {
        let (root, bytes) = (File::open(OWN_DISK)?, File::open(device)?.seek(SeekFrom::End(0))?);
        let blocks = bytes / rustix::fs::fstatvfs(&root)?.f_bsize.max(1);
        // SAFETY: EXT4_IOC_RESIZE_FS reads one `u64`.
        io::Result::Ok(unsafe { ioctl(&root, Setter::<RESIZE, u64>::new(blocks)) }?)
    };
    let _ = grow();
}

fn mount_filesystem((kind, mount_point, options): Filesystem) -> io::Result<()> {
    fs::create_dir_all(mount_point)?;
    Ok(mount(kind, mount_point, kind, MountFlags::NOSUID, options)?)
}

/// Loads the initramfs's kernel modules, in the order of their file names.
fn load_modules() -> io::Result<()> {
    let mut modules =
        fs::read_dir("/modules")?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    modules.iter().try_for_each(|module| {
        rustix::system::finit_module(File::open(module)?, c"", 0)
            .map_err(|error| io::Error::other(format!("cannot load {}: {error}", module.display())))
    })
}

fn switch_root(has_oci_image: bool) -> io::Result<()> {
    let mut disks = Vec::from_iter(DISKS[..1 + usize::from(has_oci_image)].iter().map(Path::new));
    let deadline = Instant::now() + Duration::from_secs(10);
    while !disks.iter().all(|disk| disk.exists()) {
        if Instant::now() > deadline {
            return Err(io::Error::other(
                "there is no disk; the image's kernel or its `modules` must have virtio-blk",
            ));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    // VMMs number the disks in different orders.
    disks.sort_by_key(|disk| is_read_only(disk));
    fs::create_dir(OWN_DISK)?;
    mount(disks[0], OWN_DISK, "ext4", MountFlags::NOATIME, None)
        .map_err(|error| io::Error::other(format!("it is not ext4: {error}")))?;
    grow(disks[0]);
    if let Some(image) = disks.get(1) {
        overlay::mount_root(image, Path::new(OWN_DISK), Path::new(OVERLAY))?;
    }
    std::env::set_current_dir(if has_oci_image { OVERLAY } else { OWN_DISK })?;
    rustix::mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    std::env::set_current_dir("/")
}

#[allow(unsafe_code)]
fn is_read_only(disk: &Path) -> bool {
    const BLKROGET: Opcode = opcode::none(0x12, 94);
    // SAFETY: BLKROGET writes one `int`.
    File::open(disk).is_ok_and(|disk| unsafe { ioctl(&disk, Getter::<BLKROGET, i32>::new()) } == Ok(1))
}
