//! A VMM's working folder. The VMM owns it and may be compromised, so the host trusts nothing that it finds
//! there.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

use crate::drivers::guest::Guest;
use crate::drivers::vm::files;
use crate::error::{Context, Result, ensure};
use crate::resources::storage::{self, remove_folder};

/// The folder that is passed to Firecracker's jailer as `--chroot-base-dir`.
pub(super) const BASE: &str = "jail";
/// The jailer builds the jail at `BASE/PROGRAM/<VM id>/root`.
pub(super) const PROGRAM: &str = "firecracker";

pub(super) struct Jail(PathBuf);

/// An `O_PATH` handle to a socket in the jail.
pub(super) struct Socket(OwnedFd);

impl Jail {
    pub(super) fn of(guest: &Guest) -> Self {
        Self(guest.folder.join(BASE).join(PROGRAM).join(guest.id.as_str()).join("root"))
    }

    /// Creates the jail, with hard links to `files`. No VMM may be running, since it could tamper with the
    /// folder.
    pub(super) async fn build(guest: &Guest, files: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        let jail = Self::of(guest);
        remove_folder(&guest.folder.join(BASE)).await?;
        fs::create_dir_all(&jail.0)?;
        for file in files {
            fs::hard_link(&file, jail.0.join(file.file_name().unwrap_or_default()))
                .with_context(|| format!("cannot give the VMM {file:?}"))?;
        }
        chown(&jail.0, Some(guest.uid), Some(guest.uid))?;
        Ok(jail)
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    pub(super) fn socket(&self, name: &str) -> io::Result<Socket> {
        let (root, flags) = (File::open(&self.0)?, OFlags::PATH | OFlags::CLOEXEC);
        Ok(Socket(rustix::fs::openat2(root, name, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?))
    }

    pub(super) fn remove(&self, names: &[&str]) {
        names.iter().for_each(|name| drop(fs::remove_file(self.0.join(name))));
    }

    /// Moves files that the VMM wrote out of its reach, and only then validates them.
    pub(super) async fn extract(&self, names: &[&str], folder: &Path) -> Result<()> {
        for name in names {
            let path = folder.join(name);
            rustix::fs::renameat(CWD, self.0.join(name), CWD, &path)
                .with_context(|| format!("the VMM has written no `{name}`"))?;
            let found = fs::symlink_metadata(&path)?;
            ensure!(found.is_file() && found.nlink() == 1, "the VMM's `{name}` is no plain file");
            chown(&path, Some(0), Some(0))?;
            files::make_read_only(&path)?;
            storage::sync(&path).await?;
        }
        Ok(())
    }
}

impl Socket {
    /// Valid while `self` is alive. It also fits the limit of 107 bytes on a socket's path.
    pub(super) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}
