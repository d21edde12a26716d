//! Describes files: their metadata and, on request, their owners' names and their extended attributes.

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

use porthole_guest::accounts;
use porthole_helper_protocol::{Attributes, FileDetails, FileInfo};

/// A file with more than this in its attributes is described without them.
const MAX_ATTRIBUTE_BYTES: usize = 16 * 1024;

static PASSWD: LazyLock<String> = LazyLock::new(|| fs::read_to_string("/etc/passwd").unwrap_or_default());
static GROUPS: LazyLock<String> = LazyLock::new(|| fs::read_to_string("/etc/group").unwrap_or_default());

/// Does not follow a link.
pub(super) fn describe(path: &Path) -> io::Result<FileInfo> {
    Ok(with_details(path, &fs::symlink_metadata(path)?))
}

pub(super) fn describe_target(path: &Path) -> io::Result<FileInfo> {
    Ok(with_details(path, &fs::metadata(path)?))
}

pub(super) fn with_details(path: &Path, metadata: &Metadata) -> FileInfo {
    let resolve = || Some((text(path.canonicalize().ok()?), fs::metadata(path).ok()?.mode()));
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let details = FileDetails {
        path: text(absolute.components().as_path()),
        owner: accounts::name_of(metadata.uid(), &PASSWD),
        group: accounts::name_of(metadata.gid(), &GROUPS),
        attributes: attributes(path).ok().filter(are_small).unwrap_or_default(),
        resolved: metadata.is_symlink().then(resolve).flatten(),
    };
    FileInfo { details: Some(details), ..without_details(path, metadata) }
}

pub(super) fn without_details(path: &Path, metadata: &Metadata) -> FileInfo {
    FileInfo {
        name: text(path.file_name().unwrap_or(path.as_os_str())),
        mode: metadata.mode(),
        size: metadata.len(),
        uid: metadata.uid(),
        gid: metadata.gid(),
        modified_millis: metadata
            .mtime()
            .saturating_mul(1000)
            .saturating_add(metadata.mtime_nsec() / 1_000_000),
        link_target: metadata.is_symlink().then(|| fs::read_link(path).ok()).flatten().map(text),
        details: None,
    }
}

fn attributes(path: &Path) -> io::Result<Attributes> {
    let buffer = || Vec::<u8>::with_capacity(MAX_ATTRIBUTE_BYTES);
    let mut names = buffer();
    rustix::fs::listxattr(path, rustix::buffer::spare_capacity(&mut names))?;
    let read = |name| {
        let (name, mut value) = (OsStr::from_bytes(name), buffer());
        rustix::fs::getxattr(path, name, rustix::buffer::spare_capacity(&mut value))?;
        Ok((text(name), text(OsStr::from_bytes(&value))))
    };
    names.split(|byte| *byte == 0).filter(|name| name.starts_with(b"user.")).map(read).collect()
}

fn are_small(attributes: &Attributes) -> bool {
    attributes.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() <= MAX_ATTRIBUTE_BYTES
}

fn text(bytes: impl AsRef<OsStr>) -> String {
    bytes.as_ref().to_string_lossy().into()
}
