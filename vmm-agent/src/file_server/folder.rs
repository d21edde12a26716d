//! The operations on a served folder. No symbolic link is ever followed, so the path that is checked is the path that is
//! changed.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use porthole_config::sandbox::{Access, Mount, RefusalReason, RefusedChange};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, RenameFlags, ResolveFlags, Timestamps};
use rustix::io::Errno;

use super::nodes::Nodes;
use super::protection::{Change, Protection};

/// The name that a mounted file has in the server's root.
pub(super) const SINGLE_FILE: &str = "file";
const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;
/// The most different refusals that one server records.
const MAX_REFUSALS: usize = 200;

pub(super) struct Folder {
    root: OwnedFd,
    /// Whether the mount is not the folder, but its [`SINGLE_FILE`].
    is_file: bool,
    mount: Mount,
    protection: Option<Protection>,
    default_owner: (u32, u32),
    pub(super) nodes: Nodes,
    /// Each open file or folder, with its node.
    handles: HashMap<u64, (u64, File)>,
    last_handle: u64,
    refusals: File,
    refused: HashSet<RefusedChange>,
}

/// A node as the guest sees it.
pub(super) struct Attributes {
    pub(super) id: u64,
    pub(super) metadata: Metadata,
    pub(super) owner: (u32, u32),
}

pub(super) struct AttributeChange {
    pub(super) mode: Option<u32>,
    pub(super) uid: Option<u32>,
    pub(super) gid: Option<u32>,
    pub(super) size: Option<u64>,
    pub(super) times: Option<Timestamps>,
}

pub(super) enum NewNode<'a> {
    Folder {
        mode: u32,
    },
    /// A regular file, a pipe or a socket.
    File {
        kind: FileType,
        mode: u32,
    },
    Symlink {
        target: &'a Path,
    },
    HardLink {
        to: u64,
    },
}

/// A name in an open folder.
struct Entry {
    folder: OwnedFd,
    name: OsString,
    /// Relative to the mount.
    path: PathBuf,
}

impl Entry {
    fn open(&self, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.folder, &self.name, flags, Mode::empty())?.into())
    }

    fn metadata(&self) -> io::Result<Metadata> {
        self.open(OFlags::PATH)?.metadata()
    }
}

impl Folder {
    pub(super) fn new(
        root: OwnedFd,
        is_file: bool,
        mount: Mount,
        protection: Option<Protection>,
        default_owner: (u32, u32),
        refusals: File,
    ) -> Self {
        let nodes =
            Nodes::new(if is_file { FileType::RegularFile } else { FileType::Directory }, default_owner);
        let (handles, refused) = Default::default();
        Self {
            root,
            is_file,
            mount,
            protection,
            default_owner,
            nodes,
            handles,
            last_handle: 0,
            refusals,
            refused,
        }
    }

    pub(super) fn look_up(&mut self, parent: u64, name: &OsStr) -> io::Result<Attributes> {
        let metadata = self.child(parent, name)?.metadata()?;
        let id =
            self.nodes.look_up(parent, name, FileType::from_raw_mode(metadata.mode()), self.default_owner)?;
        Ok(Attributes { id, metadata, owner: self.nodes.get(id)?.owner })
    }

    /// A file that has been deleted is described through any handle that still has it open.
    pub(super) fn attributes(&mut self, id: u64, handle: Option<u64>) -> io::Result<Attributes> {
        let metadata = match handle {
            Some(handle) => self.handle(handle)?.metadata(),
            None => self.entry(id).and_then(|entry| entry.metadata()).or_else(|error| {
                self.handles.values().find(|(node, _)| *node == id).ok_or(error)?.1.metadata()
            }),
        }?;
        let node = self.nodes.get(id)?;
        // If the host has put another kind of file here, this error makes the guest look the name up again.
        if node.kind != FileType::from_raw_mode(metadata.mode()) {
            return Err(Errno::STALE.into());
        }
        Ok(Attributes { id, metadata, owner: node.owner })
    }

    pub(super) fn change_attributes(
        &mut self,
        id: u64,
        handle: Option<u64>,
        change: AttributeChange,
    ) -> io::Result<Attributes> {
        let AttributeChange { mode, uid, gid, size, times } = change;
        // Truncating through a handle needs no check: it works only if the file was opened for writing.
        if let Some((size, handle)) = size.zip(handle) {
            self.handle(handle)?.set_len(size)?;
        }
        match self.entry(id) {
            Ok(entry) => {
                self.check(&entry.path, Change::Modify)?;
                let metadata = entry.metadata()?;
                if let Some(size) = size.filter(|_| handle.is_none() && metadata.is_file()) {
                    entry.open(OFlags::WRONLY)?.set_len(size)?;
                }
                if let Some(mode) = mode.filter(|_| !metadata.is_symlink()) {
                    let mode = if metadata.is_dir() {
                        Mode::from_raw_mode(mode)
                    } else {
                        self.without_set_id(&entry.path, mode)
                    };
                    rustix::fs::chmodat(&entry.folder, &entry.name, mode, AtFlags::empty())?;
                }
                if let Some(times) = &times {
                    rustix::fs::utimensat(&entry.folder, &entry.name, times, AtFlags::SYMLINK_NOFOLLOW)?;
                }
            }
            // Nobody will see the mode or times of a deleted file.
            Err(_) if self.handles.values().any(|(node, _)| *node == id) => {}
            Err(error) => return Err(error),
        }
        let owner = &mut self.nodes.get(id)?.owner;
        *owner = (uid.unwrap_or(owner.0), gid.unwrap_or(owner.1));
        self.attributes(id, handle)
    }

