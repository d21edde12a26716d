//! Reads an untrusted tar archive in bounded memory. The `tar` crate alone would buffer a long name or a PAX header of
//! any size.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path};
use std::rc::Rc;

/// The most bytes between one entry's data and the next one's.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const BLOCK_BYTES: u64 = 512;

pub type Entry<'a, R> = tar::Entry<'a, Limited<R>>;

/// A reader that fails once it has used up a budget.
pub struct Limited<R> {
    source: R,
    position: u64,
    budget: Rc<Cell<u64>>,
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut length = self.source.read(buffer)?;
        // `umoci insert` ends a layer without padding its last file. Missing data is never filled in.
        if length == 0 && self.budget.get() <= MAX_HEADER_BYTES {
            length = buffer.len().min((self.position.next_multiple_of(BLOCK_BYTES) - self.position) as usize);
            buffer[..length].fill(0);
        }
        self.position += length as u64;
        let left = self.budget.get().checked_sub(length as u64);
        self.budget.set(left.ok_or_else(|| invalid("an entry's header has more than 1 MiB"))?);
        Ok(length)
    }
}

/// Calls `visit` with each entry, and adds the entry's path to its errors. Returns the source, which may have more
/// bytes after the archive's end.
pub fn for_each_entry<R: Read>(
    source: R,
    mut visit: impl FnMut(&mut Entry<'_, R>) -> io::Result<()>,
) -> io::Result<R> {
    let budget = Rc::new(Cell::new(MAX_HEADER_BYTES));
    let mut archive = tar::Archive::new(Limited { source, position: 0, budget: Rc::clone(&budget) });
    for entry in archive.entries()? {
        let mut entry = entry.map_err(|error| match error.kind() {
            ErrorKind::Other => invalid(format!("it is not a valid tar archive: {error}")),
            _ => error,
        })?;
        if !entry.header().entry_type().is_pax_global_extensions() {
            budget.set(u64::MAX);
            visit(&mut entry).map_err(|error| {
                let path = String::from_iter(String::from_utf8_lossy(&entry.path_bytes()).chars().take(200));
                io::Error::new(error.kind(), format!("{path:?}: {error}"))
            })?;
        }
        // Data that `visit` has left unread counts as part of the next header.
        budget.set(MAX_HEADER_BYTES);
    }
    Ok(archive.into_inner().source)
}

/// The names in an entry's path, which is taken as relative to the archive's root even if it starts with a slash.
pub fn names_in(path: &Path) -> io::Result<Vec<&OsStr>> {
    let name = |component| match component {
        Component::Normal(name) => Some(Ok(name)),
        Component::ParentDir => Some(Err(invalid("a path in an archive cannot contain `..`"))),
        Component::RootDir | Component::CurDir | Component::Prefix(_) => None,
    };
    path.components().filter_map(name).collect()
}

pub fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message.into())
}
