//! The shared driver for VMMs with a REST API: Firecracker and Cloud Hypervisor. A [`Vmm`] holds their
//! differences.
//!
//! Every clone has the same tap name, in its own namespace, and the same relative file paths. Both VMMs
//! require that for restoring one snapshot many times.

mod api;
pub(super) mod cloud_hypervisor;
pub(super) mod firecracker;
mod jail;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use porthole_config::sandbox::Resources;
use serde_json::Value;
use tokio::net::UnixStream;
use tokio::process::Command;

use self::api::Call;
use self::jail::Jail;
use super::console::Console;
use super::guest::{Guest, Launch};
use super::spawn::{Confinement, User, spawn};
use super::vm::disk::Disk;
use super::vm::shape::Shape;
use super::vm::{self, files, kvm};
use crate::error::{Context, ErrorKind, Result, bail};
use crate::helper::Frozen;
use crate::resources::storage::{self, remove_folder};

const DISK: &str = "disk.0";
/// The subfolder of a sandbox or snapshot that holds a VM's saved state. It is renamed into place when
/// complete.
const SAVED: &str = "saved";
const DRAFT: &str = "saved.draft";

const SOCKET_TIMEOUT: Duration = Duration::from_secs(30);
const SOCKET_POLL: Duration = Duration::from_millis(2);

pub(crate) struct Vmm {
    pub(super) command: fn(&Guest) -> Result<Command>,
    drops_root_itself: bool,
    /// Relative to the jail, as are `saved_files`.
    socket: &'static str,
    saved_files: &'static [&'static str],
    /// The second argument is whether the VM has an OCI image's disk.
    boot: fn(Shape, bool) -> Vec<Call>,
    /// The response must have a `state` field.
    describe: fn() -> Call,
    pause: fn() -> Call,
    resume: fn() -> Call,
    save: fn() -> Call,
    /// Leaves the VM paused.
    load: fn() -> Call,
}

impl Vmm {
    pub(super) async fn launch(
        &self,
        launch @ Launch { guest, .. }: Launch<'_>,
        snapshot: Option<&Path>,
    ) -> Result<Console> {
        // Check for the VMM before spending time on copying an image.
        (self.command)(guest)?;
        let Some(snapshot) = snapshot else {
            vm::prepare_boot(launch).await?;
            let console = self.start(launch, Vec::new()).await?;
            for call in (self.boot)(Shape::load(&guest.folder)?, files::image_disk(&guest.folder).is_some()) {
                if let Err(error) = self.call(guest, call).await {
                    bail!("{error}; its output: {}", console.failure_line().await);
                }
            }
            return Ok(console);
        };
        vm::prepare_clone(guest, snapshot)?;
        Disk::copy_from(&snapshot.join(DISK), guest, None).await?;
        let console = self.load(launch, snapshot).await?;
        self.set_paused(guest, false).await.map(|()| console)
    }

    pub(super) async fn is_paused(&self, guest: &Guest) -> Result<bool> {
        Ok(self.call(guest, (self.describe)()).await?["state"] != "Running")
    }

    /// Checks the state first, because Cloud Hypervisor refuses to pause a paused VM or resume a running VM.
    pub(super) async fn set_paused(&self, guest: &Guest, is_paused: bool) -> Result<()> {
        if self.is_paused(guest).await? != is_paused {
            self.call(guest, if is_paused { (self.pause)() } else { (self.resume)() }).await?;
        }
        Ok(())
    }

    pub(super) async fn hibernate(&self, guest: &Guest) -> Result<()> {
        let _space = guest.reserve_disk(Shape::load(&guest.folder)?.memory)?;
        let was_paused = self.is_paused(guest).await?;
        let save = async {
            self.set_paused(guest, true).await?;
            self.call(guest, (self.save)().with_long_timeout()).await?;
            // Neither VMM flushes the disk when it saves a VM.
            storage::sync(&guest.folder.join(DISK)).await?;
            self.commit_saved(guest, &guest.folder).await
        };
        let saved = save.await;
        if saved.is_err() {
            Jail::of(guest).remove(self.saved_files);
            discard_saved_memory(guest)?;
            return saved.and(self.set_paused(guest, was_paused).await);
        }
        saved
    }

