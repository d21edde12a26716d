//! Boots a VM: loads kernel modules, switches from the initramfs to the root disk, and mounts the standard file
//! systems.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::ioctl::{Opcode, Setter, ioctl, opcode};
use rustix::mount::{MountFlags, mount};

use crate::network;

const ROOT_DISK: &str = "/dev/vda";

/// (type, mount point, options)
const FILESYSTEMS: [(&str, &str, &std::ffi::CStr); 7] = [
    ("devtmpfs", "/dev", c""),
    ("devpts", "/dev/pts", c"ptmxmode=666"),
    ("tmpfs", "/dev/shm", c"mode=1777"),
    ("proc", "/proc", c""),
    ("sysfs", "/sys", c""),
    ("tmpfs", "/run", c"mode=755"),
    ("tmpfs", "/tmp", c"mode=1777"),
];

pub(crate) fn bring_up() -> io::Result<()> {
    mount_filesystem(FILESYSTEMS[0])?;
    load_modules()?;
    switch_root()
        .map_err(|error| io::Error::other(format!("cannot mount the root disk as ext4: {error}")))?;
    FILESYSTEMS.into_iter().try_for_each(mount_filesystem)?;
    for (link, target) in [("fd", "fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")] {
        symlink(format!("/proc/self/{target}"), format!("/dev/{link}"))?;
    }
    grow_root();
    fs::create_dir_all("/root")?;
    network::configure().map_err(|error| io::Error::other(format!("cannot configure eth0: {error}")))
}

/// Grows the root file system to fill its disk, which may have been enlarged. Errors are ignored, since the file system
/// is usable at its old size.
#[allow(unsafe_code)]
fn grow_root() {
    const RESIZE: Opcode = opcode::write::<u64>(b'f', 16);
    let grow = || {
        let (root, bytes) = (File::open("/")?, File::open(ROOT_DISK)?.seek(SeekFrom::End(0))?);
        let blocks = bytes / rustix::fs::fstatvfs(&root)?.f_bsize.max(1);
        // SAFETY: EXT4_IOC_RESIZE_FS reads one `u64`.
        io::Result::Ok(unsafe { ioctl(&root, Setter::<RESIZE, u64>::new(blocks)) }?)
    };
    let _ = grow();
}

fn mount_filesystem((kind, mount_point, options): (&str, &str, &std::ffi::CStr)) -> io::Result<()> {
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

fn switch_root() -> io::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(10);
    while !Path::new(ROOT_DISK).exists() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
    if !Path::new(ROOT_DISK).exists() {
        return Err(io::Error::other(
            "there is no disk; the image's kernel or its `modules` must have virtio-blk",
        ));
    }
    fs::create_dir("/disk")?;
    mount(ROOT_DISK, "/disk", "ext4", MountFlags::NOATIME, None)?;
    std::env::set_current_dir("/disk")?;
    rustix::mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    std::env::set_current_dir("/")
}