    pub(super) fn read_link(&self, id: u64) -> io::Result<Vec<u8>> {
        let entry = self.entry(id)?;
        Ok(rustix::fs::readlinkat(&entry.folder, &entry.name, Vec::new())?.into_bytes())
    }

    pub(super) fn create(
        &mut self,
        parent: u64,
        name: &OsStr,
        new: NewNode<'_>,
        owner: (u32, u32),
    ) -> io::Result<Attributes> {
        let Entry { folder, path, .. } = self.child(parent, name)?;
        match new {
            NewNode::Folder { mode } => {
                self.check(&path, Change::CreateFolder)?;
                rustix::fs::mkdirat(folder, name, Mode::from_raw_mode(mode))
            }
            NewNode::File {
                kind: kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket),
                mode,
            } => {
                self.check(&path, Change::CreateFile)?;
                rustix::fs::mknodat(folder, name, kind, self.without_set_id(&path, mode), 0)
            }
            NewNode::File { .. } => Err(Errno::PERM),
            NewNode::Symlink { target } => {
                self.check_link(&path)?;
                rustix::fs::symlinkat(target, folder, name)
            }
            NewNode::HardLink { to } => {
                let original = self.entry(to)?;
                self.check(&original.path, Change::Remove)?;
                if original.metadata()?.is_symlink() {
                    self.check_link(&path)
                } else {
                    self.check(&path, Change::CreateFile)
                }?;
                rustix::fs::linkat(original.folder, original.name, folder, name, AtFlags::empty())
            }
        }?;
        self.created(parent, name, owner)
    }

    /// Returns the new file's handle too. The file is writable through that, whatever its mode.
    pub(super) fn create_and_open(
        &mut self,
        parent: u64,
        name: &OsStr,
        mode: u32,
        flags: OFlags,
        owner: (u32, u32),
    ) -> io::Result<(Attributes, u64)> {
        let Entry { folder, path, .. } = self.child(parent, name)?;
        self.check(&path, Change::CreateFile)?;
        let flags = passed_on(flags) | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = rustix::fs::openat(folder, name, flags, self.without_set_id(&path, mode))?;
        let attributes = self.created(parent, name, owner)?;
        let handle = self.add_handle(attributes.id, file.into());
        Ok((attributes, handle))
    }

    pub(super) fn remove(&mut self, parent: u64, name: &OsStr, flags: AtFlags) -> io::Result<()> {
        let entry = self.child(parent, name)?;
        self.check(&entry.path, Change::Remove)?;
        rustix::fs::unlinkat(entry.folder, name, flags)?;
        self.nodes.detach(parent, name);
        Ok(())
    }

    pub(super) fn rename(
        &mut self,
        from: (u64, &OsStr),
        to: (u64, &OsStr),
        flags: RenameFlags,
    ) -> io::Result<()> {
        if !RenameFlags::NOREPLACE.contains(flags) {
            return Err(Errno::INVAL.into());
        }
        let (source, target) = (self.child(from.0, from.1)?, self.child(to.0, to.1)?);
        let metadata = source.metadata()?;
        self.check(&source.path, Change::Remove)?;
        if metadata.is_symlink() {
            self.check_link(&target.path)
        } else {
            self.check(&target.path, Change::Replace)
        }?;
        // In another zone, names inside the folder could be protected. This error makes `mv` copy them one by one.
        let changes_zone =
            |protection: &Protection| protection.zone_of(&source.path) != protection.zone_of(&target.path);
        if metadata.is_dir() && self.protection.as_ref().is_some_and(changes_zone) {
            return Err(Errno::XDEV.into());
        }
        rustix::fs::renameat_with(source.folder, from.1, target.folder, to.1, flags)?;
        let moved = self.nodes.detach(from.0, from.1);
        self.nodes.attach(moved, to.0, to.1);
        Ok(())
    }

    /// Opens a regular file or a folder. Also returns whether it is unchanged since it was last opened.
    pub(super) fn open(&mut self, id: u64, flags: OFlags) -> io::Result<(u64, bool)> {
        let entry = self.entry(id)?;
        if flags.intersects(OFlags::WRONLY | OFlags::RDWR) {
            self.check(&entry.path, Change::Modify)?;
        }
        // Opening a device could do harm by itself.
        let found = entry.metadata()?;
        if !found.is_file() && !found.is_dir() {
            return Err(Errno::STALE.into());
        }
        let file = entry.open(passed_on(flags))?;
        let version = Some((found.ino(), found.len(), found.ctime(), found.ctime_nsec()));
        let is_unchanged = std::mem::replace(&mut self.nodes.get(id)?.cached_version, version) == version;
        Ok((self.add_handle(id, file), is_unchanged))
    }

    pub(super) fn handle(&self, handle: u64) -> io::Result<&File> {
        Ok(&self.handles.get(&handle).ok_or(Errno::BADF)?.1)
    }

    pub(super) fn close(&mut self, handle: u64) {
        self.handles.remove(&handle);
    }

    pub(super) fn access(&self, id: u64, access: rustix::fs::Access) -> io::Result<()> {
        let entry = self.entry(id)?;
        Ok(rustix::fs::accessat(entry.folder, entry.name, access, AtFlags::empty())?)
    }

    pub(super) fn disk_usage(&self) -> io::Result<rustix::fs::StatVfs> {
        Ok(rustix::fs::fstatvfs(&self.root)?)
    }

    fn created(&mut self, parent: u64, name: &OsStr, owner: (u32, u32)) -> io::Result<Attributes> {
        self.nodes.detach(parent, name);
        let attributes = self.look_up(parent, name)?;
        self.nodes.get(attributes.id)?.owner = owner;
        Ok(Attributes { owner, ..attributes })
    }

    fn add_handle(&mut self, node: u64, file: File) -> u64 {
        self.last_handle += 1;
        self.handles.insert(self.last_handle, (node, file));
        self.last_handle
    }

    fn entry(&self, id: u64) -> io::Result<Entry> {
        let path = self.nodes.path(id)?;
        let name =
            path.file_name().unwrap_or(if self.is_file { SINGLE_FILE } else { "." }.as_ref()).to_owned();
        Ok(Entry { folder: self.open_folder(path.parent().unwrap_or(&path))?, name, path })
    }

    fn child(&self, parent: u64, name: &OsStr) -> io::Result<Entry> {
        if self.is_file || Path::new(name).file_name() != Some(name) {
            return Err(Errno::INVAL.into());
        }
        let parent = self.nodes.path(parent)?;
        Ok(Entry { folder: self.open_folder(&parent)?, name: name.into(), path: parent.join(name) })
    }

    fn open_folder(&self, path: &Path) -> io::Result<OwnedFd> {
        let (flags, resolve) = (
            OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
            ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
        );
        Ok(rustix::fs::openat2(&self.root, Path::new(".").join(path), flags, Mode::empty(), resolve)?)
    }

    fn check(&mut self, path: &Path, change: Change) -> io::Result<()> {
        if self.mount.access == Access::ReadOnly {
            return Err(Errno::ROFS.into());
        }
        let exists = |path: &Path| rustix::fs::statat(&self.root, path, AtFlags::SYMLINK_NOFOLLOW).is_ok();
        let is_allowed =
            self.protection.as_ref().is_none_or(|protection| protection.allows(path, change, exists));
        self.require(is_allowed, path)
    }

    fn check_link(&mut self, path: &Path) -> io::Result<()> {
        self.check(path, Change::Replace)?;
        self.require(self.protection.as_ref().is_none_or(|protection| protection.allows_link_at(path)), path)
    }

    fn require(&mut self, is_allowed: bool, path: &Path) -> io::Result<()> {
        if !is_allowed {
            self.record(path, RefusalReason::Protected);
            return Err(Errno::PERM.into());
        }
        Ok(())
    }

    fn without_set_id(&mut self, path: &Path, mode: u32) -> Mode {
        if mode & SET_ID != 0 {
            self.record(path, RefusalReason::SetId);
        }
        Mode::from_raw_mode(mode & !SET_ID)
    }

    fn record(&mut self, path: &Path, reason: RefusalReason) {
        let refusal = RefusedChange { path: self.mount.guest.join(path).to_string_lossy().into(), reason };
        if self.refused.len() < MAX_REFUSALS
            && let Ok(line) = serde_json::to_string(&refusal)
            && self.refused.insert(refusal)
        {
            // The change is refused even if the disk is too full to record that.
            let _ = self.refusals.write_all(format!("{line}\n").as_bytes());
        }
    }
}

/// The guest's kernel handles the other flags itself, `O_APPEND` and `O_TRUNC` among them.
fn passed_on(flags: OFlags) -> OFlags {
    flags & (OFlags::WRONLY | OFlags::RDWR | OFlags::SYNC)
}
