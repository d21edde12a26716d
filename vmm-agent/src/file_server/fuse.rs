//! Translates FUSE requests into operations on a [`Folder`].

use std::ffi::OsStr;
use std::io::{self, Seek, SeekFrom};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{
    AccessFlags, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, Mode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request, SecurityContext,
    SetAttr, TimeOrNow, WriteFlags,
};
use parking_lot::Mutex;
use porthole_wire::helper::fuse::MAX_DATA;
use rustix::fs::{self as unix, AtFlags, OFlags, RawDir, Timespec, Timestamps};

use super::folder::{AttributeChange, Attributes, Folder, NewNode};

/// How long the guest may cache a name, and the attributes of a folder or a link. A regular file's attributes are not
/// cached, so that the guest sees an edit on the host at once.
const CACHE_TIME: Duration = Duration::from_secs(1);
/// Twice what the guest's kernel asks for at a time.
const DIRECTORY_BUFFER: usize = 8192;

pub(super) struct Server(Mutex<Folder>);

impl Server {
    pub(super) fn new(folder: Folder) -> Self {
        Self(Mutex::new(folder))
    }

    fn add(&self, parent: INodeNo, name: &OsStr, new: NewNode<'_>, owner: (u32, u32), reply: ReplyEntry) {
        reply_entry(self.0.lock().create(parent.0, name, new, owner), reply)
    }
}

impl Filesystem for Server {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let _ = config.set_max_write(MAX_DATA);
        let _ = config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        reply_entry(self.0.lock().look_up(parent.0, name), reply)
    }

    fn forget(&self, _: &Request, node: INodeNo, lookups: u64) {
        self.0.lock().nodes.forget(node.0, lookups)
    }

    fn getattr(&self, _: &Request, node: INodeNo, handle: Option<FileHandle>, reply: ReplyAttr) {
        reply_attributes(self.0.lock().attributes(node.0, handle.map(|handle| handle.0)), reply)
    }

    fn setattr(
        &self,
        _: &Request,
        node: INodeNo,
        set: SetAttr,
        handle: Option<FileHandle>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let SetAttr { mode, uid, gid, size, atime, mtime, .. } = set;
        let times = (atime.is_some() || mtime.is_some())
            .then(|| Timestamps { last_access: timespec(atime), last_modification: timespec(mtime) });
        let change = AttributeChange { mode: mode.map(|mode| mode.bits().into()), uid, gid, size, times };
        reply_attributes(
            self.0.lock().change_attributes(node.0, handle.map(|handle| handle.0), change),
            reply,
        )
    }

    fn readlink(&self, _: &Request, node: INodeNo, reply: ReplyData) {
        reply_data(self.0.lock().read_link(node.0), reply)
    }

    fn mknod(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        _: Mode,
        _: u32,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let kind =
            KINDS.iter().find(|(_, known)| *known == kind).map_or(unix::FileType::Unknown, |(kind, _)| *kind);
        self.add(
            parent,
            name,
            NewNode::File { kind, mode: mode.bits().into() },
            (owner.uid, owner.gid),
            reply,
        )
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        self.add(parent, name, NewNode::Folder { mode: mode.bits().into() }, (owner.uid, owner.gid), reply)
    }

    fn symlink(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        self.add(parent, name, NewNode::Symlink { target }, (owner.uid, owner.gid), reply)
    }

    fn link(&self, _: &Request, node: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let owner = self.0.lock().nodes.get(node.0).map(|node| node.owner).unwrap_or_default();
        self.add(parent, name, NewNode::HardLink { to: node.0 }, owner, reply)
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        reply_empty(self.0.lock().remove(parent.0, name, AtFlags::empty()), reply)
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        reply_empty(self.0.lock().remove(parent.0, name, AtFlags::REMOVEDIR), reply)
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let flags = unix::RenameFlags::from_bits_retain(flags.bits());
        reply_empty(self.0.lock().rename((parent.0, name), (new_parent.0, new_name), flags), reply)
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        flags: OpenFlags,
        _: bool,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        match self.0.lock().create_and_open(
            parent.0,
            name,
            mode.bits().into(),
            open_flags(flags),
            (owner.uid, owner.gid),
        ) {
            Ok((attributes, handle)) => {
                let (attributes, handle) = (to_fuse(&attributes), FileHandle(handle));
                reply.created_with_ttls(
                    &Duration::ZERO,
                    &CACHE_TIME,
                    &attributes,
                    Generation(0),
                    handle,
                    FopenFlags::empty(),
                )
            }
            Err(error) => reply.error(error.into()),
        }
    }

    fn open(&self, _: &Request, node: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        match self.0.lock().open(node.0, open_flags(flags)) {
            Ok((handle, true)) => reply.opened(FileHandle(handle), FopenFlags::FOPEN_KEEP_CACHE),
            Ok((handle, false)) => reply.opened(FileHandle(handle), FopenFlags::empty()),
            Err(error) => reply.error(error.into()),
        }
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let read = |file: &std::fs::File| {
            let mut bytes = vec![0; size.min(MAX_DATA) as usize];
            let length = file.read_at(&mut bytes, offset)?;
            bytes.truncate(length);
            Ok(bytes)
        };
        reply_data(self.0.lock().handle(handle.0).and_then(read), reply)
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let write = |file: &std::fs::File| {
            // The guest's idea of the file's end may be out of date.
            let offset =
                if open_flags(flags).contains(OFlags::APPEND) { file.metadata()?.len() } else { offset };
            file.write_all_at(data, offset)
        };
        match self.0.lock().handle(handle.0).and_then(write) {
            Ok(()) => reply.written(data.len() as u32),
            Err(error) => reply.error(error.into()),
        }
    }

    fn fsync(&self, _: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        reply_empty(self.0.lock().handle(handle.0).and_then(|file| file.sync_all()), reply)
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.0.lock().close(handle.0);
        reply.ok()
    }

    fn opendir(&self, _: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        match self.0.lock().open(node.0, OFlags::RDONLY) {
            Ok((handle, _)) => reply.opened(FileHandle(handle), FopenFlags::empty()),
            Err(error) => reply.error(error.into()),
        }
    }

    fn readdir(&self, _: &Request, _: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let list = |mut folder: &std::fs::File| {
            folder.seek(SeekFrom::Start(offset))?;
            let mut buffer = [MaybeUninit::uninit(); DIRECTORY_BUFFER];
            let (mut entries, mut is_full) = (RawDir::new(folder, &mut buffer), false);
            while !is_full && let Some(entry) = entries.next().transpose()? {
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                // Some file systems do not give an entry's type.
                let kind = match entry.file_type() {
                    unix::FileType::Unknown => unix::FileType::from_raw_mode(
                        unix::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode,
                    ),
                    kind => kind,
                };
                is_full = reply.add(INodeNo(entry.ino()), entry.next_entry_cookie(), fuse_kind(kind), name);
            }
            Ok(())
        };
        match self.0.lock().handle(handle.0).and_then(list) {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(error.into()),
        }
    }

    fn fsyncdir(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        only_data: bool,
        reply: ReplyEmpty,
    ) {
        self.fsync(request, node, handle, only_data, reply)
    }

    fn releasedir(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        flags: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.release(request, node, handle, flags, None, false, reply)
    }

    fn access(&self, _: &Request, node: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        reply_empty(self.0.lock().access(node.0, unix::Access::from_bits_truncate(mask.bits() as _)), reply)
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.0.lock().disk_usage() {
            Ok(disk) => {
                let [block, name, fragment] =
                    [disk.f_bsize, disk.f_namemax, disk.f_frsize].map(|size| size as u32);
                reply.statfs(
                    disk.f_blocks,
                    disk.f_bfree,
                    disk.f_bavail,
                    disk.f_files,
                    disk.f_ffree,
                    block,
                    name,
                    fragment,
                )
            }
            Err(error) => reply.error(error.into()),
        }
    }
}

