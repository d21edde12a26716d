//! Keeps a little of the disk in reserve, since even deleting a sandbox takes a write to the store.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;

const RESERVE_BYTES: u64 = 8 << 20;
/// With less than this free, the disk counts as full.
const MARGIN_BYTES: u64 = 2 << 20;

pub(crate) struct Space {
    reserve: PathBuf,
}

impl Space {
    pub(crate) fn of(folder: &Path) -> Self {
        Self { reserve: folder.join("reserve") }
    }

    pub(crate) fn free_bytes(&self) -> u64 {
        rustix::fs::statvfs(self.reserve.with_file_name("")).map_or(0, |disk| disk.f_bavail * disk.f_frsize)
    }

    /// Whether the store may grow. A reserve that has been spent is made again first.
    pub(crate) fn has_room(&self) -> bool {
        let free = self.free_bytes();
        if self.reserve.exists() || free < 2 * RESERVE_BYTES {
            return self.reserve.exists() && free >= MARGIN_BYTES;
        }
        // Not every file system can, and the store must work on those too.
        let _ = File::create(&self.reserve)
            .map(|file| rustix::fs::fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES));
        true
    }

    /// For a write that has to succeed.
    pub(crate) fn make_room(&self) {
        if !self.has_room() {
            let _ = fs::remove_file(&self.reserve);
        }
    }
}
