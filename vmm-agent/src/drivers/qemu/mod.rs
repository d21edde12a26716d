//! The `qemu` driver: a microvm on a tap device, confined by the sandbox's uid and QEMU's seccomp filter.

mod layers;
pub(crate) mod live_migration;
mod machine;
mod relay;
mod saved_state;
mod stream;

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::pin::pin;

use serde_json::Value;
use tokio::net::UnixStream;

use self::machine::{Machine, Memory, MonitorSocket};
use self::saved_state::StateWriter;
use self::stream::{WriteTracking, write_tracking};
use super::console::Console;
use super::guest::{Guest, Launch, Snapshot};
use super::qmp::Monitor;
use super::snapshot_memory;
use super::vm::disk::Disk;
use super::vm::shape::Shape;
use super::vm::{self, files};
use crate::error::{Context, ErrorKind, Result};
use crate::helper::Frozen;
use crate::resources::programs;
use crate::resources::storage::remove_folder;

pub(super) async fn launch(
    launch @ Launch { guest, .. }: Launch<'_>,
    snapshot: Option<Snapshot<'_>>,
) -> Result<Console> {
    // Check for QEMU before spending time on copying an image.
    programs::QEMU.find()?;
    let Some(snapshot) = snapshot else {
        vm::prepare_boot(launch).await?;
        return spawn(launch, Memory::Fresh).await;
    };
    let folder = snapshot.folder();
    vm::prepare_clone(guest, folder)?;
    Disk::in_folder(folder)?.share_with(guest, Shape::load(folder)?.disk)?;
    let image = folder.join(saved_state::MEMORY);
    let memory = match snapshot {
        Snapshot::User(_) => {
            let shared = guest.host.snapshot_memories.get(&image, &guest.host.memory).await?;
            Memory::PrivateFile(guest.snapshot_memory.lock().await.insert(shared).file.try_clone()?.into())
        }
        // A boot snapshot is mostly holes. A shared copy would save little, and grow to the VM's whole size.
        Snapshot::Boot(_) => Memory::SharedFile(snapshot_memory::exclusive_copy(&image).await?.into()),
    };
    let (mut monitor, console) = load(launch, memory, folder).await?;
    monitor.run("cont").await.map(|_| console)
}

pub(super) async fn command(guest: &Guest, name: &str) -> Result<Value> {
    monitor(guest).await?.run(name).await
}

pub(super) async fn pause(guest: &Guest) -> Result<()> {
    let mut vm = monitor(guest).await?;
    vm.run("stop").await?;
    *guest.idle_monitor.lock() = Some(vm);
    Ok(())
}