const KINDS: [(unix::FileType, FileType); 6] = [
    (unix::FileType::RegularFile, FileType::RegularFile),
    (unix::FileType::Directory, FileType::Directory),
    (unix::FileType::Symlink, FileType::Symlink),
    (unix::FileType::Fifo, FileType::NamedPipe),
    (unix::FileType::Socket, FileType::Socket),
    (unix::FileType::BlockDevice, FileType::BlockDevice),
];

fn fuse_kind(kind: unix::FileType) -> FileType {
    KINDS.iter().find(|(known, _)| *known == kind).map_or(FileType::CharDevice, |(_, kind)| *kind)
}

fn open_flags(OpenFlags(flags): OpenFlags) -> OFlags {
    OFlags::from_bits_retain(flags as u32)
}

fn reply_entry(outcome: io::Result<Attributes>, reply: ReplyEntry) {
    match outcome {
        Ok(found) => reply.entry_with_ttls(&cache_time(&found), &CACHE_TIME, &to_fuse(&found), Generation(0)),
        Err(error) => reply.error(error.into()),
    }
}

fn reply_attributes(outcome: io::Result<Attributes>, reply: ReplyAttr) {
    match outcome {
        Ok(found) => reply.attr(&cache_time(&found), &to_fuse(&found)),
        Err(error) => reply.error(error.into()),
    }
}

fn reply_data(outcome: io::Result<Vec<u8>>, reply: ReplyData) {
    match outcome {
        Ok(bytes) => reply.data(&bytes),
        Err(error) => reply.error(error.into()),
    }
}

fn reply_empty(outcome: io::Result<()>, reply: ReplyEmpty) {
    match outcome {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(error.into()),
    }
}

fn cache_time(attributes: &Attributes) -> Duration {
    if attributes.metadata.is_file() { Duration::ZERO } else { CACHE_TIME }
}

fn to_fuse(Attributes { id, metadata, owner }: &Attributes) -> FileAttr {
    let changed = Duration::new(metadata.ctime().try_into().unwrap_or(0), metadata.ctime_nsec() as u32);
    FileAttr {
        ino: INodeNo(*id),
        size: metadata.len(),
        blocks: metadata.blocks(),
        atime: metadata.accessed().unwrap_or(UNIX_EPOCH),
        mtime: metadata.modified().unwrap_or(UNIX_EPOCH),
        ctime: UNIX_EPOCH + changed,
        crtime: UNIX_EPOCH,
        kind: fuse_kind(unix::FileType::from_raw_mode(metadata.mode())),
        perm: (metadata.mode() & 0o7777) as u16,
        nlink: metadata.nlink() as u32,
        uid: owner.0,
        gid: owner.1,
        rdev: 0,
        blksize: MAX_DATA,
        flags: 0,
    }
}

fn timespec(time: Option<TimeOrNow>) -> Timespec {
    let since_epoch = |time: SystemTime| time.duration_since(UNIX_EPOCH).ok()?.try_into().ok();
    match time {
        Some(TimeOrNow::SpecificTime(time)) => since_epoch(time).unwrap_or_default(),
        Some(TimeOrNow::Now) => Timespec { tv_sec: 0, tv_nsec: unix::UTIME_NOW },
        None => Timespec { tv_sec: 0, tv_nsec: unix::UTIME_OMIT },
    }
}
