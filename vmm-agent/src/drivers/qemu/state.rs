//! A VM's state in two files: `memory`, its RAM byte for byte, and `devices`, all the rest.
//!
//! A VM goes on from them by mapping `memory`, so it is running before any of that has been read, and all
//! that are made from one snapshot share it. QEMU writes such a pair only for a VM whose RAM is a shared
//! file, so the VM is first migrated into a scribe: a second QEMU that has such a file, and never runs.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use porthole_netd::Namespace;
use rustix::fs::{MemfdFlags, SealFlags, SeekFrom};
use serde_json::{Value, json};
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::layers;
use super::machine::{Machine, Memory, MonitorSocket};
use super::qmp::Monitor;
use super::relay::Relay;
use super::stream::{
    SWITCHOVER, await_arrival, await_migration, begin_following, begin_migration, begin_sending,
    finish_migration, leave_memory_out, reached,
};
use crate::cgroup::Cgroup;
use crate::drivers::vm::{Shape, files};
use crate::guest::Guest;
use crate::helper::Frozen;
use crate::memory::{self, Promise};

pub(super) const MEMORY: &str = "memory";
/// It is put in place last, and removed first.
pub(super) const DEVICES: &str = "devices";
const DRAFT: &str = "devices.draft";

const OVERSHOOT_POLL: Duration = Duration::from_millis(50);

pub(super) struct Scribe {
    monitor: Monitor,
    memory: File,
    folder: PathBuf,
}

impl Scribe {
    /// Whatever comes of it, [`dismiss`] must follow.
    pub(super) async fn hire(guest: &Guest, shape: Shape, folder: &Path) -> Result<Self> {
        discard(folder)?;
        let memory = File::create_new(folder.join(MEMORY))?;
        memory.set_len(shape.memory)?;
        files::make_writable(&folder.join(MEMORY), guest.uid)?;
        let (network, (ours, theirs)) = (Namespace::new()?, UnixStream::pair()?);
        let machine = Machine {
            shape,
            memory: Memory::In(memory.try_clone()?.into()),
            disk: layers::blank(shape.disk),
            tap: network.add_idle_tap()?,
            monitor: MonitorSocket::Connected(theirs.into_std()?.into()),
            cgroup: &cgroup_of_scribe(guest),
            network: &network,
        };
        let console = machine.spawn(guest).await?;
        match Monitor::open(ours).await {
            Ok(monitor) => Ok(Self { monitor, memory, folder: folder.into() }),
            Err(error) => Err(error.context(console.last_words().await)),
        }
    }

    /// The VM has been stopped, and can go on once this returns.
    pub(super) async fn take_down(&mut self, vm: &mut Monitor) -> Result<()> {
        begin_sending(vm, self.listen().await?, false).await?;
        finish_migration(vm).await
    }

    /// Copies nearly all of the memory while the VM runs, and then awaits `freeze_programs`. `None` if QEMU has
    /// stopped the VM before that was done. Otherwise [`Scribe::catch_up`] follows.
    pub(super) async fn follow(
        &mut self,
        vm: &mut Monitor,
        freeze_programs: impl Future<Output = Result<Frozen>>,
    ) -> Result<Option<Frozen>> {
        let (mut relay, inlet) = Relay::to(self.listen().await?)?;
        begin_following(vm, inlet, true, Duration::ZERO).await?;
        relay.approach_end(vm).await?;
        let mut freeze_programs = pin!(freeze_programs);
        loop {
            if reached(&vm.order("query-migrate").await?, &[SWITCHOVER]).transpose()?.is_some() {
                return Ok(None);
            }
            if let Ok(frozen) = timeout(OVERSHOOT_POLL, &mut freeze_programs).await {
                relay.finish();
                return frozen.map(Some);
            }
        }
    }

    /// Begins a copy for which the VM stands still throughout. [`Scribe::catch_up`] follows.
    pub(super) async fn begin_at_rest(&mut self, vm: &mut Monitor) -> Result<()> {
        vm.order("stop").await?;
        begin_sending(vm, self.listen().await?, true).await
    }

