//! Packs a folder as a tar archive, and extracts an untrusted archive into a folder.
//!
//! Files, folders and symbolic links are copied, with their permissions and the files' modification times. Owners and
//! set-id bits are not.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tar::{EntryType, Header};

use crate::tar_reader::{Entry, for_each_entry, invalid, names_in};

/// The name prefix of a file that is still being written.
pub const TEMPORARY_PREFIX: &str = ".porthole-tmp-";

/// Writes the contents of `folder`. Sockets, pipes and devices are left out.
pub fn pack(folder: &Path, output: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(output);
    let mut append = |entry: walkdir::DirEntry| {
        let name = entry.path().strip_prefix(folder).map_err(io::Error::other)?;
        let (metadata, mut header) = (entry.path().symlink_metadata()?, Header::new_gnu());
        header.set_metadata(&metadata);
        if metadata.is_file() {
            let file = File::options()
                .read(true)
                .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
                .open(entry.path())?;
            let mut contents = file.take(metadata.len());
            archive.append_data(&mut header, name, &mut contents)?;
            if contents.limit() > 0 {
                Err(io::Error::other("it shrank while it was being read"))
            } else {
                Ok(())
            }
        } else if metadata.is_symlink() {
            archive.append_link(&mut header, name, fs::read_link(entry.path())?)
        } else if metadata.is_dir() {
            archive.append_data(&mut header, name, io::empty())
        } else {
            Ok(())
        }
    };
    for entry in walkdir::WalkDir::new(folder).min_depth(1) {
        let entry = entry?;
        let path = entry.path().to_owned();
        append(entry).map_err(|error| io::Error::new(error.kind(), format!("{path:?}: {error}")))?;
    }
    archive.into_inner()?.flush()
}

/// Extracts into `folder`, which is created if it is missing. No link below `folder` is followed, so nothing is written
/// outside it. Each file appears whole or not at all.
pub fn unpack(archive: impl Read, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let root = Folder(File::open(folder)?.into());
    let mut rest = for_each_entry(archive, |entry| extract(entry, &root))?;
    // The source reports at its end whether it was cut off.
    io::copy(&mut rest, &mut io::sink()).map(drop)
}

fn extract(entry: &mut Entry<'_, impl Read>, root: &Folder) -> io::Result<()> {
    let path = entry.path()?.into_owned();
    let names = names_in(&path)?;
    let Some((name, parents)) = names.split_last() else { return Ok(()) };
    let (parent, mode) = (root.descend(parents)?, entry.header().mode()? & 0o777);
    let mut temporary = tempfile::Builder::new();
    let (temporary, target) = (temporary.prefix(TEMPORARY_PREFIX), parent.path().join(name));
    let link_name = || entry.link_name()?.ok_or_else(|| invalid("the link has no target"));
    let temporary = match entry.header().entry_type() {
        // The owner must be able to add the folder's entries.
        EntryType::Directory => return parent.child(name, mode | 0o700).map(drop),
        EntryType::Symlink => {
            temporary.make_in(parent.path(), |temporary| symlink(link_name()?, temporary))?.into_temp_path()
        }
        EntryType::Link => {
            let original = link_name()?;
            let names = names_in(&original)?;
            let (name, parents) = names.split_last().ok_or_else(|| invalid("the link has no target"))?;
            let folder = root.descend(parents)?;
            temporary
                .make_in(parent.path(), |temporary| fs::hard_link(folder.path().join(name), temporary))?
                .into_temp_path()
        }
        EntryType::Regular => {
            let mut temporary =
                temporary.permissions(Permissions::from_mode(mode)).tempfile_in(parent.path())?;
            if io::copy(entry, temporary.as_file_mut())? < entry.size() {
                return Err(invalid("the archive ends within this file"));
            }
            let modified = UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime()?));
            temporary.as_file().set_modified(modified.unwrap_or(UNIX_EPOCH))?;
            temporary.into_temp_path()
        }
        _ => return Err(invalid("only files, folders and links can be copied")),
    };
    Ok(temporary.persist(target)?)
}

