//! Creates the state folder, in which each role can read only its own subfolder, and takes the locks in it.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use porthole_config::settings::Settings;
use porthole_runtime::users::is_rootless;
use porthole_runtime::{StateDir, users};
use porthole_wire::Role;
use rustix::fs::{Access, Mode};

use super::rootless;

const RETRY_TIMEOUT: Duration = Duration::from_secs(2);
const STICKY: u32 = 0o1000;

/// Creates any missing parts of the state folder, sets their owners, and makes the folder the working directory.
pub(crate) fn prepare(root: &Path, settings: &Settings) -> Result<StateDir> {
    let prepare = || {
        rustix::process::umask(Mode::from_raw_mode(0o022));
        match fs::create_dir_all(root).and_then(|()| Ok(rustix::fs::access(root, Access::WRITE_OK)?)) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("this user cannot write to it; use sudo, or set PORTHOLE_DIR to a writable folder")
            }
            created => created?,
        }
        rustix::process::umask(Mode::from_raw_mode(0o077));
        let state = StateDir::new(root.canonicalize()?);
        enter(&state)?;

        let folder = fs::metadata(".")?;
        let mode = folder.mode();
        ensure!(mode & STICKY == 0, "it is a shared folder; name a subfolder that only Porthole uses");
        if folder.uid() != 0 {
            ensure!(
                fs::read_dir(".")?.next().is_none(),
                "it belongs to user {}, who could replace the programs in it; name an empty folder, or a folder that root owns",
                folder.uid()
            );
            lchown(".", Some(0), Some(0))?;
        }
        // Roles need to traverse the folder, and only root may replace its entries.
        fs::set_permissions(".", Permissions::from_mode(mode & !0o022 | 0o011))?;

        ensure!(settings.cluster.is_none() || !is_rootless(), "a machine in a cluster must run as root");
        let uids = settings.host.first_uid;
        create_owned(StateDir::SOCKETS, 0, users::shared_gid(uids), 0o710)?;
        for role in Role::ALL.into_iter().filter(|role| *role != Role::Tunnel || settings.cluster.is_some()) {
            create_owned(role.name(), users::role_uid(role, uids), users::role_uid(role, uids), 0o700)?;
        }
        anyhow::Ok(state)
    };
    prepare().with_context(|| format!("cannot use {} as the state folder", root.display()))
}

/// Makes the state folder the working directory. Without root, first enters the rootless user namespace.
pub(super) fn enter(state: &StateDir) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        require_owner(state)?;
        rootless::join(state.root())?;
    }
    Ok(std::env::set_current_dir(state.root())?)
}

pub(super) fn require_owner(state: &StateDir) -> Result<()> {
    let (root, owner) = (state.root().display(), fs::metadata(state.root())?.uid());
    ensure!(
        owner == rustix::process::geteuid().as_raw(),
        "{root} belongs to user {owner}; run this as that user, or set PORTHOLE_DIR to a folder of your own"
    );
    Ok(())
}

fn create_owned(folder: &str, uid: u32, gid: u32, mode: u32) -> Result<()> {
    fs::create_dir_all(folder)?;
    ensure!(fs::symlink_metadata(folder)?.is_dir(), "`{folder}` in it is a link");
    // After a restore or a change of `first_uid`, the files belong to another user.
    for entry in fs::read_dir(folder)?.filter(|_| uid != 0) {
        let entry = entry?;
        if entry.metadata().is_ok_and(|file| file.uid() != uid && file.nlink() == 1) {
            lchown(entry.path(), Some(uid), Some(gid))?;
        }
    }
    lchown(folder, Some(uid), Some(gid))?;
    Ok(fs::set_permissions(folder, Permissions::from_mode(mode))?)
}

/// Takes an exclusive file lock, which is released when the returned file is closed.
pub(super) fn lock(name: &str) -> Result<File> {
    let file = File::create(lock_path(name))?;
    match retry_briefly(ErrorKind::WouldBlock, || Ok(file.try_lock()?)) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("`porthole {name}` is already running in this state folder")
        }
        locked => Ok(locked.map(|()| file)?),
    }
}

pub(super) fn is_locked(name: &str) -> bool {
    File::open(lock_path(name)).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

/// Whether `porthole up` runs in a state folder that this user can read.
pub(crate) fn is_up(state: &StateDir) -> bool {
    File::open(state.root().join(lock_path("up"))).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

fn lock_path(name: &str) -> PathBuf {
    Path::new(StateDir::SOCKETS).join(format!("{name}.lock"))
}

/// Retries `attempt` while it fails with `transient`. A process that has just been killed holds its locks and
/// ports for a moment.
pub(super) fn retry_briefly<T>(
    transient: ErrorKind,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(error) if error.kind() == transient && started.elapsed() < RETRY_TIMEOUT => {
                std::thread::sleep(RETRY_TIMEOUT / 200)
            }
            result => return result,
        }
    }
}
