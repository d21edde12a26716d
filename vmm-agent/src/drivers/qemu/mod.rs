//! The `qemu` driver: a microvm on a tap, under the sandbox's own user and QEMU's seccomp filter.

mod layers;
mod machine;
pub(crate) mod migration;
mod qmp;
mod relay;
mod state;
mod stream;

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::pin::pin;

use anyhow::{Context, Result};
use serde_json::Value;
use tokio::net::UnixStream;
use tokio::time::error::Elapsed;

use self::machine::{Machine, Memory, MonitorSocket};
use self::qmp::Monitor;
use self::state::Scribe;
pub(crate) use self::state::{SharedMemories, SharedMemory};
use self::stream::{WriteTracking, write_tracking};
use super::spawn::Console;
use super::vm::disk::Disk;
use super::vm::{self, Shape, files};
use super::{Launch, Launched, Unloadable};
use crate::guest::Guest;
use crate::helper::Frozen;
use crate::requirements;
use crate::storage::{self, remove_folder};

pub(super) async fn launch(launch: Launch<'_>) -> Result<Launched> {
    // Before an image is copied in vain.
    requirements::QEMU.find()?;
    match vm::furnish(launch).await? {
        Some(snapshot) => branch(launch, &snapshot).await.map(|()| Launched::FromSnapshot),
        None => spawn(launch, Memory::Fresh).await.map(Launched::Booting),
    }
}

async fn branch(launch @ Launch { guest, .. }: Launch<'_>, snapshot: &Path) -> Result<()> {
    Disk::in_folder(snapshot)?.branch(guest, Shape::load(snapshot)?.disk)?;
    let memory = guest.site.shared_memories.of(snapshot, &guest.site.memory).await?;
    let mut monitor = load(launch, memory.file.try_clone()?, snapshot).await?;
    *guest.shared_memory.lock().await = Some(memory);
    monitor.order("cont").await.map(drop)
}

pub(super) async fn command(guest: &Guest, name: &str) -> Result<Value> {
    monitor(guest).await?.order(name).await
}

pub(super) async fn hibernate(guest: &Guest) -> Result<()> {
    let (shape, mut vm) = (Shape::load(&guest.folder)?, monitor(guest).await?);
    let _space = storage::reserve_space(guest, shape.memory)?;
    let was_running = is_running(&mut vm).await?;
    let save = async {
        let mut scribe = Scribe::hire(guest, shape, &guest.folder).await?;
        vm.order("stop").await?;
        scribe.take_down(&mut vm).await?;
        scribe.write_up().await
    };
    let saved = save.await.and(state::dismiss(guest).await);
    if saved.is_err() {
        state::discard(&guest.folder)?;
        return saved.and(go_on(&mut vm, was_running).await);
    }
    saved
}

pub(super) async fn snapshot(
    guest: &Guest,
    folder: &Path,
    freeze_programs: impl Future<Output = Result<Frozen>>,
) -> Result<()> {
    let (shape, mut disk, mut vm) =
        (Shape::load(&guest.folder)?, Disk::in_folder(&guest.folder)?, monitor(guest).await?);
    let _space = storage::reserve_space(guest, shape.memory + disk.space_to_freeze())?;
    let was_running = is_running(&mut vm).await?;
    guest.serves_while_copied.send_replace(was_running);
    let save = async {
        fs::create_dir_all(folder)?;
        let mut scribe = Scribe::hire(guest, shape, folder).await?;
        let (new_layer, spent) = disk.prepare_to_freeze(&mut vm, guest.uid, shape.disk).await?;

        // QEMU does this whenever it stops the guest, and then has little left to do.
        disk.sync().await?;

        let copy = async {
            let (mut freeze_programs, mut frozen) = (pin!(freeze_programs), None);
            if was_running && write_tracking(&mut vm).await? != WriteTracking::Unreliable {
                frozen = scribe.follow(&mut vm, &mut freeze_programs).await?;
                if frozen.is_none() {
                    tracing::warn!(sandbox = %guest.id, "the VM stands still to be copied a second time");
                    go_on(&mut vm, true).await?;
                    state::dismiss(guest).await?;
                    scribe = Scribe::hire(guest, shape, folder).await?;
                }
            }
            if frozen.is_none() {
                frozen = Some(freeze_programs.await?);
                scribe.begin_at_rest(&mut vm).await?;
            }
            scribe.catch_up(&mut vm, new_layer).await.map(|()| frozen)
        };
        let (copied, resumed) = (copy.await, go_on(&mut vm, was_running).await);
        // This thaws the programs, which need not wait for the files to be written.
        copied.map(drop).and(resumed)?;

        scribe.write_up().await?;
        let frozen = disk.seal_frozen(&spent)?;
        disk.link(&frozen, folder)?;
        files::link_kernel(&guest.folder, folder)?;
        shape.save(folder)
    };
    let saved = save.await.and(state::dismiss(guest).await);
    if saved.is_err() {
        remove_folder(folder).await?;
    }
    saved
}

