//! Drivers launch a guest's processes, put them to sleep, and copy them. Slots, cgroups, the helper and
//! every decision are the same for all of them, and are not their business.

pub(crate) mod home;
mod loop_device;
mod process;
mod qemu;
mod rest;
mod spawn;
mod swap;
mod vm;

use anyhow::Result;
use porthole_config::{SnapshotId, sandbox};
use porthole_netd::Slot;
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;

pub(crate) use self::qemu::{SharedMemories, SharedMemory, migration};
use self::spawn::Console;
pub(crate) use self::vm::files;
use crate::guest::Guest;
use crate::helper::Frozen;

/// One that runs the guest on this host.
#[derive(Clone, Copy)]
pub(crate) enum Driver {
    Process,
    Qemu,
    Rest(&'static rest::Vmm),
}

#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    pub(crate) guest: &'a Guest,
    pub(crate) definition: &'a Definition,
    pub(crate) slot: &'a Slot,
}

pub(crate) enum Launched {
    /// Its first process exists.
    Booting(Console),
    /// It runs on from where its snapshot was taken.
    FromSnapshot,
}

/// The VMM has started, and will not take a VM's saved state.
#[derive(Debug, thiserror::Error)]
#[error("cannot load the saved VM")]
pub(crate) struct Unloadable;

impl Driver {
    /// `None` where the platform runs the guest.
    pub(crate) fn of(definition: &Definition) -> Option<Self> {
        match definition.spec.driver {
            sandbox::Driver::Process => Some(Self::Process),
            sandbox::Driver::Qemu => Some(Self::Qemu),
            sandbox::Driver::Firecracker => Some(Self::Rest(&rest::FIRECRACKER)),
            sandbox::Driver::CloudHypervisor => Some(Self::Rest(&rest::CLOUD_HYPERVISOR)),
            sandbox::Driver::External => None,
        }
    }

    pub(crate) async fn launch(self, launch: Launch<'_>) -> Result<Launched> {
        match self {
            Self::Process => process::launch(launch).await.map(Launched::Booting),
            Self::Qemu => qemu::launch(launch).await,
            Self::Rest(vmm) => vmm.launch(launch).await,
        }
    }

    /// Fails if this machine lacks the program.
    pub(crate) fn require_vmm(self, guest: &Guest) -> Result<()> {
        match self {
            Self::Process => Ok(()),
            Self::Qemu => crate::requirements::QEMU.find().map(drop),
            Self::Rest(vmm) => (vmm.command)(guest).map(drop),
        }
    }

    /// In bytes, of a guest that has started: its definition may have changed since.
    pub(crate) fn memory_held(self, guest: &Guest, definition: &Definition) -> u64 {
        vm::Shape::load(&guest.folder)
            .map_or_else(|_| definition.spec.memory_to_start(), |shape| shape.memory)
    }

    pub(crate) fn is_vm(self) -> bool {
        !matches!(self, Self::Process)
    }

    pub(crate) async fn pause(self, guest: &Guest) -> Result<()> {
        let paused = match self {
            Self::Process => guest.cgroup.freeze().await,
            Self::Qemu => qemu::command(guest, "stop").await.map(drop),
            Self::Rest(vmm) => vmm.set_paused(guest, true).await,
        };
        if paused.is_err() {
            // One that timed out may yet take effect, and this is then queued behind it.
            let _ = self.resume(guest).await;
        }
        paused
    }

    /// Harmless to a guest that is running.
    pub(crate) async fn resume(self, guest: &Guest) -> Result<()> {
        match self {
            Self::Process => guest.cgroup.thaw(),
            Self::Qemu => qemu::command(guest, "cont").await.map(drop),
            Self::Rest(vmm) => vmm.set_paused(guest, false).await,
        }
    }

    pub(crate) async fn is_paused(self, guest: &Guest) -> Result<bool> {
        match self {
            Self::Process => Ok(guest.cgroup.is_frozen()),
            Self::Qemu => Ok(qemu::command(guest, "query-status").await?["running"] != true),
            Self::Rest(vmm) => vmm.is_paused(guest).await,
        }
    }

    /// Leaves the guest paused, with its memory on disk.
    pub(crate) async fn hibernate(self, guest: &Guest) -> Result<()> {
        match self {
            Self::Process => swap::push_out(&guest.cgroup).await,
            Self::Qemu => qemu::hibernate(guest).await,
            Self::Rest(vmm) => vmm.hibernate(guest).await,
        }
    }

    /// Leaves the guest running or paused, as it was. `freeze` is awaited before the instant that is saved, and
    /// as late as the guest is sure to be still running. Its result is dropped once the guest goes on.
    pub(crate) async fn snapshot(
        self,
        guest: &Guest,
        id: &SnapshotId,
        freeze: impl Future<Output = Result<Frozen>>,
    ) -> Result<()> {
        let folder = guest.site.folder_of_snapshot(id);
        match self {
            Self::Process => Err(Refusal::Conflict("only a VM's memory can be copied".into()).into()),
            Self::Qemu => qemu::snapshot(guest, &folder, freeze).await,
            Self::Rest(vmm) => vmm.snapshot(guest, &folder, freeze).await,
        }
    }

    pub(crate) fn has_saved_memory(self, guest: &Guest) -> bool {
        match self {
            Self::Process => false,
            Self::Qemu => qemu::has_saved_memory(guest),
            Self::Rest(_) => rest::has_saved_memory(guest),
        }
    }

    /// Leaves the VM paused. What was saved is then spent, since the disk is about to move on from it.
    pub(crate) async fn load_saved_memory(self, launch: Launch<'_>) -> Result<()> {
        match self {
            Self::Process => {}
            Self::Qemu => qemu::load_saved_memory(launch).await?,
            Self::Rest(vmm) => vmm.load(launch, &launch.guest.folder).await?,
        }
        self.discard_saved_memory(launch.guest)
    }

    pub(crate) fn discard_saved_memory(self, guest: &Guest) -> Result<()> {
        match self {
            Self::Process => Ok(()),
            Self::Qemu => qemu::discard_saved_memory(guest),
            Self::Rest(_) => rest::discard_saved_memory(guest),
        }
    }

    /// Clears away what a host that died while saving has left.
    pub(crate) async fn tidy(self, guest: &Guest) -> Result<()> {
        match self {
            Self::Process => Ok(()),
            Self::Qemu => qemu::tidy(guest).await,
            Self::Rest(vmm) => vmm.tidy(guest),
        }
    }
}
