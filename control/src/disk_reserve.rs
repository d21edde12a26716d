//! A file that reserves 8 MiB of disk, so that deletions still work on a full disk: even a deletion writes to the
//! store.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;

const RESERVE_BYTES: u64 = 8 << 20;
/// Enough for one change. The reserve is freed in slices, because a guest that is still writing may take the freed
/// space.
const SLICE_BYTES: u64 = 256 << 10;
/// With less free space than this, the disk counts as full.
const MARGIN_BYTES: u64 = 2 << 20;

#[derive(Clone)]
pub(crate) struct DiskReserve {
    file: PathBuf,
}

impl DiskReserve {
    pub(crate) fn of(folder: &Path) -> Self {
        Self { file: folder.join("reserve") }
    }

    pub(crate) fn free_bytes(&self) -> u64 {
        rustix::fs::statvfs(self.file.with_file_name("")).map_or(0, |disk| disk.f_bavail * disk.f_frsize)
    }

    /// Whether the store may grow. Refills the reserve first if there is room.
    pub(crate) fn has_room(&self) -> bool {
        let missing = RESERVE_BYTES.saturating_sub(self.size());
        let has_room = self.free_bytes() >= MARGIN_BYTES + missing;
        if has_room && missing > 0 {
            // Some file systems lack `fallocate`, and the store must work on them too.
            let _ = self.open().map(|file| {
                rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, RESERVE_BYTES)
                    .or_else(|_| rustix::fs::ftruncate(&file, RESERVE_BYTES))
            });
        }
        has_room
    }

    /// Frees a slice of the reserve if the disk is full, for a write that must succeed.
    pub(crate) fn make_room(&self) {
        if !self.has_room() && self.free_bytes() < SLICE_BYTES {
            let _ = self.open().map(|file| file.set_len(self.size().saturating_sub(SLICE_BYTES)));
        }
    }

    fn size(&self) -> u64 {
        fs::metadata(&self.file).map_or(0, |file| file.len())
    }

    fn open(&self) -> std::io::Result<File> {
        File::options().create(true).append(true).open(&self.file)
    }
}