pub(super) fn has_saved_memory(guest: &Guest) -> bool {
    guest.folder.join(state::DEVICES).exists()
}

pub(super) async fn load_saved_memory(launch @ Launch { guest, .. }: Launch<'_>) -> Result<()> {
    load(launch, File::open(guest.folder.join(state::MEMORY))?, &guest.folder).await.map(drop)
}

pub(super) fn discard_saved_memory(guest: &Guest) -> Result<()> {
    state::discard(&guest.folder).context("cannot remove the sandbox's saved memory")
}

pub(super) async fn tidy(guest: &Guest) -> Result<()> {
    state::dismiss(guest).await?;
    if has_saved_memory(guest) {
        return Ok(());
    }
    // A copy that waits at its end would keep the VM from ever going on.
    if let Ok(mut vm) = monitor(guest).await
        && let Err(error) = give_up_copy(&mut vm).await
    {
        tracing::warn!(sandbox = %guest.id, "{error:#}");
    }
    discard_saved_memory(guest)
}

async fn load(launch: Launch<'_>, memory: File, folder: &Path) -> Result<Monitor> {
    let console = spawn(launch, Memory::Over(memory.into())).await?;
    let mut monitor = match monitor(launch.guest).await {
        Ok(monitor) => monitor,
        Err(error) => return Err(error.context(console.last_words().await)),
    };
    match state::load_devices(&mut monitor, folder).await {
        Ok(()) => Ok(monitor),
        // It ends when it finds fault with them. One that is merely slow has not.
        Err(error) if error.is::<Elapsed>() => Err(error),
        Err(error) => Err(error.context(console.last_words().await).context(Unloadable)),
    }
}

async fn spawn(Launch { guest, slot, .. }: Launch<'_>, memory: Memory) -> Result<Console> {
    requirements::tun()?;
    files::open_to_vmm(guest)?;
    let path = monitor_path(guest);
    let _ = fs::remove_file(&path);
    let machine = Machine {
        shape: Shape::load(&guest.folder)?,
        memory,
        disk: Disk::in_folder(&guest.folder)?.describe(),
        tap: slot.add_tap(None).await?,
        monitor: MonitorSocket::Listening(
            UnixListener::bind(path).context("cannot make QEMU's monitor socket")?.into(),
        ),
        cgroup: &guest.cgroup,
        network: slot.namespace(),
    };
    machine.spawn(guest).await
}

async fn is_running(vm: &mut Monitor) -> Result<bool> {
    Ok(vm.order("query-status").await?["running"] == true)
}

/// QEMU will not migrate a VM again until it has run, so one that was paused runs for an instant.
async fn go_on(vm: &mut Monitor, was_running: bool) -> Result<()> {
    give_up_copy(vm).await?;
    vm.order("cont").await?;
    if was_running { Ok(()) } else { vm.order("stop").await.map(drop) }
}

async fn give_up_copy(vm: &mut Monitor) -> Result<()> {
    vm.order("migrate_cancel").await?;
    vm.until("query-status", |status| (status["status"] != "finish-migrate").then_some(Ok(()))).await
}

async fn monitor(guest: &Guest) -> Result<Monitor> {
    Monitor::open(UnixStream::connect(monitor_path(guest)).await.context("QEMU does not answer")?).await
}

/// From the state folder, which is the working directory: a socket's path may have only 107 bytes.
fn monitor_path(guest: &Guest) -> PathBuf {
    guest.folder.strip_prefix(guest.site.state.root()).unwrap_or(&guest.folder).join("qmp.sock")
}
