//! Applies an image's layers to a folder, on a thread whose root is that folder.
//!
//! Devices and pipes are left out, as are extended attributes other than `user.*` and file capabilities.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use porthole_config::Size;
use porthole_guest::tar_reader::{Entry, for_each_entry, invalid, names_in};
use porthole_runtime::users::is_rootless;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags};
use tar::EntryType;

use crate::chroot::{change_root, on_own_thread};
use crate::compression::decompress;

const MAX_ENTRIES: u64 = 2_000_000;
/// Unpacking fails rather than leave the host less free space than this.
const DISK_HEADROOM: u64 = 256 << 20;
const CHUNK_BYTES: usize = 64 * 1024;
const BLOCK_BYTES: u64 = 4096;

const WHITEOUT: &[u8] = b".wh.";
/// After the whiteout prefix, this hides everything that lower layers have in the folder.
const OPAQUE: &[u8] = b".wh..opq";
const XATTR_RECORD: &str = "SCHILY.xattr.";

/// What the layers have added, including what later layers have deleted.
#[derive(Debug, Default, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Usage {
    /// Each entry counts as a whole number of blocks.
    pub bytes: u64,
    pub entries: u64,
}

/// `root` is an empty folder. Without root, files cannot have owners, and `owners` gets a list of them instead. Blocks.
pub fn unpack(layers: Vec<impl Read + Send>, root: &Path, owners: File, max_size: Size) -> io::Result<Usage> {
    let root = File::open(root)?;
    let owners = is_rootless().then(|| BufWriter::new(owners));
    on_own_thread(move || {
        change_root(root)?;
        fs::set_permissions("/", Permissions::from_mode(0o755))?;
        let (usage, hasher, written) = Default::default();
        let mut unpacker = Unpacker { max_size, usage, owners, hasher, written, chunk: vec![0; CHUNK_BYTES] };
        for (number, layer) in (1..).zip(layers) {
            unpacker.written.clear();
            let applied = for_each_entry(decompress(layer)?, |entry| unpacker.apply(entry));
            applied.map_err(|error| io::Error::new(error.kind(), format!("layer {number}: {error}")))?;
        }
        unpacker.owners.iter_mut().try_for_each(Write::flush).map(|()| unpacker.usage)
    })
}

struct Unpacker {
    max_size: Size,
    usage: Usage,
    owners: Option<BufWriter<File>>,
    hasher: RandomState,
    /// Hashes of the paths that the current layer has written, and of their parents. Whiteouts do not hide these.
    written: HashSet<u64>,
    chunk: Vec<u8>,
}

impl Unpacker {
    fn apply(&mut self, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
        let path = entry.path()?.into_owned();
        let names = names_in(&path)?;
        self.account(entry.size(), names.len())?;
        let Some((name, parents)) = names.split_last() else { return Ok(()) };
        let parent = Path::new("/").join(PathBuf::from_iter(parents));
        let whiteout = name.as_bytes().strip_prefix(WHITEOUT);
        let parent = match parent.canonicalize().ok().filter(|parent| parent.is_dir()) {
            Some(parent) => parent,
            // Some tools list whiteouts for the contents of a folder that the layer has replaced.
            None if whiteout.is_some() => return Ok(()),
            None => self.create_parents(&parent)?,
        };
        self.written.extend(parent.ancestors().map(|folder| self.hasher.hash_one(folder)));
        match whiteout {
            Some(OPAQUE) => self.hide_contents(&parent),
            Some(b"" | b"." | b"..") => Err(invalid("a whiteout must name a file")),
            Some(hidden) => self.hide(&parent.join(OsStr::from_bytes(hidden))),
            None => self.create(entry, &parent.join(name)),
        }
    }

    fn account(&mut self, size: u64, depth: usize) -> io::Result<()> {
        let (Usage { bytes, entries }, max_size) = (&mut self.usage, self.max_size);
        *bytes =
            bytes.saturating_add(size.div_ceil(BLOCK_BYTES).saturating_add(1).saturating_mul(BLOCK_BYTES));
        *entries += 1;
        if *bytes > max_size.0 {
            Err(invalid(format!("the image unpacks to more than {max_size}, which is [images] max_size")))
        } else if *entries > MAX_ENTRIES {
            Err(invalid(format!("the image has more than {MAX_ENTRIES} files")))
        } else if depth > 256 {
            Err(invalid("a path has more than 256 parts"))
        } else {
            require_space()
        }
    }

    /// A layer need not list a file's parents. Each counts as an entry.
    fn create_parents(&mut self, parent: &Path) -> io::Result<PathBuf> {
        for _ in parent.ancestors().take_while(|folder| !folder.exists()) {
            self.account(0, 0)?;
        }
        fs::create_dir_all(parent).and_then(|()| parent.canonicalize())
    }

