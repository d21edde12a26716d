//! In-memory copies of snapshots' RAM images, for QEMU to map. A copy that clones share is sealed.
//!
//! QEMU opens a memory file for writing even to map it privately. With the snapshot's own file, a compromised
//! QEMU could therefore change the memory of the other clones.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use rustix::fs::{MemfdFlags, SealFlags, SeekFrom};
use tokio::sync::Mutex;

use crate::error::Result;
use crate::resources::memory::{Memory, Reservation};

#[derive(Default)]
pub(crate) struct SnapshotMemoryCache(Mutex<HashMap<PathBuf, Weak<SnapshotMemory>>>);

/// A sealed copy of one snapshot's memory. It counts against the host's memory until the last clone drops it.
pub(crate) struct SnapshotMemory {
    pub(super) file: File,
    _reservation: Reservation,
}

impl SnapshotMemoryCache {
    pub(super) async fn get(&self, image: &Path, host: &Memory) -> Result<Arc<SnapshotMemory>> {
        let mut copies = self.0.lock().await;
        copies.retain(|_, copy| copy.strong_count() > 0);
        if let Some(copy) = copies.get(image).and_then(Weak::upgrade) {
            return Ok(copy);
        }
        let original = File::open(image)?;
        // The copy's holes count too: the kernel fills in each page that a clone touches.
        let _reservation = host.admit(original.metadata()?.len())?;
        let file = tokio::task::spawn_blocking(move || sealed_copy(&original)).await??;
        let copy = Arc::new(SnapshotMemory { file, _reservation });
        copies.insert(image.into(), Arc::downgrade(&copy));
        Ok(copy)
    }
}

/// A copy that is to be one VM's RAM, and so takes no memory beyond that VM's own.
pub(super) async fn exclusive_copy(image: &Path) -> Result<File> {
    let original = File::open(image)?;
    Ok(tokio::task::spawn_blocking(move || copy_with_seals(&original, SealFlags::empty())).await??)
}

fn sealed_copy(original: &File) -> io::Result<File> {
    copy_with_seals(original, SealFlags::WRITE)
}

fn copy_with_seals(mut original: &File, seals: SealFlags) -> io::Result<File> {
    let mut copy =
        File::from(rustix::fs::memfd_create("snapshot", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    copy.set_len(original.metadata()?.len())?;
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(original, SeekFrom::Data(end)) {
            Err(rustix::io::Errno::NXIO) => break,
            start => start?,
        };
        end = rustix::fs::seek(original, SeekFrom::Hole(start))?;
        original.seek(io::SeekFrom::Start(start)).and(copy.seek(io::SeekFrom::Start(start)))?;
        io::copy(&mut original.take(end - start), &mut copy)?;
    }
    rustix::fs::fcntl_add_seals(&copy, seals | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(copy)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_sealed_copy_is_complete_and_cannot_be_written() {
        let original = tempfile::tempfile().unwrap();
        original.set_len(4 << 20).unwrap();
        original.write_all_at(b"data", 2 << 20).unwrap();
        let copy = sealed_copy(&original).unwrap();
        let path = format!("/proc/self/fd/{}", copy.as_raw_fd());
        assert_eq!(fs::read(&path).unwrap(), [&[0; 2 << 20][..], b"data", &[0; (2 << 20) - 4]].concat());
        assert!(File::options().write(true).open(path).unwrap().write_all_at(b"x", 0).is_err());
    }
}
