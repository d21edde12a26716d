//! Lays out the state folder, so that each role can read its own part and no other.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use porthole_config::settings::Settings;
use porthole_runtime::users::has_one_user;
use porthole_runtime::{StateDir, users};
use porthole_wire::Role;
use rustix::fs::{Access, Mode};

use super::rootless;

const TIMEOUT: Duration = Duration::from_secs(2);
const STICKY: u32 = 0o1000;

/// Makes what is missing of a state folder, and makes it the working directory.
pub(crate) fn enter(root: &Path, settings: &Settings) -> Result<StateDir> {
    let prepare = || {
        rustix::process::umask(Mode::from_raw_mode(0o022));
        fs::create_dir_all(root).and_then(|()| Ok(rustix::fs::access(root, Access::WRITE_OK)?)).map_err(
            |error| match error.kind() {
                ErrorKind::PermissionDenied => {
                    anyhow!("it is not this user's; use sudo, or set PORTHOLE_DIR to a folder that is")
                }
                _ => error.into(),
            },
        )?;
        rustix::process::umask(Mode::from_raw_mode(0o077));
        let state = StateDir::new(root.canonicalize()?);
        go_to(&state)?;

        let folder = fs::metadata(".")?;
        let mode = folder.mode();
        ensure!(mode & STICKY == 0, "it is a shared folder; name a folder of Porthole's own inside it");
        if folder.uid() != 0 {
            ensure!(
                fs::read_dir(".")?.next().is_none(),
                "it belongs to user {}, who could swap the programs in it; name an empty folder, or one of root's",
                folder.uid()
            );
            lchown(".", Some(0), Some(0))?;
        }
        // Roles must be able to pass through it, and nobody else to swap what is in it.
        fs::set_permissions(".", Permissions::from_mode(mode & !0o022 | 0o011))?;

        ensure!(settings.cluster.is_none() || !has_one_user(), "a machine of a cluster runs as root");
        let uids = settings.host.first_uid;
        own(StateDir::SOCKETS, 0, users::shared_gid(uids), 0o710)?;
        for role in Role::ALL.into_iter().filter(|role| *role != Role::Tunnel || settings.cluster.is_some()) {
            own(role.name(), users::role_uid(role, uids), users::role_uid(role, uids), 0o700)?;
        }
        anyhow::Ok(state)
    };
    prepare().with_context(|| format!("cannot use {} as the state folder", root.display()))
}

/// Makes this process root, if only of a namespace, and the state folder its working directory.
pub(super) fn go_to(state: &StateDir) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        require_own(state)?;
        rootless::join(state.root())?;
    }
    Ok(std::env::set_current_dir(state.root())?)
}

pub(super) fn require_own(state: &StateDir) -> Result<()> {
    let (root, owner) = (state.root().display(), fs::metadata(state.root())?.uid());
    ensure!(
        owner == rustix::process::geteuid().as_raw(),
        "{root} belongs to user {owner}; run this as that user, or set PORTHOLE_DIR to a folder of your own"
    );
    Ok(())
}

fn own(folder: &str, uid: u32, gid: u32, mode: u32) -> Result<()> {
    fs::create_dir_all(folder)?;
    ensure!(fs::symlink_metadata(folder)?.is_dir(), "`{folder}` in it is a link");
    // After a restore from a backup, or a change of `first_uid`, the files are someone else's.
    for entry in fs::read_dir(folder)?.filter(|_| uid != 0) {
        let entry = entry?;
        if entry.metadata().is_ok_and(|file| file.uid() != uid && file.nlink() == 1) {
            lchown(entry.path(), Some(uid), Some(gid))?;
        }
    }
    lchown(folder, Some(uid), Some(gid))?;
    Ok(fs::set_permissions(folder, Permissions::from_mode(mode))?)
}

/// Held for as long as the result is, and by one process at a time.
pub(super) fn lock(name: &str) -> Result<File> {
    let file = File::create(lock_path(name))?;
    match patiently(ErrorKind::WouldBlock, || Ok(file.try_lock()?)) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("`porthole {name}` is already running in this state folder")
        }
        locked => Ok(locked.map(|()| file)?),
    }
}

pub(super) fn is_locked(name: &str) -> bool {
    File::open(lock_path(name)).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

fn lock_path(name: &str) -> PathBuf {
    Path::new(StateDir::SOCKETS).join(format!("{name}.lock"))
}

/// For what a process that has just been killed still holds for a moment.
pub(super) fn patiently<T>(passing: ErrorKind, mut take: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let began = Instant::now();
    loop {
        match take() {
            Err(error) if error.kind() == passing && began.elapsed() < TIMEOUT => {
                std::thread::sleep(TIMEOUT / 200)
            }
            taken => return taken,
        }
    }
}
