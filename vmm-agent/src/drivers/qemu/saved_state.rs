//! A VM's saved state, in two files: `memory` is a raw image of its RAM, and `devices` is all other state.
//!
//! A VM is restored by mapping `memory`, so it runs before the file has been read, and clones of one snapshot
//! share the pages. QEMU writes this pair only for a VM whose RAM is a shared file. So the VM is first
//! migrated into a *state writer*: a second QEMU that has such a file, and never runs.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use porthole_netd::Namespace;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::layers;
use super::machine::{Machine, Memory, MonitorSocket};
use super::relay::Relay;
use super::stream::{
    SWITCHOVER, await_incoming, await_migration, begin_migration, begin_precopy, begin_sending,
    finish_migration, ignore_shared_memory, is_at_switchover,
};
use crate::drivers::console::Console;
use crate::drivers::guest::Guest;
use crate::drivers::qmp::Monitor;
use crate::drivers::vm::files;
use crate::drivers::vm::shape::Shape;
use crate::error::{Result, ensure, with_timeout};
use crate::helper::Frozen;
use crate::resources::cgroup::Cgroup;
use crate::resources::storage::ignore_not_found;

pub(super) const MEMORY: &str = "memory";
/// This file marks a complete state, so it is written last and removed first.
pub(super) const DEVICES: &str = "devices";
const DRAFT: &str = "devices.draft";
/// Far above the state of a VM with 255 CPUs.
const MAX_DEVICES_BYTES: u64 = 64 << 20;
const DEVICES_TIMEOUT: Duration = Duration::from_secs(60);

/// How often to check that QEMU has not stopped the VM while the guest is freezing its programs.
const OVERSHOOT_POLL: Duration = Duration::from_millis(50);

pub(super) struct StateWriter {
    monitor: Monitor,
    memory: File,
    folder: PathBuf,
}

impl StateWriter {
    /// The caller must call [`kill_writer`] afterwards, even if this fails.
    pub(super) async fn spawn(guest: &Guest, shape: Shape, folder: &Path) -> Result<Self> {
        discard(folder)?;
        let memory = File::create_new(folder.join(MEMORY))?;
        memory.set_len(shape.memory)?;
        files::make_writable(&folder.join(MEMORY), guest.uid)?;
        let (network, (ours, theirs)) = (Namespace::new()?, UnixStream::pair()?);
        let (console, output) = Console::pipe()?;
        let machine = Machine {
            shape,
            memory: Memory::SharedFile(memory.try_clone()?.into()),
            disk: layers::null_disk(shape.disk),
            tap: network.add_idle_tap()?,
            monitor: MonitorSocket::Connected(theirs.into_std()?.into()),
            cgroup: &writer_cgroup(guest),
            network: &network,
            console: output,
        };
        machine.spawn(guest).await?;
        match Monitor::open(ours).await {
            Ok(monitor) => Ok(Self { monitor, memory, folder: folder.into() }),
            Err(error) => Err(error.context(console.failure_line().await)),
        }
    }

    /// Copies the whole state of a stopped VM. The VM may continue once this returns.
    pub(super) async fn copy_stopped(&mut self, vm: &mut Monitor) -> Result<()> {
        begin_sending(vm, self.listen().await?, false).await?;
        finish_migration(vm).await
    }

    /// Copies nearly all the memory while the VM runs, and then awaits `freeze_programs`. Returns `None` if
    /// QEMU stopped the VM before the programs were frozen. Otherwise [`Self::finish_copy`] must follow.
    pub(super) async fn start_live_copy(
        &mut self,
        vm: &mut Monitor,
        freeze_programs: impl Future<Output = Result<Frozen>>,
    ) -> Result<Option<Frozen>> {
        let (mut relay, qemu_end) = Relay::to(self.listen().await?)?;
        begin_precopy(vm, qemu_end, true, Duration::ZERO).await?;
        relay.relay_until_near_end(vm).await?;
        let mut freeze_programs = pin!(freeze_programs);
        loop {
            if is_at_switchover(&vm.run("query-migrate").await?)? {
                return Ok(None);
            }
            if let Ok(frozen) = timeout(OVERSHOOT_POLL, &mut freeze_programs).await {
                relay.finish();
                return frozen.map(Some);
            }
        }
    }

    /// Stops the VM and starts to copy it. [`Self::finish_copy`] must follow.
    pub(super) async fn start_stopped_copy(&mut self, vm: &mut Monitor) -> Result<()> {
        vm.run("stop").await?;
        begin_sending(vm, self.listen().await?, true).await
    }