pub(super) async fn hibernate(guest: &Guest) -> Result<()> {
    let (shape, mut vm) = (Shape::load(&guest.folder)?, monitor(guest).await?);
    let _space = guest.reserve_disk(shape.memory)?;
    let was_running = is_running(&mut vm).await?;
    let save = async {
        let mut writer = StateWriter::spawn(guest, shape, &guest.folder).await?;
        vm.run("stop").await?;
        writer.copy_stopped(&mut vm).await?;
        writer.commit().await
    };
    let saved = save.await.and(saved_state::kill_writer(guest).await);
    if saved.is_err() {
        saved_state::discard(&guest.folder)?;
        return saved.and(restore_run_state(&mut vm, was_running).await);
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
    let _space = guest.reserve_disk(shape.memory + layers::space_to_freeze(&disk))?;
    let was_running = is_running(&mut vm).await?;
    guest.serves_during_copy.send_replace(was_running);
    let save = async {
        fs::create_dir_all(folder)?;
        let mut writer = StateWriter::spawn(guest, shape, folder).await?;
        let (new_layer, merged) =
            layers::prepare_to_freeze(&mut disk, &mut vm, guest.uid, shape.disk).await?;

        // QEMU flushes the disk when it stops the VM. Flushing now keeps that pause short.
        layers::sync(&disk).await?;

        let copy = async {
            let (mut freeze_programs, mut frozen) = (pin!(freeze_programs), None);
            if was_running && write_tracking(&mut vm).await? != WriteTracking::Unreliable {
                frozen = writer.start_live_copy(&mut vm, &mut freeze_programs).await?;
                if frozen.is_none() {
                    tracing::warn!(sandbox = %guest.id, "QEMU stopped the VM before its programs froze; copying it again");
                    restore_run_state(&mut vm, true).await?;
                    saved_state::kill_writer(guest).await?;
                    writer = StateWriter::spawn(guest, shape, folder).await?;
                }
            }
            if frozen.is_none() {
                frozen = Some(freeze_programs.await?);
                writer.start_stopped_copy(&mut vm).await?;
            }
            writer.finish_copy(&mut vm, new_layer).await.map(|()| frozen)
        };
        let (copied, resumed) = (copy.await, restore_run_state(&mut vm, was_running).await);
        // Dropping `Frozen` thaws the guest's programs, which need not wait for the files to be written.
        copied.map(drop).and(resumed)?;

        writer.commit().await?;
        let frozen = layers::seal_frozen(&mut disk, &merged)?;
        disk.link(&frozen, folder)?;
        files::link_read_only(&guest.folder, folder)?;
        shape.save(folder)
    };
    let saved = save.await.and(saved_state::kill_writer(guest).await);
    if saved.is_err() {
        remove_folder(folder).await?;
    }
    saved
}

pub(super) fn has_saved_memory(guest: &Guest) -> bool {
    guest.folder.join(saved_state::DEVICES).exists()
}

pub(super) async fn load_saved_memory(launch @ Launch { guest, .. }: Launch<'_>) -> Result<()> {
    let memory = Memory::PrivateFile(File::open(guest.folder.join(saved_state::MEMORY))?.into());
    load(launch, memory, &guest.folder).await.map(drop)
}

pub(super) fn discard_saved_memory(guest: &Guest) -> Result<()> {
    saved_state::discard(&guest.folder).context("cannot remove the sandbox's saved memory")
}

pub(super) async fn recover(guest: &Guest) -> Result<()> {
    saved_state::kill_writer(guest).await?;
    if has_saved_memory(guest) {
        return Ok(());
    }
    // A migration left waiting at switchover would keep the VM from ever resuming.
    if let Ok(mut vm) = monitor(guest).await
        && let Err(error) = cancel_migration(&mut vm).await
    {
        tracing::warn!(sandbox = %guest.id, "{error}");
    }
    discard_saved_memory(guest)
}

async fn load(launch: Launch<'_>, memory: Memory, folder: &Path) -> Result<(Monitor, Console)> {
    let console = spawn(launch, memory).await?;
    let mut monitor = match monitor(launch.guest).await {
        Ok(monitor) => monitor,
        Err(error) => return Err(error.context(console.failure_line().await)),
    };
    match saved_state::load_devices(&mut monitor, folder).await {
        Ok(()) => Ok((monitor, console)),
        // QEMU exits if it rejects the saved state. A timeout only means that QEMU is slow.
        Err(error) if error.kind == ErrorKind::TimedOut => Err(error),
        Err(error) => Err(error.context(console.failure_line().await).unloadable()),
    }
}

async fn spawn(Launch { guest, slot, .. }: Launch<'_>, memory: Memory) -> Result<Console> {
    vm::require_tun()?;
    files::open_to_vmm(guest)?;
    let path = monitor_path(guest);
    let _ = fs::remove_file(&path);
    let (console, output) = guest.open_console()?;
    let machine = Machine {
        shape: Shape::load(&guest.folder)?,
        memory,
        disk: layers::describe(&Disk::in_folder(&guest.folder)?),
        tap: slot.add_tap(None).await?,
        monitor: MonitorSocket::Listening(
            UnixListener::bind(path).context("cannot make QEMU's monitor socket")?.into(),
        ),
        cgroup: &guest.cgroup,
        network: slot.namespace(),
        console: output,
    };
    machine.spawn(guest).await.map(|()| console)
}

async fn is_running(vm: &mut Monitor) -> Result<bool> {
    Ok(vm.run("query-status").await?["running"] == true)
}

/// Returns a VM to its state before a copy. A paused VM runs for an instant, because QEMU refuses to migrate
/// a VM again until it has run.
async fn restore_run_state(vm: &mut Monitor, was_running: bool) -> Result<()> {
    cancel_migration(vm).await?;
    vm.run("cont").await?;
    if was_running { Ok(()) } else { vm.run("stop").await.map(drop) }
}

async fn cancel_migration(vm: &mut Monitor) -> Result<()> {
    vm.run("migrate_cancel").await?;
    vm.until("query-status", |status| (status["status"] != "finish-migrate").then_some(Ok(()))).await
}

async fn monitor(guest: &Guest) -> Result<Monitor> {
    if let Some(idle) = guest.idle_monitor.lock().take() {
        return Ok(idle);
    }
    Monitor::open(UnixStream::connect(monitor_path(guest)).await.context("QEMU does not answer")?).await
}

/// Relative to the state folder, which is the working directory, because a socket's path is limited to 107
/// bytes.
fn monitor_path(guest: &Guest) -> PathBuf {
    guest.folder.strip_prefix(&guest.host.paths.state_root).unwrap_or(&guest.folder).join("qmp.sock")
}
