//! An SFTP version 3 server on the standard streams, so that `scp` and `sftp` need nothing installed in the image.

mod packet;

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Permissions, ReadDir};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, RenameFlags, Timespec, Timestamps};

use self::packet::{Attributes, Fields, Packet};

/// The command-line argument that makes the helper run this server.
pub(crate) const ARGUMENT: &str = "sftp";

const MAX_PACKET: usize = 1 << 20;
const MAX_READ: u32 = 255 * 1024;
const ENTRIES_PER_RESPONSE: usize = 100;
const EXTENSIONS: [(&str, &str); 4] = [
    ("posix-rename@openssh.com", "1"),
    ("hardlink@openssh.com", "1"),
    ("fsync@openssh.com", "1"),
    ("statvfs@openssh.com", "2"),
];

/// SFTP's packet types (`SSH_FXP_*`).
mod kind {
    pub(super) const INIT: u8 = 1;
    pub(super) const VERSION: u8 = 2;
    pub(super) const OPEN: u8 = 3;
    pub(super) const CLOSE: u8 = 4;
    pub(super) const READ: u8 = 5;
    pub(super) const WRITE: u8 = 6;
    pub(super) const LSTAT: u8 = 7;
    pub(super) const FSTAT: u8 = 8;
    pub(super) const SETSTAT: u8 = 9;
    pub(super) const FSETSTAT: u8 = 10;
    pub(super) const OPENDIR: u8 = 11;
    pub(super) const READDIR: u8 = 12;
    pub(super) const REMOVE: u8 = 13;
    pub(super) const MKDIR: u8 = 14;
    pub(super) const RMDIR: u8 = 15;
    pub(super) const REALPATH: u8 = 16;
    pub(super) const STAT: u8 = 17;
    pub(super) const RENAME: u8 = 18;
    pub(super) const READLINK: u8 = 19;
    pub(super) const SYMLINK: u8 = 20;
    pub(super) const STATUS: u8 = 101;
    pub(super) const HANDLE: u8 = 102;
    pub(super) const DATA: u8 = 103;
    pub(super) const NAME: u8 = 104;
    pub(super) const ATTRS: u8 = 105;
    pub(super) const EXTENDED: u8 = 200;
    pub(super) const EXTENDED_REPLY: u8 = 201;
}

pub(crate) fn serve() -> io::Result<()> {
    // Write to the descriptor directly, because `io::Stdout` is line-buffered and would split packets at newlines.
    let (mut input, mut output) =
        (io::stdin().lock(), File::from(io::stdout().as_fd().try_clone_to_owned()?));
    let (mut server, mut length) = (Server::default(), [0; 4]);
    while input.read_exact(&mut length).is_ok() {
        let length = Some(u32::from_be_bytes(length) as usize).filter(|length| *length <= MAX_PACKET);
        let mut request = vec![0; length.ok_or(ErrorKind::InvalidData)?];
        input.read_exact(&mut request)?;
        let mut fields = Fields(&request);
        let (kind, id) = (fields.u8()?, fields.u32()?);
        let response = server.handle(kind, id, fields).unwrap_or_else(|error| status(id, Err(error)));
        output.write_all(&response.finish())?;
    }
    Ok(())
}

#[derive(Default)]
struct Server {
    handles: HashMap<Vec<u8>, Handle>,
    last_handle: u64,
}

enum Handle {
    File(File),
    Folder(ReadDir),
}

