//! The root file system of a `process` sandbox with an image: an overlay of the sandbox's own disk on the unpacked
//! image, which all of its sandboxes share.
//!
//! The image and the guest both control what is in it, so the host touches it only from a thread whose root it is.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use porthole_config::sandbox::ALWAYS_RESERVED;
use porthole_guest::accounts::Account;
use porthole_images::chroot::{change_root, on_own_thread};
use porthole_runtime::users::is_rootless;
use porthole_wire::helper::Identity;
use rustix::fs::CWD;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags};
use tokio::task::spawn_blocking;

use super::bubblewrap::Bubblewrap;
use super::home::Home;
use super::id_maps::{self, CONTAINER_IDS};
use super::mounts::GuestOwner;
use crate::drivers::guest::Launch;
use crate::drivers::mounts::Source;
use crate::error::{Context, Result};
use crate::resources::mount_namespace::unshare_mounts;

/// The mount point in a sandbox's folder, first of the idmapped image and then of the overlay.
const MOUNT_POINT: &str = "root";
const MAX_ACCOUNTS_BYTES: u64 = 4 << 20;

pub(super) struct Root {
    pub(super) identity: Identity,
    pub(super) owner: GuestOwner,
    /// Where to mount each source. These paths exist, and have no symlink for bubblewrap to follow.
    pub(super) targets: Vec<PathBuf>,
}

