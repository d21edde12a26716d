//! The mounts of a `process` sandbox. Each is an idmapped mount where that is possible and enough, and is otherwise
//! served over FUSE.

use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use porthole_config::sandbox::Access;
use porthole_runtime::users::is_rootless;
use porthole_wire::helper::fuse;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};
use tokio::process::Command;
use tokio::task::spawn_blocking;

use super::bubblewrap::Bubblewrap;
use super::{home, id_maps};
use crate::drivers::guest::Guest;
use crate::drivers::mounts::Source;
use crate::error::{Context, Result};
use crate::resources::storage::run_program;

/// In a sandbox's folder. Each mount is attached in it, for bubblewrap to find.
const MOUNT_POINTS: &str = "mounts";

/// The guest's user that is to own the mounts' files, in the host's ids.
#[derive(Clone)]
pub(super) struct GuestOwner {
    pub(super) uid: u32,
    pub(super) gid: u32,
    /// All of the guest's ids.
    pub(super) range: Range<u32>,
}

/// Mounts each source at its target. Returns whether the guest can write to any of them directly.
pub(super) async fn add_all(
    bwrap: &mut Bubblewrap,
    guest: &Guest,
    mounts: impl Iterator<Item = (Source<'_>, PathBuf)>,
    owner: &GuestOwner,
) -> Result<bool> {
    let mut has_direct_writes = false;
    for (index, (source, target)) in mounts.enumerate() {
        let (mount, is_file) = (source.mount, source.is_file());
        let is_read_only = mount.access == Access::ReadOnly;
        let needs_idmap = mount.access != Access::Protected && !is_rootless();
        let idmapped = if needs_idmap { idmapped(&source, guest, owner).await.ok() } else { None };
        let can_be_served = source.metadata.is_file() || source.metadata.is_dir();
        let is_served = mount.access == Access::Protected
            || (needs_idmap && idmapped.is_none() && !is_read_only && can_be_served);
        has_direct_writes |= !is_served && !is_read_only;

        let tree = match idmapped {
            Some(tree) => tree,
            None if is_served => served(source, guest, index, owner).await?,
            None => {
                bwrap.bind_descriptor(source.file.into(), &target, is_read_only);
                continue;
            }
        };
        let point = guest
            .folder
            .join(MOUNT_POINTS)
            .join(format!("{index}-{}", if is_file { "file" } else { "folder" }));
        fs::create_dir_all(point.with_file_name(""))?;
        if is_file { File::create(&point).map(drop) } else { fs::create_dir_all(&point) }?;
        bwrap.attach(tree, &point)?;
        bwrap.bind(&point, &target, is_read_only);
    }
    Ok(has_direct_writes)
}

/// Before mounts were idmapped, a guest's files there got the sandbox's own uid. This gives them to the folder's owner,
/// at the first start of such a sandbox.
pub(super) async fn migrate_owners(guest: &Guest, sources: &[Source<'_>]) {
    let is_due = !is_rootless()
        && guest.folder.join(home::FOLDER).exists()
        && !guest.folder.join(MOUNT_POINTS).exists();
    for Source { mount, metadata, .. } in
        sources.iter().filter(|source| is_due && source.mount.access != Access::ReadOnly)
    {
        let mut chown = Command::new("chown");
        chown.args([
            "-RhP",
            &format!("--from=+{}", guest.uid),
            &format!("+{}:+{}", metadata.uid(), metadata.gid()),
            "--",
        ]);
        if let Err(error) = run_program(chown.arg(&mount.host)).await {
            tracing::warn!(sandbox = %guest.id, "cannot give the guest's files to the mount's owner: {error}");
        }
    }
}

/// Fails on a file system that has no idmapped mounts, such as NFS.
async fn idmapped(source: &Source<'_>, guest: &Guest, owner: &GuestOwner) -> Result<OwnedFd> {
    let uid_map = id_maps::mount_map(source.metadata.uid(), owner.uid, owner.range.clone());
    let gid_map = id_maps::mount_map(source.metadata.gid(), owner.gid, owner.range.clone());
    let (file, uid) = (source.file.try_clone()?, guest.uid);
    Ok(spawn_blocking(move || id_maps::idmapped(file, &id_maps::user_namespace(uid, &uid_map, &gid_map)?))
        .await??)
}

async fn served(source: Source<'_>, guest: &Guest, index: usize, owner: &GuestOwner) -> Result<OwnedFd> {
    let device = open_fuse()?;
    let context = rustix::mount::fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (option, value) in fuse::mount_options(device.as_raw_fd(), source.is_file()) {
        rustix::mount::fsconfig_set_string(&context, option, value)?;
    }
    rustix::mount::fsconfig_set_flag(&context, "allow_other")?;
    rustix::mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    let tree = rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
    source.serve(guest, index, device.into(), (owner.uid, owner.gid)).await.map(|()| tree)
}

pub(crate) fn open_fuse() -> Result<File> {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    device.context(
        "this mount needs /dev/fuse; provide it with: sudo modprobe fuse && sudo chmod 666 /dev/fuse",
    )
}