    /// Stops the VM and copies the remaining state. At the same instant the disk switches to a new layer:
    /// `new_layer` holds the arguments for `blockdev-snapshot`.
    pub(super) async fn finish_copy(&self, vm: &mut Monitor, new_layer: Value) -> Result<()> {
        vm.run("stop").await?;
        await_migration(vm, &[SWITCHOVER]).await?;
        vm.execute("blockdev-snapshot", new_layer).await?;
        vm.execute("migrate-continue", json!({ "state": SWITCHOVER })).await?;
        finish_migration(vm).await
    }

    /// Makes the writer accept a migration, and returns the socket to send it to.
    async fn listen(&mut self) -> Result<OwnedFd> {
        let (from, to) = std::os::unix::net::UnixStream::pair()?;
        begin_migration(&mut self.monitor, "migrate-incoming", to.into()).await.map(|()| from.into())
    }

    /// Writes `devices`, and makes both files durable.
    pub(super) async fn commit(mut self) -> Result<()> {
        finish_migration(&mut self.monitor).await?;
        ignore_shared_memory(&mut self.monitor, true).await?;
        // Since version 11, QEMU migrates only through a socket or a pipe.
        let ((ours, theirs), mut state) = (UnixStream::pair()?, Vec::new());
        begin_migration(&mut self.monitor, "migrate", theirs.into_std()?.into()).await?;
        let mut ours = ours.take(MAX_DEVICES_BYTES);
        let read = async { Ok(ours.read_to_end(&mut state).await?) };
        let (length, ()) =
            tokio::try_join!(with_timeout(DEVICES_TIMEOUT, read), finish_migration(&mut self.monitor))?;
        ensure!((length as u64) < MAX_DEVICES_BYTES, "the state of the VM's devices is too large");
        let mut devices = File::create_new(self.folder.join(DRAFT))?;
        let commit = move || {
            devices.write_all(&state)?;
            self.memory.sync_all().and_then(|()| devices.sync_all())?;
            fs::rename(self.folder.join(DRAFT), self.folder.join(DEVICES))?;
            File::open(&self.folder)?.sync_all()
        };
        Ok(tokio::task::spawn_blocking(commit).await??)
    }
}

pub(super) async fn kill_writer(guest: &Guest) -> Result<()> {
    writer_cgroup(guest).destroy().await
}

fn writer_cgroup(guest: &Guest) -> Cgroup {
    // The name must not change, so that a new release finds a writer that an older release left behind.
    guest.cgroup.sibling("scribe")
}

/// Loads the device state into a QEMU that has mapped the folder's `memory`. Leaves the VM paused.
pub(super) async fn load_devices(monitor: &mut Monitor, folder: &Path) -> Result<()> {
    ignore_shared_memory(monitor, true).await?;
    let ((mut ours, theirs), mut state) = (UnixStream::pair()?, Vec::new());
    tokio::fs::File::open(folder.join(DEVICES))
        .await?
        .take(MAX_DEVICES_BYTES)
        .read_to_end(&mut state)
        .await?;
    distrust_saved_clock(&mut state);
    begin_migration(monitor, "migrate-incoming", theirs.into_std()?.into()).await?;
    // QEMU closes the socket without reading the description that ends the stream. It exits if it misses more.
    let _ = timeout(DEVICES_TIMEOUT, ours.write_all(&state)).await?;
    drop(ours);
    await_incoming(monitor).await
}

/// Under KVM, the state writer saves its own kvmclock, which has only just started, and the guest's time would jump
/// back to that. With the clock marked unreliable, QEMU derives the time from the guest's memory instead.
fn distrust_saved_clock(state: &mut [u8]) {
    // A subsection's length-prefixed name and its version. Its only field, a boolean, follows.
    const RELIABLE: &[u8] = b"\x1akvmclock/clock_is_reliable\0\0\0\x01";
    let field =
        memchr::memmem::rfind(state, RELIABLE).and_then(|start| state.get_mut(start + RELIABLE.len()));
    if let Some(is_reliable) = field {
        *is_reliable = 0;
    }
}

pub(super) fn discard(folder: &Path) -> io::Result<()> {
    let was_complete = fs::exists(folder.join(DEVICES))?;
    for file in [DEVICES, DRAFT, MEMORY] {
        ignore_not_found(fs::remove_file(folder.join(file)))?;
    }
    if was_complete { File::open(folder)?.sync_all() } else { Ok(()) }
}