pub(super) async fn set_up(
    bwrap: &mut Bubblewrap,
    Launch { guest, definition, .. }: Launch<'_>,
    home: Home,
    image: PathBuf,
    sources: &[Source<'_>],
) -> Result<Root> {
    let (point, uid, user) = (guest.folder.join(MOUNT_POINT), guest.uid, definition.spec.user.clone());
    let root_id = if is_rootless() { 0 } else { id_maps::container_root(uid) };
    let targets = Vec::from_iter(sources.iter().map(|source| (source.mount.guest.clone(), source.is_file())));
    fs::create_dir_all(&point)?;
    let own_point = point.clone();
    let build = move || {
        let map = format!("0 {root_id} {CONTAINER_IDS}");
        let namespace = (!is_rootless()).then(|| id_maps::user_namespace(uid, &map, &map)).transpose()?;
        on_own_thread(move || {
            let overlay =
                mount_overlay(&image, home, &own_point, namespace.as_ref(), root_id).map_err(|error| {
                    io::Error::other(format!(
                        "cannot mount it with overlayfs, which takes Linux 5.19: {error}"
                    ))
                })?;
            change_root(&overlay)?;
            Ok((namespace, overlay, make_mount_points(&targets, root_id)?, resolve(user.as_deref())?))
        })
    };
    let (namespace, overlay, targets, account) =
        spawn_blocking(build).await?.context("cannot use the image")?;

    bwrap.attach(overlay, &point)?;
    bwrap.bind(&point, Path::new("/"), false);
    // The helper enters its user namespace and drops what a container does not need, before any program runs.
    bwrap.args(["--cap-add", if is_rootless() { "ALL" } else { "CAP_SYS_ADMIN" }]);
    let owner = if is_rootless() {
        bwrap.args(["--unshare-user", "--uid", "0", "--gid", "0"]);
        GuestOwner { uid: 0, gid: 0, range: 0..1 }
    } else {
        GuestOwner {
            uid: root_id + account.uid,
            gid: root_id + account.gid,
            range: root_id..root_id + CONTAINER_IDS,
        }
    };
    Ok(Root {
        identity: Identity::Root { namespace: namespace.map(|namespace| bwrap.inherit(namespace)) },
        owner,
        targets,
    })
}

/// Returns a detached mount. The layers have to be attached somewhere, so this thread gets its own mount namespace.
fn mount_overlay(
    image: &Path,
    home: Home,
    point: &Path,
    namespace: Option<&OwnedFd>,
    root_id: u32,
) -> io::Result<OwnedFd> {
    let attach = |tree: &OwnedFd, point: &Path| {
        rustix::mount::move_mount(tree, c"", CWD, point, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
    };
    unshare_mounts()?;
    home.volume.iter().try_for_each(|volume| attach(&volume.mount, &home.folder))?;
    let lower = match namespace {
        Some(namespace) => {
            attach(&id_maps::idmapped(File::open(image)?, namespace)?, point).map(|()| point)?
        }
        None => image,
    };
    let (upper, work) = (home.folder.join("upper"), home.folder.join("work"));
    make_folder(&upper, 0o755, root_id).and_then(|()| fs::create_dir_all(&work))?;

    let context = rustix::mount::fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?;
    // By descriptor, since a path may be too long or hold a comma or a colon.
    let layers =
        [("lowerdir", File::open(lower)?), ("upperdir", File::open(upper)?), ("workdir", File::open(work)?)];
    for (option, folder) in &layers {
        rustix::mount::fsconfig_set_string(
            &context,
            *option,
            format!("/proc/self/fd/{}", folder.as_raw_fd()),
        )?;
    }
    match namespace {
        Some(_) => rustix::mount::fsconfig_set_string(&context, "redirect_dir", "on")?,
        None => rustix::mount::fsconfig_set_flag(&context, "userxattr")?,
    }
    rustix::mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// Each target is a path, and whether a file is mounted there. Returns the paths with their links resolved.
fn make_mount_points(targets: &[(PathBuf, bool)], root_id: u32) -> io::Result<Vec<PathBuf>> {
    for folder in ["/dev", "/proc", "/run", "/run/porthole"].map(Path::new) {
        if !folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            let _ = fs::remove_file(folder);
            make_folder(folder, 0o755, root_id)?;
        }
    }
    let _ = make_folder(Path::new("/tmp"), 0o1777, root_id);

    let make = |(target, is_file): &(PathBuf, bool)| {
        let folders = Vec::from_iter(target.ancestors().skip(usize::from(*is_file)));
        folders.into_iter().rev().try_for_each(|folder| make_folder(folder, 0o755, root_id))?;
        if *is_file && !target.exists() {
            File::create_new(target)?;
        }
        target.canonicalize()
    };
    let at = |target: &Path, reason: &dyn std::fmt::Display| {
        io::Error::other(format!("cannot mount at {target:?}: {reason}"))
    };
    let resolved = targets
        .iter()
        .map(|target| make(target).map_err(|error| at(&target.0, &error)))
        .collect::<io::Result<Vec<_>>>()?;
    for (index, path) in resolved.iter().enumerate() {
        let others = resolved.iter().take(index).map(PathBuf::as_path).chain(ALWAYS_RESERVED.map(Path::new));
        if let Some(other) =
            others.into_iter().find(|other| path.starts_with(other) || other.starts_with(path))
        {
            return Err(at(&targets[index].0, &format!("a link in the image makes it overlap {other:?}")));
        }
    }
    Ok(resolved)
}

/// Leaves an existing folder as it is.
fn make_folder(folder: &Path, mode: u32, owner: u32) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    fs::create_dir(folder)?;
    lchown(folder, Some(owner), Some(owner))
        .and_then(|()| fs::set_permissions(folder, Permissions::from_mode(mode)))
}

fn resolve(user: Option<&str>) -> io::Result<Account> {
    // Opening a pipe would block for ever.
    let read = |path: &str| {
        let (file, mut bytes) =
            (Path::new(path).is_file().then(|| File::open(path).ok()).flatten(), Vec::new());
        let _ = file.map(|file| file.take(MAX_ACCOUNTS_BYTES).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    };
    let account = Account::resolve(user.unwrap_or("0:0"), &read("/etc/passwd"), &read("/etc/group"))?;
    match account.uid.max(account.gid) < CONTAINER_IDS {
        true => Ok(account),
        false => Err(io::Error::other(format!(
            "a process sandbox has only the ids below {CONTAINER_IDS}; use a VM"
        ))),
    }
}
