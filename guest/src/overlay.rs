//! Builds a VM's root from an OCI image: an overlay of the VM's own disk on the image's read-only disk.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::lchown;
use std::path::Path;

use porthole_helper_protocol::image_disk::{OWNERS, ROOTFS};
use rustix::mount::{MountFlags, mount};

const IMAGE: &str = "/image";
/// Exists once the image's owners have been set.
const HAS_OWNERS: &str = "has-owners";

/// Mounts the overlay at `root`. `disk` is where the VM's own disk is mounted.
pub(crate) fn mount_root(image_device: &Path, disk: &Path, root: &Path) -> io::Result<()> {
    let (upper, work) = (disk.join("upper"), disk.join("work"));
    [Path::new(IMAGE), &upper, &work, root].into_iter().try_for_each(fs::create_dir_all)?;
    mount(image_device, IMAGE, "ext4", MountFlags::RDONLY, None)?;
    // With these two, renaming an image's folder works, and changing a file's owner does not copy its data.
    let options = format!(
        "lowerdir={IMAGE}/{ROOTFS},upperdir={},workdir={},redirect_dir=on,metacopy=on",
        upper.display(),
        work.display()
    );
    mount("overlay", root, "overlay", MountFlags::NOATIME, &*std::ffi::CString::new(options)?).map_err(
        |error| io::Error::other(format!("the kernel or its `modules` must have overlayfs: {error}")),
    )?;
    if !disk.join(HAS_OWNERS).exists() {
        set_owners(root)?;
        File::create(disk.join(HAS_OWNERS))?;
    }
    Ok(())
}

/// A host without root cannot give an image's files their owners, and lists the owners instead.
fn set_owners(root: &Path) -> io::Result<()> {
    for record in BufReader::new(File::open(Path::new(IMAGE).join(OWNERS))?).split(0) {
        let record = record?;
        let number = |field: &[u8]| str::from_utf8(field).ok()?.parse().ok();
        if let [uid, gid, path] = Vec::from_iter(record.splitn(3, |byte| *byte == b' '))[..] {
            // A later layer may have deleted the file.
            let _ = lchown(root.join(OsStr::from_bytes(path)), number(uid), number(gid));
        }
    }
    Ok(())
}
