//! Builds bubblewrap's command line, with the descriptors and detached mounts that it refers to.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{CWD, MemfdFlags};
use rustix::mount::{MoveMountFlags, UnmountFlags};
use tokio::process::Command;

use crate::error::Result;
use crate::resources::mount_namespace::unshare_mounts;
use crate::resources::programs::BUBBLEWRAP;

const SCRATCH_BYTES: &str = "1073741824";

pub(super) struct Bubblewrap {
    command: Command,
    descriptors: Vec<OwnedFd>,
    /// Detached mounts, and where to attach them in bubblewrap's own mount namespace.
    trees: Vec<(OwnedFd, CString)>,
}

impl Bubblewrap {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { command: Command::new(BUBBLEWRAP.find()?), descriptors: Vec::new(), trees: Vec::new() })
    }

    pub(super) fn args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) {
        self.command.args(arguments);
    }

    /// Returns the descriptor's number in bubblewrap and in the helper.
    pub(super) fn inherit(&mut self, descriptor: OwnedFd) -> i32 {
        let number = descriptor.as_raw_fd();
        self.descriptors.push(descriptor);
        number
    }

    /// Makes a detached mount appear at `point` on the host, for bubblewrap alone.
    pub(super) fn attach(&mut self, tree: OwnedFd, point: &Path) -> io::Result<()> {
        self.trees.push((tree, CString::new(point.as_os_str().as_bytes())?));
        Ok(())
    }

    pub(super) fn bind(&mut self, source: &Path, target: &Path, is_read_only: bool) {
        self.make_parents(target);
        self.command.arg(if is_read_only { "--ro-bind" } else { "--bind" }).args([source, target]);
    }

    pub(super) fn bind_descriptor(&mut self, source: OwnedFd, target: &Path, is_read_only: bool) {
        self.make_parents(target);
        let number = self.inherit(source).to_string();
        self.command.args([if is_read_only { "--ro-bind-fd" } else { "--bind-fd" }, &number]).arg(target);
    }

    pub(super) fn symlink(&mut self, target: impl AsRef<OsStr>, link: &str) {
        self.make_parents(Path::new(link));
        self.command.arg("--symlink").arg(target).arg(link);
    }

    /// Mounts an in-memory folder that every user can write to.
    pub(super) fn scratch(&mut self, folder: &str) {
        self.args(["--perms", "1777", "--size", SCRATCH_BYTES, "--tmpfs", folder]);
    }

    /// Copies a file in, which is much faster than a mount.
    pub(super) fn file(&mut self, path: &str, contents: &str) -> io::Result<()> {
        let source = File::from(rustix::fs::memfd_create(c"file", MemfdFlags::CLOEXEC)?);
        source.write_all_at(contents.as_bytes(), 0)?;
        self.copy(source, Path::new(path));
        Ok(())
    }

    /// Shows the host's file or folder at the same path, if it exists. A file that all may read is copied.
    pub(super) fn expose(&mut self, path: &Path) {
        let is_copied = path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o004 != 0);
        match is_copied.then(|| File::open(path)) {
            Some(Ok(file)) => self.copy(file, path),
            _ => self.args([Path::new("--ro-bind-try"), path, path]),
        }
    }

    fn copy(&mut self, source: File, path: &Path) {
        let number = self.inherit(source.into()).to_string();
        self.command.args(["--perms", "644", "--file", &number]).arg(path);
    }

    /// The command starts in a mount namespace where the trees are attached and `slots` is not mounted. bubblewrap
    /// rereads the whole mount table for each mount that it makes, and every slot adds an entry.
    #[allow(unsafe_code)]
    pub(super) fn finish(self, slots: &Path) -> io::Result<(Command, Vec<OwnedFd>)> {
        let (Self { mut command, descriptors, trees }, slots) =
            (self, CString::new(slots.as_os_str().as_bytes())?);
        let prepare = move || {
            unshare_mounts()?;
            for (tree, point) in &trees {
                rustix::mount::move_mount(tree, c"", CWD, point, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            }
            Ok(rustix::mount::unmount(&slots, UnmountFlags::DETACH)?)
        };
        // SAFETY: between fork and exec, `prepare` only makes system calls. It takes no lock and allocates nothing.
        unsafe { command.pre_exec(prepare) };
        Ok((command, descriptors))
    }

    /// Creates the parent folders explicitly, because bubblewrap would make them accessible only to root.
    fn make_parents(&mut self, path: &Path) {
        let mut parents: Vec<_> = path.ancestors().skip(1).collect();
        parents.pop();
        for parent in parents.into_iter().rev() {
            self.command.arg("--dir").arg(parent);
        }
    }
}
