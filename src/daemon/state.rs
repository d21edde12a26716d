//! Lays out the state folder, so that each role can read its own part and no other.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use porthole_config::settings::Settings;
use porthole_wire::{Role, StateDir};
use rustix::fs::Mode;

use super::privilege;

const STICKY: u32 = 0o1000;

/// Makes what is missing of a state folder, and makes it the working directory.
pub(crate) fn enter(root: &Path, settings: &Settings) -> Result<StateDir> {
    privilege::require_root()?;
    let prepare = || {
        rustix::process::umask(Mode::from_raw_mode(0o022));
        fs::create_dir_all(root)?;
        rustix::process::umask(Mode::from_raw_mode(0o077));
        let state = StateDir::new(root.canonicalize()?);
        std::env::set_current_dir(state.root())?;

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

        let uids = settings.host.first_uid;
        own(StateDir::SOCKETS, 0, Role::shared_gid(uids), 0o710)?;
        for role in Role::ALL {
            own(role.name(), role.uid(uids), role.uid(uids), 0o700)?;
        }
        anyhow::Ok(state)
    };
    prepare().with_context(|| format!("cannot use {} as the state folder", root.display()))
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
    let file = File::create(Path::new(StateDir::SOCKETS).join(format!("{name}.lock")))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!("`porthole {name}` is already running in this state folder"),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}
