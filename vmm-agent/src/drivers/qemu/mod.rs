//! The `qemu` driver: a microvm on a tap, under the sandbox's own user and QEMU's seccomp filter.
//!
//! An image is a folder with `kernel`, `root.img` (ext4) and, if the kernel needs them, `modules/`.

mod disk;
mod files;
mod initramfs;
mod machine;
mod qcow2;
mod qmp;
mod state;

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use porthole_config::Size;
use serde_json::Value;
use tokio::net::UnixStream;

use self::disk::Disk;
pub(super) use self::machine::Shape;
use self::machine::{Machine, Memory, MonitorSocket};
use self::qmp::Monitor;
use self::state::Scribe;
pub(crate) use self::state::SharedMemories;
use super::spawn::Console;
use super::{Launch, Launched};
use crate::guest::Guest;
use crate::requirements;
use crate::site::remove_folder;

pub(super) const DEFAULT_MEMORY: u64 = 256 << 20;
const ROOT_DISK: &str = "root.img";

/// The first start takes all that it needs from the image or the snapshot, which can then go.
pub(super) async fn launch(launch @ Launch { guest, definition, .. }: Launch<'_>) -> Result<Launched> {
    // Before an image is copied in vain.
    requirements::QEMU.find()?;
    let resources = definition.spec.resources;
    let disk = match (Disk::in_folder(&guest.folder)?.exists(), &definition.origin) {
        (true, _) => Disk::in_folder(&guest.folder)?.size()?,
        (false, Some(snapshot)) => {
            return branch(launch, &guest.site.folder_of_snapshot(snapshot))
                .await
                .map(|()| Launched::FromSnapshot);
        }
        (false, None) => {
            let image = definition.spec.image.as_deref().context("the sandbox has no image")?;
            for file in [files::KERNEL, ROOT_DISK] {
                ensure!(
                    image.join(file).is_file(),
                    "{image:?} is no image: it has no `{file}`; `./dev image` builds one"
                );
            }
            files::copy_kernel(image, &guest.folder).await?;
            Disk::copy_from(&image.join(ROOT_DISK), guest, resources.disk).await?
        }
    };
    let whole = |size: Option<Size>| size.map(|Size(bytes)| bytes.next_multiple_of(1 << 20));
    let shape = Shape {
        cpus: resources.cpus.unwrap_or(1),
        memory: whole(resources.memory).unwrap_or(DEFAULT_MEMORY),
        disk: whole(resources.disk).unwrap_or(0).max(disk),
    };
    if shape.disk > disk {
        Disk::in_folder(&guest.folder)?.grow(guest.uid, shape.disk)?;
    }
    shape.save(&guest.folder)?;
    spawn(launch, Memory::Fresh).await.map(Launched::Booting)
}

async fn branch(launch @ Launch { guest, .. }: Launch<'_>, snapshot: &Path) -> Result<()> {
    let shape =
        Shape::load(snapshot).context("the snapshot that the sandbox is made from has been deleted")?;
    files::require_space(&guest.folder, 0)?;
    shape.save(&guest.folder)?;
    files::link_kernel(snapshot, &guest.folder)?;
    Disk::in_folder(snapshot)?.branch(guest, shape.disk)?;
    let memory = guest.site.shared_memories.of(snapshot).await?;
    let mut monitor = load(launch, memory.try_clone()?, snapshot).await?;
    *guest.shared_memory.lock().await = Some(memory);
    monitor.order("cont").await.map(drop)
}

pub(super) async fn command(guest: &Guest, name: &str) -> Result<Value> {
    monitor(guest).await?.order(name).await
}

pub(super) async fn hibernate(guest: &Guest) -> Result<()> {
    let (shape, mut vm) = (Shape::load(&guest.folder)?, monitor(guest).await?);
    files::require_space(&guest.folder, shape.memory)?;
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
        go_on(&mut vm, was_running).await?;
    }
    saved
}

pub(super) async fn snapshot(guest: &Guest, folder: &Path) -> Result<()> {
    let (shape, mut disk, mut vm) =
        (Shape::load(&guest.folder)?, Disk::in_folder(&guest.folder)?, monitor(guest).await?);
    files::require_space(&guest.folder, shape.memory + disk.space_to_freeze())?;
    let was_running = is_running(&mut vm).await?;
    let save = async {
        fs::create_dir_all(folder)?;
        let mut scribe = Scribe::hire(guest, shape, folder).await?;
        let freeze = disk.prepare_to_freeze(&mut vm, guest.uid, shape.disk).await?;

        // The guest stands still for this, however many are made from the snapshot.
        let copy = async {
            vm.order("stop").await?;
            vm.execute("blockdev-snapshot", freeze).await?;
            scribe.take_down(&mut vm).await
        };
        copy.await.and(go_on(&mut vm, was_running).await)?;

        scribe.write_up().await?;
        disk.share_frozen(folder)?;
        files::link_kernel(&guest.folder, folder)?;
        shape.save(folder)
    };
    let saved = save.await.and(state::dismiss(guest).await);
    if saved.is_err() {
        remove_folder(folder).await?;
    }
    saved
}

pub(crate) fn has_saved_memory(guest: &Guest) -> bool {
    guest.folder.join(state::DEVICES).exists()
}

/// Leaves the VM paused. What was saved is then spent, since the disk is about to move on from it.
pub(crate) async fn load_saved_memory(launch @ Launch { guest, .. }: Launch<'_>) -> Result<()> {
    load(launch, File::open(guest.folder.join(state::MEMORY))?, &guest.folder).await?;
    discard_saved_memory(guest)
}

pub(crate) fn discard_saved_memory(guest: &Guest) -> Result<()> {
    state::discard(&guest.folder).context("cannot remove the sandbox's saved memory")
}

/// Clears away what a host that died while saving has left.
pub(crate) async fn tidy(guest: &Guest) -> Result<()> {
    state::dismiss(guest).await?;
    if has_saved_memory(guest) { Ok(()) } else { discard_saved_memory(guest) }
}

async fn load(launch: Launch<'_>, memory: File, folder: &Path) -> Result<Monitor> {
    let console = spawn(launch, Memory::Over(memory.into())).await?;
    let load = async {
        let mut monitor = monitor(launch.guest).await?;
        state::load_devices(&mut monitor, folder).await.map(|()| monitor)
    };
    match load.await {
        Ok(monitor) => Ok(monitor),
        Err(error) => Err(error.context(format!("cannot load the saved VM: {}", console.last_words().await))),
    }
}

async fn spawn(Launch { guest, slot, .. }: Launch<'_>, memory: Memory) -> Result<Console> {
    requirements::tun()?;
    files::open_to_qemu(guest)?;
    let path = monitor_path(guest);
    let _ = fs::remove_file(&path);
    let machine = Machine {
        shape: Shape::load(&guest.folder)?,
        memory,
        disk: Disk::in_folder(&guest.folder)?.describe(),
        tap: slot.add_tap().await?,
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
    vm.order("migrate_cancel").await?;
    vm.until("query-status", |status| (status["status"] != "finish-migrate").then_some(Ok(()))).await?;
    vm.order("cont").await?;
    if was_running { Ok(()) } else { vm.order("stop").await.map(drop) }
}

async fn monitor(guest: &Guest) -> Result<Monitor> {
    Monitor::open(UnixStream::connect(monitor_path(guest)).await.context("QEMU does not answer")?).await
}

/// From the state folder, which is the working directory: a socket's path may have only 107 bytes.
fn monitor_path(guest: &Guest) -> PathBuf {
    guest.folder.strip_prefix(guest.site.state.root()).unwrap_or(&guest.folder).join("qmp.sock")
}
