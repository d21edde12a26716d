//! Keeps a little of the disk in reserve, since even deleting a sandbox takes a write to the store.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;

const RESERVE_BYTES: u64 = 8 << 20;
/// Enough for one change. A guest that is still writing may take what is freed, so it is not all freed at once.
const SLICE_BYTES: u64 = 256 << 10;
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

    /// Whether the store may grow. What has been spent of the reserve is put back first.
    pub(crate) fn has_room(&self) -> bool {
        let spent = RESERVE_BYTES.saturating_sub(self.held());
        let has_room = self.free_bytes() >= MARGIN_BYTES + spent;
        if has_room && spent > 0 {
            // Not every file system can, and the store must work on those too.
            let _ = self.open().map(|file| {
                rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, RESERVE_BYTES)
                    .or_else(|_| rustix::fs::ftruncate(&file, RESERVE_BYTES))
            });
        }
        has_room
    }

    /// For a write that has to succeed.
    pub(crate) fn make_room(&self) {
        if !self.has_room() && self.free_bytes() < SLICE_BYTES {
            let _ = self.open().map(|file| file.set_len(self.held().saturating_sub(SLICE_BYTES)));
        }
    }

    fn held(&self) -> u64 {
        fs::metadata(&self.reserve).map_or(0, |file| file.len())
    }

    fn open(&self) -> std::io::Result<File> {
        File::options().create(true).append(true).open(&self.reserve)
    }
}