    /// Copies the whole disk, which is cheap only on a file system with reflinks.
    pub(super) async fn snapshot(
        &self,
        guest: &Guest,
        folder: &Path,
        freeze: impl Future<Output = Result<Frozen>>,
    ) -> Result<()> {
        let (shape, disk) = (Shape::load(&guest.folder)?, guest.folder.join(DISK));
        let _space = guest.reserve_disk(shape.memory + fs::metadata(&disk)?.blocks() * 512)?;
        let was_paused = self.is_paused(guest).await?;
        let save = async {
            fs::create_dir_all(folder)?;
            let frozen = freeze.await?;
            let copy = async {
                self.set_paused(guest, true).await?;
                self.call(guest, (self.save)().with_long_timeout()).await?;
                storage::copy(&disk, &folder.join(DISK)).await
            };
            copy.await.and(self.set_paused(guest, was_paused).await)?;
            drop(frozen);
            storage::sync(&folder.join(DISK)).await?;
            self.commit_saved(guest, folder).await?;
            files::link_read_only(&guest.folder, folder)?;
            shape.save(folder)
        };
        let saved = save.await;
        if saved.is_err() {
            Jail::of(guest).remove(self.saved_files);
            remove_folder(folder).await?;
        }
        saved
    }

    pub(super) async fn load(&self, launch: Launch<'_>, folder: &Path) -> Result<Console> {
        let saved = self.saved_files.iter().map(|name| folder.join(SAVED).join(name)).collect();
        let console = self.start(launch, saved).await?;
        let loaded = self.call(launch.guest, (self.load)().with_long_timeout()).await;
        loaded
            .map_err(|error| if error.kind == ErrorKind::VmmRejected { error.unloadable() } else { error })?;
        // Unlink the files, so that a later save cannot overwrite the memory file that the VM has mapped.
        Jail::of(launch.guest).remove(self.saved_files);
        Ok(console)
    }

    /// Cleans up after a host process that crashed while the VMM was saving.
    pub(super) fn recover(&self, guest: &Guest) -> Result<()> {
        Jail::of(guest).remove(self.saved_files);
        if has_saved_memory(guest) { Ok(()) } else { discard_saved_memory(guest) }
    }

    async fn commit_saved(&self, guest: &Guest, folder: &Path) -> Result<()> {
        let draft = folder.join(DRAFT);
        fs::create_dir(&draft)?;
        Jail::of(guest).extract(self.saved_files, &draft).await?;
        storage::sync(&draft).await?;
        fs::rename(draft, folder.join(SAVED))?;
        storage::sync(folder).await
    }

    async fn start(&self, Launch { guest, slot, .. }: Launch<'_>, saved: Vec<PathBuf>) -> Result<Console> {
        files::open_to_vmm(guest)?;
        let own = [files::KERNEL, files::INITRAMFS, DISK].map(|name| guest.folder.join(name));
        let jail =
            Jail::build(guest, own.into_iter().chain(files::image_disk(&guest.folder)).chain(saved)).await?;
        // Create the tap device, but close this descriptor: the VMM opens the tap itself, by name.
        drop(slot.add_tap(Some(guest.uid)).await?);
        let user = (!self.drops_root_itself)
            .then(|| User { id: guest.uid, extra_groups: kvm::group().into_iter().collect() });
        let (console, output) = guest.open_console()?;
        let confinement = Confinement {
            cgroup: &guest.cgroup,
            limits: Resources::default(),
            network: slot.namespace(),
            user,
            descriptors: Vec::new(),
            output,
        };
        spawn((self.command)(guest)?, jail.path(), confinement).await?;

        let listening = async {
            while guest.cgroup.is_populated() {
                if let Ok(socket) = jail.socket(self.socket)
                    && UnixStream::connect(socket.path()).await.is_ok()
                {
                    return true;
                }
                tokio::time::sleep(SOCKET_POLL).await;
            }
            false
        };
        if tokio::time::timeout(SOCKET_TIMEOUT, listening).await != Ok(true) {
            bail!("the VMM did not start: {}", console.failure_line().await);
        }
        Ok(console)
    }

    async fn call(&self, guest: &Guest, call: Call) -> Result<Value> {
        let socket = Jail::of(guest).socket(self.socket).context("the VMM has no socket")?;
        call.send(&socket.path()).await
    }
}

pub(super) fn has_saved_memory(guest: &Guest) -> bool {
    guest.folder.join(SAVED).exists()
}

pub(super) fn discard_saved_memory(guest: &Guest) -> Result<()> {
    let draft = guest.folder.join(DRAFT);
    if has_saved_memory(guest) {
        fs::rename(guest.folder.join(SAVED), &draft)?;
        fs::File::open(&guest.folder)?.sync_all()?;
    }
    storage::ignore_not_found(fs::remove_dir_all(draft)).context("cannot remove the sandbox's saved memory")
}
