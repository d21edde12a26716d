//! What a driver is given to work on: one guest, and the host's resources that guests share.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use porthole_config::{SandboxId, settings};
use porthole_netd::Slot;
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

use super::boot_snapshots::BootSnapshots;
use super::console::Console;
use super::qmp::Monitor;
use super::snapshot_memory::{SnapshotMemory, SnapshotMemoryCache};
use crate::error::Result;
use crate::images::ImageCache;
use crate::lifecycle::Exit;
use crate::paths::Paths;
use crate::resources::cgroup::Cgroup;
use crate::resources::memory::{Memory, Reservation, Reservations};
use crate::resources::storage::{self, ignore_not_found};

/// The disk space that is always left free, for the store and for running VMs.
const DISK_HEADROOM: u64 = 64 << 20;
/// How long to wait for the last output of a VMM that has exited.
const CONSOLE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Guest {
    pub(crate) id: SandboxId,
    pub(crate) uid: u32,
    pub(crate) folder: PathBuf,
    pub(crate) cgroup: Cgroup,
    pub(crate) host: Arc<HostResources>,
    pub(crate) mount_count: usize,
    /// The snapshot memory that this clone has mapped. Holding it keeps it cached for further clones.
    pub(crate) snapshot_memory: Mutex<Option<Arc<SnapshotMemory>>>,
    /// True while a snapshot or migration copies the guest and the guest still accepts connections.
    pub(crate) serves_during_copy: watch::Sender<bool>,
    /// A VM's serial console, while its VMM runs.
    pub(crate) console: parking_lot::Mutex<Option<Console>>,
    /// The connection on which QEMU was paused, so that the wake need not open one.
    pub(crate) idle_monitor: parking_lot::Mutex<Option<Monitor>>,
}

pub(crate) struct HostResources {
    pub(crate) paths: Paths,
    pub(crate) memory: Memory,
    pub(crate) images: Arc<ImageCache>,
    pub(crate) boot_snapshots: BootSnapshots,
    /// `[host] kernel`
    pub(super) kernel: Option<PathBuf>,
    pub(super) snapshot_memories: SnapshotMemoryCache,
    /// The disk space that saves and copies in progress may still write.
    disk: Reservations,
}

#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    pub(crate) guest: &'a Guest,
    pub(crate) definition: &'a Definition,
    pub(crate) slot: &'a Slot,
}

/// The folder of a saved VM that a new VM starts from.
#[derive(Clone, Copy)]
pub(crate) enum Snapshot<'a> {
    /// One that a user has taken, or that a fork has.
    User(&'a Path),
    Boot(&'a Path),
}

impl<'a> Snapshot<'a> {
    pub(super) fn folder(self) -> &'a Path {
        let (Self::User(folder) | Self::Boot(folder)) = self;
        folder
    }
}

impl Guest {
    /// Ends the guest's processes, and frees what was kept for them.
    pub(crate) async fn kill(&self) -> Result<()> {
        self.cgroup.destroy().await?;
        *self.snapshot_memory.lock().await = None;
        *self.console.lock() = None;
        *self.idle_monitor.lock() = None;
        Ok(())
    }

    pub(crate) fn reserve_disk(&self, bytes: u64) -> Result<Reservation> {
        self.host.reserve_disk(&self.folder, bytes)
    }

    /// Gives the VM a new console. Also returns the end that its VMM is to write to.
    pub(super) fn open_console(&self) -> Result<(Console, OwnedFd)> {
        let (console, output) = Console::fifo(&self.folder)?;
        Ok((self.console.lock().insert(console).clone(), output))
    }

    /// Waits until the guest's last process has exited, or its kernel has announced its end. Some VMMs keep running
    /// after that announcement.
    pub(crate) async fn wait_for_exit(&self) -> io::Result<Exit> {
        let mut console = self.console.lock().clone();
        let mut announced = async || console.as_mut()?.announced_exit().await;
        tokio::select! {
            Some(exit) = announced() => return Ok(exit),
            emptied = self.cgroup.wait_until_empty() => ignore_not_found(emptied)?,
        }
        Ok(timeout(CONSOLE_TIMEOUT, announced()).await.ok().flatten().unwrap_or(Exit::Crash))
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.cgroup.is_populated() && !self.console.lock().as_ref().is_some_and(Console::has_announced_exit)
    }

    pub(crate) fn slot_path(&self) -> PathBuf {
        self.host.paths.slots.join(self.id.as_str())
    }
}

impl HostResources {
    pub(crate) fn new(paths: Paths, settings: &settings::Host) -> Self {
        let (memory, images) =
            (Memory::new(settings.memory), Arc::new(ImageCache::new(paths.images.clone())));
        Self {
            boot_snapshots: BootSnapshots::new(paths.boot_snapshots.clone(), settings.boot_snapshots.into()),
            paths,
            memory,
            images,
            kernel: settings.kernel.clone(),
            snapshot_memories: Default::default(),
            disk: Default::default(),
        }
    }

    /// Reserves disk space before a large write, so that concurrent writers cannot count on the same space.
    pub(crate) fn reserve_disk(&self, folder: &Path, bytes: u64) -> Result<Reservation> {
        let reserve = || {
            let free = storage::free_space(folder)?.saturating_sub(DISK_HEADROOM);
            Result::<_>::Ok(self.disk.reserve(bytes.max(1), free))
        };
        if let Ok(reservation) = reserve()? {
            return Ok(reservation);
        }
        self.boot_snapshots.free_disk_space();
        reserve()?.map_err(|spare| {
            let (needed, spare) = (bytes.div_ceil(1 << 20).max(1), spare >> 20);
            let reason = format!(
                "the host's disk is too full: this may take {needed} MiB, and {spare} MiB can be spared"
            );
            Refusal::DiskFull(reason).into()
        })
    }
}
