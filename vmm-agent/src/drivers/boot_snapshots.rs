//! A cache of snapshots of VMs that have just booted, from which further VMs of the same image start.
//!
//! A snapshot is taken before the VM has learned anything about its sandbox, and serves one tenant only. The cache
//! lasts as long as the host process, so every snapshot has this release's helper and this host's accelerator.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use parking_lot::Mutex;
use porthole_config::sandbox::{Driver, Resources};
use porthole_config::{Name, Size};
use porthole_wire::helper::Trust;
use porthole_wire::images::ImageId;
use porthole_wire::watch::Definition;
use tempfile::TempDir;
use tokio::sync::watch;
use walkdir::WalkDir;

use crate::resources::storage;

/// The first VM waits while all of its memory is read.
const MAX_MEMORY: Size = Size(16 << 30);
/// No snapshot is taken of a VM whose memory is more than this part of the free disk space.
const FREE_SPACE_DIVISOR: u64 = 10;

pub(crate) struct BootSnapshots {
    folder: PathBuf,
    capacity: usize,
    /// Least recently used first.
    entries: Mutex<Vec<Entry>>,
}

struct Entry {
    key: Key,
    /// `None` while the first VM boots, and for good if its [`Vacancy`] is dropped unfilled.
    snapshot: watch::Receiver<Option<Arc<BootSnapshot>>>,
    /// Whether such VMs are booted without another attempt at a snapshot.
    is_unusable: bool,
}

/// Everything that shapes a VM up to its snapshot.
#[derive(PartialEq)]
pub(crate) struct Key {
    tenant: Name,
    driver: Driver,
    resources: Resources,
    oci_image: Option<ImageId>,
    /// The kernel, its modules, and an image folder's disk.
    files: Vec<FileVersion>,
    gateway_root: Option<String>,
}

/// Unlike the time of modification, the time of change cannot be set back.
#[derive(PartialEq)]
struct FileVersion {
    path: PathBuf,
    inode: (u64, u64),
    changed: (i64, i64),
}

/// Deletes its folder when dropped. VMs that started from it have their own links to its files.
pub(crate) struct BootSnapshot(PathBuf);

pub(crate) enum Lookup {
    Found(Arc<BootSnapshot>),
    /// The caller is to boot, and to take the snapshot.
    Vacant(Vacancy),
    /// The caller is only to boot.
    Uncached,
}

/// The right to take a snapshot. Other starts with the same key wait until it is filled or dropped.
pub(crate) struct Vacancy {
    snapshot: BootSnapshot,
    waiters: watch::Sender<Option<Arc<BootSnapshot>>>,
}

impl Key {
    /// `None` for a VM that is always booted. `files` are the files and folders that the VM would copy.
    pub(super) fn new(definition: &Definition, files: &[PathBuf], trust: &Trust) -> Option<Self> {
        let Definition { tenant, spec, oci_image, .. } = definition;
        // Cloud Hypervisor reads all of a snapshot's memory before it runs, which can take longer than a boot.
        let maps_memory = matches!(spec.driver, Driver::Qemu | Driver::Firecracker);
        if !maps_memory || spec.memory_to_start() > MAX_MEMORY.0 {
            return None;
        }
        let existing = files.iter().filter(|path| path.exists());
        let entries = existing.flat_map(|path| WalkDir::new(path).follow_links(true).sort_by_file_name());
        Some(Self {
            tenant: tenant.clone()?,
            driver: spec.driver,
            resources: spec.resources.or(Resources {
                cpus: Some(1),
                memory: Some(Size(spec.memory_to_start())),
                disk: None,
            }),
            oci_image: oci_image.clone(),
            files: entries.map(|entry| FileVersion::of(entry.ok()?.into_path())).collect::<Option<_>>()?,
            gateway_root: trust.gateway_root.as_ref().map(|root| root.pem.clone()),
        })
    }

    fn is_outdated_by(&self, newer: &Self) -> bool {
        self.files.iter().any(|old| newer.files.iter().any(|new| old.path == new.path && old != new))
    }
}

impl FileVersion {
    fn of(path: PathBuf) -> Option<Self> {
        let file = fs::metadata(&path).ok()?;
        Some(Self { path, inode: (file.dev(), file.ino()), changed: (file.ctime(), file.ctime_nsec()) })
    }
}

impl BootSnapshots {
    pub(crate) fn new(folder: PathBuf, capacity: usize) -> Self {
        Self { folder, capacity, entries: Mutex::default() }
    }

    /// Deletes the snapshots of an earlier host process.
    pub(crate) async fn clear(&self) -> io::Result<()> {
        storage::remove_folder(&self.folder).await
    }

    /// Waits if another VM is booting for the same key.
    pub(crate) async fn look_up(&self, key: Key) -> Lookup {
        let mut snapshot = {
            let mut entries = self.entries.lock();
            entries.retain(|entry| !entry.is_abandoned());
            let Some(position) = entries.iter().position(|entry| entry.key == key) else {
                return self.add(&mut entries, key).map_or(Lookup::Uncached, Lookup::Vacant);
            };
            let snapshot = entries[position].snapshot.clone();
            entries[position..].rotate_left(1);
            snapshot
        };
        // If that VM has failed to boot, its waiters boot side by side, and not one after another.
        let taken = snapshot.wait_for(Option::is_some).await.ok().and_then(|taken| taken.clone());
        taken.map_or(Lookup::Uncached, Lookup::Found)
    }

    /// Drops a snapshot that cannot be loaded. If it has never worked, no other is taken in its place.
    pub(crate) fn discard(&self, snapshot: &Arc<BootSnapshot>, has_worked: bool) {
        for entry in self.entries.lock().iter_mut() {
            if entry.taken().is_some_and(|own| Arc::ptr_eq(&own, snapshot)) {
                (entry.snapshot, entry.is_unusable) = (watch::channel(None).1, !has_worked);
            }
        }
    }