/// An open folder, which stays the same folder whatever is renamed meanwhile.
struct Folder(OwnedFd);

impl Folder {
    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    fn descend(&self, names: &[&OsStr]) -> io::Result<Self> {
        names.iter().try_fold(Self(self.0.try_clone()?), |folder, name| folder.child(name, 0o777))
    }

    /// Opens a subfolder, after creating it if it is missing.
    fn child(&self, name: &OsStr, mode: u32) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open = || rustix::fs::openat(&self.0, name, flags, Mode::empty());
        match open() {
            Err(Errno::NOENT) => {
                rustix::fs::mkdirat(&self.0, name, Mode::from_raw_mode(mode)).and_then(|()| open())
            }
            Err(Errno::NOTDIR | Errno::LOOP) => {
                return Err(invalid(format!(
                    "{name:?} is a file or a link, where the archive needs a folder"
                )));
            }
            opened => opened,
        }
        .map(Self)
        .map_err(io::Error::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An archive of (type, path, link target or contents), with none of `tar::Builder`'s checks.
    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (kind, path, text) in entries {
            let (mut header, is_link) = (Header::new_gnu(), kind.is_symlink() || kind.is_hard_link());
            let (link, contents) = if is_link { (*text, "") } else { ("", *text) };
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
            header.set_entry_type(*kind);
            header.set_mode(0o6755);
            header.set_size(contents.len() as u64);
            header.set_cksum();
            archive.append(&header, contents.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    #[test]
    fn no_archive_writes_outside_its_folder() {
        use EntryType::{Char, Directory, Link, Regular, Symlink};

        let around = tempfile::tempdir().unwrap();
        let (victim, outside) = (around.path().join("victim"), around.path().to_str().unwrap());
        fs::write(&victim, "intact").unwrap();
        let absolute = victim.to_str().unwrap();
        let cases: [(&[_], bool); 9] = [
            (&[(Regular, "../victim", "x")], false),
            (&[(Symlink, "up", ".."), (Regular, "up/victim", "x")], false),
            (&[(Symlink, "up", outside), (Directory, "up/new", "")], false),
            (&[(Link, "hard", "../victim")], false),
            (&[(Symlink, "up", ".."), (Link, "hard", "up/victim")], false),
            (&[(Char, "device", "")], false),
            (&[(Regular, absolute, "x")], true),
            (&[(Symlink, "file", absolute), (Regular, "file", "x")], true),
            (&[(Symlink, "soft", absolute), (Link, "hard", "soft"), (Regular, "hard", "x")], true),
        ];
        for (entries, is_accepted) in cases {
            let target = tempfile::tempdir_in(around.path()).unwrap();
            assert_eq!(unpack(&archive(entries)[..], target.path()).is_ok(), is_accepted, "{entries:?}");
            assert_eq!(fs::read_to_string(&victim).unwrap(), "intact");
            assert_eq!(fs::read_dir(around.path()).unwrap().count(), 2);
        }
    }

    #[test]
    fn set_id_bits_truncated_files_and_endless_names_are_not_extracted() {
        let target = tempfile::tempdir().unwrap();
        let whole = archive(&[(EntryType::Regular, "first", "1"), (EntryType::Regular, "second", "22")]);
        assert!(unpack(&whole[..3 * 512 + 1], target.path()).is_err());
        assert_eq!(fs::read_dir(target.path()).unwrap().count(), 1);
        assert_eq!(fs::metadata(target.path().join("first")).unwrap().permissions().mode() & 0o7000, 0);

        let endless = archive(&[(EntryType::GNULongName, "name", &"x".repeat(2 << 20))]);
        assert!(unpack(&endless[..], target.path()).unwrap_err().to_string().contains("more than 1 MiB"));
    }
}