    fn hide(&self, path: &Path) -> io::Result<()> {
        match path.symlink_metadata() {
            Ok(_) if !self.written.contains(&self.hasher.hash_one(path)) => remove(path),
            Ok(found) if found.is_dir() => self.hide_contents(path),
            _ => Ok(()),
        }
    }

    fn hide_contents(&self, folder: &Path) -> io::Result<()> {
        fs::read_dir(folder)?.try_for_each(|entry| self.hide(&entry?.path()))
    }

    fn create(&mut self, entry: &mut Entry<'_, impl Read>, path: &Path) -> io::Result<()> {
        let (kind, former) = (entry.header().entry_type(), path.symlink_metadata().ok());
        let keeps_folder = kind.is_dir() && former.as_ref().is_some_and(fs::Metadata::is_dir);
        if former.is_some() && !keeps_folder {
            remove(path)?;
        }
        self.written.insert(self.hasher.hash_one(path));
        let attributes = extended_attributes(entry)?;
        let target = entry
            .link_name()?
            .map(|target| target.into_owned())
            .ok_or_else(|| invalid("the link has no target"));
        match kind {
            EntryType::Directory if keeps_folder => {}
            EntryType::Directory => fs::create_dir(path)?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.write(entry, File::create_new(path)?)?
            }
            EntryType::Symlink => symlink(target?, path)?,
            EntryType::Link => {
                return fs::hard_link(Path::new("/").join(PathBuf::from_iter(names_in(&target?)?)), path);
            }
            _ => return Ok(()),
        }

        // The owner comes first, since changing it clears set-id bits and capabilities.
        let id = |id: io::Result<u64>| {
            u32::try_from(id?)
                .ok()
                .filter(|id| *id != u32::MAX)
                .ok_or_else(|| invalid("its owner is out of range"))
        };
        let (header, is_link) = (entry.header(), kind.is_symlink());
        let (uid, gid) = (id(header.uid())?, id(header.gid())?);
        match &mut self.owners {
            None => lchown(path, Some(uid), Some(gid))?,
            Some(owners) if (uid, gid) != (0, 0) || former.is_some() => owners.write_all(
                &[format!("{uid} {gid} .").as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat(),
            )?,
            Some(_) => {}
        }
        if !is_link {
            fs::set_permissions(path, Permissions::from_mode(header.mode()? & 0o7777))?;
        }
        for (name, value) in attributes {
            // Not every file system has them, and few images need them.
            let _ = rustix::fs::lsetxattr(path, name, &value, XattrFlags::empty());
        }
        let time = Timespec { tv_sec: header.mtime().unwrap_or(0).try_into().unwrap_or(0), tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// Leaves holes for zeros, so that the commonest kind of exploding archive takes no space.
    fn write(&mut self, entry: &mut Entry<'_, impl Read>, file: File) -> io::Result<()> {
        static ZEROS: [u8; CHUNK_BYTES] = [0; CHUNK_BYTES];
        let mut offset = 0;
        while let length @ 1.. = entry.read(&mut self.chunk)? {
            if self.chunk[..length] != ZEROS[..length] {
                require_space().and_then(|()| file.write_all_at(&self.chunk[..length], offset))?;
            }
            offset += length as u64;
        }
        if offset != entry.size() {
            return Err(invalid("the layer ends within this file"));
        }
        file.set_len(offset)
    }
}

/// The attributes of overlayfs would redirect or hide the sandbox's files, and the other namespaces are the host's.
fn extended_attributes(entry: &mut Entry<'_, impl Read>) -> io::Result<Vec<(String, Vec<u8>)>> {
    let is_allowed = |name: &&str| {
        *name == "security.capability" || (name.starts_with("user.") && !name.starts_with("user.overlay."))
    };
    let records = entry.pax_extensions()?.into_iter().flatten().flatten();
    let attribute = |record: tar::PaxExtension<'_>| {
        Some((
            record.key().ok()?.strip_prefix(XATTR_RECORD).filter(is_allowed)?.into(),
            record.value_bytes().into(),
        ))
    };
    Ok(records.filter_map(attribute).collect())
}

fn remove(path: &Path) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

fn require_space() -> io::Result<()> {
    let disk = rustix::fs::statvfs("/")?;
    match disk.f_bavail.saturating_mul(disk.f_frsize) > DISK_HEADROOM {
        true => Ok(()),
        false => Err(io::Error::new(io::ErrorKind::StorageFull, "the host's disk is too full")),
    }
}

#[cfg(test)]
mod tests;