    /// Stops the VM and copies the rest. At that instant the disk moves on to a new layer, by the arguments
    /// `new_layer` of `blockdev-snapshot`.
    pub(super) async fn catch_up(&self, vm: &mut Monitor, new_layer: Value) -> Result<()> {
        vm.order("stop").await?;
        await_migration(vm, &[SWITCHOVER]).await?;
        vm.execute("blockdev-snapshot", new_layer).await?;
        vm.execute("migrate-continue", json!({ "state": SWITCHOVER })).await?;
        finish_migration(vm).await
    }

    /// Returns where to send the VM.
    async fn listen(&mut self) -> Result<OwnedFd> {
        let (from, to) = std::os::unix::net::UnixStream::pair()?;
        begin_migration(&mut self.monitor, "migrate-incoming", to.into()).await.map(|()| from.into())
    }

    pub(super) async fn write_up(mut self) -> Result<()> {
        finish_migration(&mut self.monitor).await?;
        let devices = File::create_new(self.folder.join(DRAFT))?;
        leave_memory_out(&mut self.monitor, true).await?;
        begin_migration(&mut self.monitor, "migrate", devices.try_clone()?.into()).await?;
        finish_migration(&mut self.monitor).await?;
        let commit = move || {
            self.memory.sync_all().and_then(|()| devices.sync_all())?;
            fs::rename(self.folder.join(DRAFT), self.folder.join(DEVICES))?;
            File::open(&self.folder)?.sync_all()
        };
        Ok(tokio::task::spawn_blocking(commit).await??)
    }
}

pub(super) async fn dismiss(guest: &Guest) -> Result<()> {
    cgroup_of_scribe(guest).destroy().await
}

fn cgroup_of_scribe(guest: &Guest) -> Cgroup {
    guest.cgroup.beside("scribe")
}

/// For a QEMU that has mapped the folder's memory. The VM is left paused.
pub(super) async fn load_devices(monitor: &mut Monitor, folder: &Path) -> Result<()> {
    leave_memory_out(monitor, true).await?;
    begin_migration(monitor, "migrate-incoming", File::open(folder.join(DEVICES))?.into()).await?;
    await_arrival(monitor).await
}

pub(super) fn discard(folder: &Path) -> io::Result<()> {
    let was_whole = fs::exists(folder.join(DEVICES))?;
    for file in [DEVICES, DRAFT, MEMORY] {
        fs::remove_file(folder.join(file))
            .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
    }
    if was_whole { File::open(folder)?.sync_all() } else { Ok(()) }
}

/// Snapshots' memory as the sandboxes made from them map it.
///
/// QEMU opens such a file for writing even to map it privately, so one that a guest had taken over could
/// change its siblings' memory. They get a copy that the kernel has sealed.
#[derive(Default)]
pub(crate) struct SharedMemories(Mutex<HashMap<PathBuf, Weak<SharedMemory>>>);

pub(crate) struct SharedMemory {
    pub(super) file: File,
    _promise: Promise,
}

impl SharedMemories {
    pub(super) async fn of(&self, snapshot: &Path, host: &memory::Memory) -> Result<Arc<SharedMemory>> {
        let mut copies = self.0.lock().await;
        copies.retain(|_, copy| copy.strong_count() > 0);
        if let Some(copy) = copies.get(snapshot).and_then(Weak::upgrade) {
            return Ok(copy);
        }
        let original = File::open(snapshot.join(MEMORY))?;
        let _promise = host.admit(original.metadata()?.blocks() * 512)?;
        let file = tokio::task::spawn_blocking(move || sealed_copy(&original)).await??;
        let copy = Arc::new(SharedMemory { file, _promise });
        copies.insert(snapshot.into(), Arc::downgrade(&copy));
        Ok(copy)
    }
}

fn sealed_copy(mut original: &File) -> io::Result<File> {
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
    rustix::fs::fcntl_add_seals(
        &copy,
        SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
    )?;
    Ok(copy)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn shared_memory_is_whole_and_nobody_can_write_to_it() {
        let original = tempfile::tempfile().unwrap();
        original.set_len(4 << 20).unwrap();
        original.write_all_at(b"data", 2 << 20).unwrap();
        let copy = sealed_copy(&original).unwrap();
        let path = format!("/proc/self/fd/{}", copy.as_raw_fd());
        assert_eq!(fs::read(&path).unwrap(), [&[0; 2 << 20][..], b"data", &[0; (2 << 20) - 4]].concat());
        assert!(File::options().write(true).open(path).unwrap().write_all_at(b"x", 0).is_err());
    }
}