    /// Deletes the snapshots that no start is reading, before it returns.
    pub(crate) fn free_disk_space(&self) {
        let is_unused =
            |entry: &mut Entry| entry.snapshot.borrow().as_ref().map(Arc::strong_count) == Some(1);
        let unused = Vec::from_iter(self.entries.lock().extract_if(.., is_unused));
        unused.iter().filter_map(Entry::taken).for_each(|snapshot| _ = fs::remove_dir_all(snapshot.folder()));
    }

    /// Discards the snapshots of other OCI images, whose disks they would keep from being freed.
    pub(crate) fn retain_images(&self, is_kept: impl Fn(&ImageId) -> bool) {
        self.entries.lock().retain(|entry| entry.key.oci_image.as_ref().is_none_or(&is_kept));
    }

    /// `None` if there is no room for a snapshot.
    fn add(&self, entries: &mut Vec<Entry>, key: Key) -> Option<Vacancy> {
        let others = self.capacity.checked_sub(1)?;
        entries.retain(|entry| !entry.key.is_outdated_by(&key));
        fs::create_dir_all(&self.folder).ok()?;
        if key.resources.memory > Some(Size(storage::free_space(&self.folder).ok()? / FREE_SPACE_DIVISOR)) {
            return None;
        }
        let snapshot = BootSnapshot(TempDir::with_prefix_in("vm-", &self.folder).ok()?.keep());
        let (waiters, receiver) = watch::channel(None);
        entries.drain(..entries.len().saturating_sub(others));
        entries.push(Entry { key, snapshot: receiver, is_unusable: false });
        Some(Vacancy { snapshot, waiters })
    }
}

impl Entry {
    fn taken(&self) -> Option<Arc<BootSnapshot>> {
        self.snapshot.borrow().clone()
    }

    fn is_abandoned(&self) -> bool {
        !self.is_unusable && self.snapshot.has_changed().is_err() && self.taken().is_none()
    }
}

impl Vacancy {
    pub(crate) fn folder(&self) -> &Path {
        self.snapshot.folder()
    }

    /// Publishes the snapshot that has been written to [`Self::folder`].
    pub(crate) fn fill(self) -> Arc<BootSnapshot> {
        let snapshot = Arc::new(self.snapshot);
        self.waiters.send_replace(Some(Arc::clone(&snapshot)));
        snapshot
    }
}

impl BootSnapshot {
    pub(crate) fn folder(&self) -> &Path {
        &self.0
    }
}

impl Drop for BootSnapshot {
    fn drop(&mut self) {
        let folder = std::mem::take(&mut self.0);
        tokio::task::spawn_blocking(|| fs::remove_dir_all(folder));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn key(tenant: &str) -> Key {
        Key {
            tenant: tenant.parse().unwrap(),
            driver: Driver::Qemu,
            resources: Resources::default(),
            oci_image: None,
            files: Vec::new(),
            gateway_root: None,
        }
    }

    /// Whether the tenant's snapshot was cached. If not, it is now.
    async fn start(cache: &BootSnapshots, tenant: &str) -> bool {
        match cache.look_up(key(tenant)).await {
            Lookup::Found(_) => return true,
            Lookup::Vacant(vacancy) => drop(vacancy.fill()),
            Lookup::Uncached => {}
        }
        false
    }

    #[tokio::test]
    async fn the_least_recently_used_snapshot_makes_room() {
        let folder = TempDir::new().unwrap();
        for (capacity, hits) in [(2, "..x.x."), (0, "......")] {
            let cache = BootSnapshots::new(folder.path().into(), capacity);
            for (tenant, hit) in ["a", "b", "a", "c", "a", "b"].into_iter().zip(hits.chars()) {
                assert_eq!(start(&cache, tenant).await, hit == 'x', "{tenant} of {capacity}");
            }
        }
    }

    #[tokio::test]
    async fn a_start_waits_for_the_first_boot_and_is_released_if_that_fails() {
        let folder = TempDir::new().unwrap();
        let cache = BootSnapshots::new(folder.path().into(), 1);
        for succeeds in [false, true] {
            let Lookup::Vacant(vacancy) = cache.look_up(key("a")).await else { panic!("it is not vacant") };
            let mut second = Box::pin(cache.look_up(key("a")));
            assert!((&mut second).now_or_never().is_none());
            if succeeds {
                drop(vacancy.fill())
            } else {
                drop(vacancy)
            }
            match second.await {
                Lookup::Found(_) => assert!(succeeds),
                Lookup::Uncached => assert!(!succeeds),
                Lookup::Vacant(_) => panic!("a waiter was told to take the snapshot"),
            }
        }
    }

    #[tokio::test]
    async fn a_snapshot_that_has_never_worked_is_not_taken_again() {
        for has_worked in [true, false] {
            let folder = TempDir::new().unwrap();
            let cache = BootSnapshots::new(folder.path().into(), 1);
            let Lookup::Vacant(vacancy) = cache.look_up(key("a")).await else { panic!("it is not vacant") };
            cache.discard(&vacancy.fill(), has_worked);
            assert_eq!([start(&cache, "a").await, start(&cache, "a").await], [false, has_worked]);
        }
    }

    #[tokio::test]
    async fn freeing_disk_space_spares_the_snapshots_in_use() {
        let folder = TempDir::new().unwrap();
        let cache = BootSnapshots::new(folder.path().into(), 2);
        assert!(!start(&cache, "a").await && !start(&cache, "b").await);
        let _in_use = cache.look_up(key("a")).await;
        cache.free_disk_space();
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        assert!(start(&cache, "a").await && !start(&cache, "b").await);
    }
}