impl Server {
    fn handle(&mut self, kind: u8, id: u32, mut fields: Fields<'_>) -> io::Result<Packet> {
        let attributes = |file| Packet::new(kind::ATTRS, id).attributes(&file);
        let name = |path: PathBuf| {
            let path = path.as_os_str().as_bytes();
            Packet::new(kind::NAME, id).u32(1).bytes(path).bytes(path).u32(0)
        };
        let done = match kind {
            kind::INIT => {
                let extensions = EXTENSIONS.iter().flat_map(|(name, version)| [name, version]);
                return Ok(extensions.fold(Packet::new(kind::VERSION, 3), Packet::bytes));
            }
            kind::OPEN => return Ok(self.add_handle(id, Handle::File(open(fields)?))),
            kind::OPENDIR => return Ok(self.add_handle(id, Handle::Folder(fs::read_dir(fields.path()?)?))),
            kind::READ => return self.read(id, fields),
            kind::READDIR => return self.list(id, fields),
            kind::STAT => return fs::metadata(fields.path()?).map(attributes),
            kind::LSTAT => return fs::symlink_metadata(fields.path()?).map(attributes),
            kind::FSTAT => return self.file(&mut fields)?.metadata().map(attributes),
            kind::REALPATH => return real_path(fields.path()?).map(name),
            kind::READLINK => return fs::read_link(fields.path()?).map(name),
            kind::CLOSE => {
                self.handles.remove(fields.bytes()?).map(drop).ok_or(ErrorKind::InvalidInput.into())
            }
            kind::WRITE => {
                let (file, offset) = (self.file(&mut fields)?, fields.u64()?);
                file.write_all_at(fields.bytes()?, offset)
            }
            kind::SETSTAT => set_attributes(fields.path()?, &fields.attributes()?),
            kind::FSETSTAT => {
                let file = self.file(&mut fields)?;
                let mut attributes = fields.attributes()?;
                // Set the size through the open file, since the file's mode may forbid opening it again.
                attributes.size.take().map_or(Ok(()), |size| file.set_len(size))?;
                set_attributes(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref(), &attributes)
            }
            kind::REMOVE => fs::remove_file(fields.path()?),
            kind::RMDIR => fs::remove_dir(fields.path()?),
            kind::MKDIR => {
                let path = fields.path()?;
                DirBuilder::new().mode(fields.attributes()?.mode.unwrap_or(0o777)).create(path)
            }
            kind::RENAME => {
                let (from, to) = (fields.path()?, fields.path()?);
                Ok(rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE)?)
            }
            // The target comes first. Clients follow OpenSSH in this, and not the draft standard.
            kind::SYMLINK => symlink(fields.path()?, fields.path()?),
            kind::EXTENDED => match fields.bytes()? {
                b"posix-rename@openssh.com" => fs::rename(fields.path()?, fields.path()?),
                b"hardlink@openssh.com" => fs::hard_link(fields.path()?, fields.path()?),
                b"fsync@openssh.com" => self.file(&mut fields)?.sync_all(),
                b"statvfs@openssh.com" => return statvfs(id, fields.path()?),
                _ => Err(ErrorKind::Unsupported.into()),
            },
            _ => Err(ErrorKind::Unsupported.into()),
        };
        Ok(status(id, done))
    }

    fn add_handle(&mut self, id: u32, handle: Handle) -> Packet {
        self.last_handle += 1;
        self.handles.insert(self.last_handle.to_be_bytes().into(), handle);
        Packet::new(kind::HANDLE, id).bytes(self.last_handle.to_be_bytes())
    }

    fn file(&self, fields: &mut Fields<'_>) -> io::Result<&File> {
        match self.handles.get(fields.bytes()?) {
            Some(Handle::File(file)) => Ok(file),
            _ => Err(ErrorKind::InvalidInput.into()),
        }
    }

    fn read(&self, id: u32, mut fields: Fields<'_>) -> io::Result<Packet> {
        let (file, offset) = (self.file(&mut fields)?, fields.u64()?);
        let mut data = vec![0; fields.u32()?.min(MAX_READ) as usize];
        match file.read_at(&mut data, offset)? {
            0 if !data.is_empty() => Err(ErrorKind::UnexpectedEof.into()),
            length => Ok(Packet::new(kind::DATA, id).bytes(&data[..length])),
        }
    }

    fn list(&mut self, id: u32, mut fields: Fields<'_>) -> io::Result<Packet> {
        let Some(Handle::Folder(folder)) = self.handles.get_mut(fields.bytes()?) else {
            return Err(ErrorKind::InvalidInput.into());
        };
        let entries = folder.flatten().filter_map(|entry| Some((entry.file_name(), entry.metadata().ok()?)));
        let entries: Vec<_> = entries.take(ENTRIES_PER_RESPONSE).collect();
        if entries.is_empty() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let packet = Packet::new(kind::NAME, id).u32(entries.len() as u32);
        Ok(entries.iter().fold(packet, |packet, (name, file)| packet.entry(name, file)))
    }
}

fn open(mut fields: Fields<'_>) -> io::Result<File> {
    let (path, flags) = (fields.path()?, fields.u32()?);
    let [read, write, append, create, truncate, exclusive] = std::array::from_fn(|bit| flags >> bit & 1 == 1);
    let open_flags = [
        (append, libc::O_APPEND),
        (create, libc::O_CREAT),
        (truncate, libc::O_TRUNC),
        (exclusive, libc::O_EXCL),
    ];
    let open_flags = open_flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).sum();
    let mode = fields.attributes()?.mode.unwrap_or(0o666);
    File::options().read(read || !write).write(write).custom_flags(open_flags).mode(mode).open(path)
}

fn set_attributes(path: &Path, Attributes { size, owner, mode, times }: &Attributes) -> io::Result<()> {
    size.map_or(Ok(()), |size| File::options().write(true).open(path)?.set_len(size))?;
    mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))?;
    if let Some((accessed, modified)) = *times {
        let [last_access, last_modification] =
            [accessed, modified].map(|time| Timespec { tv_sec: time.into(), tv_nsec: 0 });
        rustix::fs::utimensat(CWD, path, &Timestamps { last_access, last_modification }, AtFlags::empty())?;
    }
    owner.map_or(Ok(()), |(user, group)| chown(path, Some(user), Some(group)))
}

/// Canonicalises a path whose last component need not exist, since clients resolve a path before they create it.
fn real_path(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|error| {
        let path = std::path::absolute(path)?;
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(error)?;
        Ok(fs::canonicalize(folder)?.join(name))
    })
}

fn statvfs(id: u32, path: &Path) -> io::Result<Packet> {
    let disk = rustix::fs::statvfs(path)?;
    let blocks = [disk.f_bsize, disk.f_frsize, disk.f_blocks, disk.f_bfree, disk.f_bavail];
    let rest =
        [disk.f_files, disk.f_ffree, disk.f_favail, disk.f_fsid, disk.f_flag.bits() & 3, disk.f_namemax];
    Ok(blocks.into_iter().chain(rest).fold(Packet::new(kind::EXTENDED_REPLY, id), Packet::u64))
}

fn status(id: u32, outcome: io::Result<()>) -> Packet {
    let code = match outcome.as_ref().map_err(io::Error::kind) {
        Ok(()) => 0,
        Err(ErrorKind::UnexpectedEof) => 1,
        Err(ErrorKind::NotFound | ErrorKind::NotADirectory) => 2,
        Err(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => 3,
        Err(ErrorKind::InvalidData) => 5,
        Err(ErrorKind::Unsupported) => 8,
        Err(_) => 4,
    };
    let message = outcome.map_or_else(|error| error.to_string(), |()| "Success".into());
    Packet::new(kind::STATUS, id).u32(code).bytes(message).bytes("en")
}
