//! Drivers launch, pause, hibernate and snapshot a guest. They make no lifecycle decisions, and leave slots
//! and the helper to their caller.

pub(crate) mod boot_snapshots;
pub(crate) mod console;
pub(crate) mod guest;
pub(crate) mod mounts;
pub(crate) mod process;
pub(crate) mod qemu;
mod qmp;
mod rest_vmm;
mod snapshot_memory;
mod spawn;
pub(crate) mod transfer_archive;
pub(crate) mod vm;

use std::path::Path;

use porthole_config::lifecycle::{Accelerator, Limits};
use porthole_config::sandbox;
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;

use self::console::Console;
use self::guest::{Guest, Launch, Snapshot};
use self::rest_vmm::{cloud_hypervisor, firecracker};
use self::vm::kvm;
use self::vm::shape::Shape;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::helper::Frozen;
use crate::resources::programs;

/// A driver that runs the guest on this host.
#[derive(Clone, Copy)]
pub(crate) enum Driver {
    Process,
    Qemu,
    Rest(&'static rest_vmm::Vmm),
}

/// Whether any VMM is installed.
pub(crate) fn has_vmm() -> bool {
    [programs::QEMU, programs::FIRECRACKER, programs::CLOUD_HYPERVISOR].iter().any(|vmm| vmm.find().is_ok())
}

impl Driver {
    /// Returns `None` for an `external` sandbox, whose guest the user's platform runs.
    pub(crate) fn of(definition: &Definition) -> Option<Self> {
        match definition.spec.driver {
            sandbox::Driver::Process => Some(Self::Process),
            sandbox::Driver::Qemu => Some(Self::Qemu),
            sandbox::Driver::Firecracker => Some(Self::Rest(&firecracker::FIRECRACKER)),
            sandbox::Driver::CloudHypervisor => Some(Self::Rest(&cloud_hypervisor::CLOUD_HYPERVISOR)),
            sandbox::Driver::External => None,
        }
    }

    /// A new VM may be given the folder of a `snapshot`, and then runs on from that instant.
    ///
    /// The `process` driver sets `applied_limits`, possibly even if the launch fails.
    pub(crate) async fn launch(
        self,
        launch: Launch<'_>,
        snapshot: Option<Snapshot<'_>>,
        applied_limits: &mut Option<Limits>,
    ) -> Result<Console> {
        match self {
            Self::Process => process::launch(launch, applied_limits).await,
            Self::Qemu => qemu::launch(launch, snapshot).await,
            Self::Rest(vmm) => vmm.launch(launch, snapshot.map(Snapshot::folder)).await,
        }
    }

    /// Fails if the VMM is not installed.
    pub(crate) fn require_vmm(self, guest: &Guest) -> Result<()> {
        match self {
            Self::Process => Ok(()),
            Self::Qemu => programs::QEMU.find().map(drop),
            Self::Rest(vmm) => (vmm.command)(guest).map(drop),
        }
    }

    /// Fails if the guest's memory, whose files have arrived, could not be run on this host.
    pub(crate) fn require_accelerator(self, guest: &Guest) -> Result<()> {
        match self {
            Self::Qemu if Shape::load(&guest.folder)?.uses_kvm => {
                kvm::require_usable().context("the VM runs under KVM")
            }
            Self::Process | Self::Qemu | Self::Rest(_) => Ok(()),
        }
    }

    /// The bytes of memory that the guest was started with. Its definition may have changed since.
    pub(crate) fn memory_held(self, guest: &Guest, definition: &Definition) -> u64 {
        Shape::load(&guest.folder).map_or_else(|_| definition.spec.memory_to_start(), |shape| shape.memory)
    }

    /// What runs a VM that has been launched. A clone keeps the accelerator that its snapshot was taken under.
    pub(crate) fn accelerator(self, guest: &Guest) -> Option<Accelerator> {
        Some(match (self, kvm::accelerator()) {
            (Self::Process, _) => return None,
            (Self::Rest(_), _) => Accelerator::Kvm,
            (Self::Qemu, _) if Shape::load(&guest.folder).ok()?.uses_kvm => Accelerator::Kvm,
            (Self::Qemu, Accelerator::Kvm) => Accelerator::Emulation {
                reason: "its snapshot was taken under emulation; stop and start it".into(),
            },
            (Self::Qemu, emulation) => emulation.clone(),
        })
    }

    /// Adds the likely cause to a failed start. A VMM that needs KVM is still tried, since it may have been given a
    /// guest kernel that was built for this machine's KVM.
    pub(crate) fn explain(self, failure: Error) -> Error {
        match (self, kvm::require_usable()) {
            (Self::Rest(_), Err(cause)) if matches!(failure.kind, ErrorKind::Other) => Error::new(
                ErrorKind::Other,
                format!("{failure}. The likely cause is that this driver needs KVM, unlike qemu: {cause}"),
            ),
            _ => failure,
        }
    }

    pub(crate) fn is_vm(self) -> bool {
        !matches!(self, Self::Process)
    }

    pub(crate) async fn pause(self, guest: &Guest) -> Result<()> {
        let paused = match self {
            Self::Process => guest.cgroup.freeze().await,
            Self::Qemu => qemu::pause(guest).await,
            Self::Rest(vmm) => vmm.set_paused(guest, true).await,
        };
        if paused.is_err() {
            // A pause that timed out may still take effect, so queue a resume behind it.
            let _ = self.resume(guest).await;
        }
        paused
    }

    /// Does nothing to a guest that is already running.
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

    /// Writes the guest's memory to disk, and leaves the guest paused.
    pub(crate) async fn hibernate(self, guest: &Guest) -> Result<()> {
        match self {
            Self::Process => process::swap::hibernate(&guest.cgroup).await,
            Self::Qemu => qemu::hibernate(guest).await,
            Self::Rest(vmm) => vmm.hibernate(guest).await,
        }
    }

    /// Leaves the guest running or paused, as it was. `freeze` is awaited as late as possible before the VM
    /// stops for the snapshot, and its result is dropped once the VM continues.
    pub(crate) async fn snapshot(
        self,
        guest: &Guest,
        folder: &Path,
        freeze: impl Future<Output = Result<Frozen>>,
    ) -> Result<()> {
        match self {
            Self::Process => Err(Refusal::Conflict("only a VM's memory can be copied".into()).into()),
            Self::Qemu => qemu::snapshot(guest, folder, freeze).await,
            Self::Rest(vmm) => vmm.snapshot(guest, folder, freeze).await,
        }
    }

    pub(crate) fn has_saved_memory(self, guest: &Guest) -> bool {
        match self {
            Self::Process => false,
            Self::Qemu => qemu::has_saved_memory(guest),
            Self::Rest(_) => rest_vmm::has_saved_memory(guest),
        }
    }

    /// Leaves the VM paused. Then discards the saved memory, which will not match the disk once the VM runs.
    pub(crate) async fn load_saved_memory(self, launch: Launch<'_>) -> Result<()> {
        match self {
            Self::Process => {}
            Self::Qemu => qemu::load_saved_memory(launch).await?,
            Self::Rest(vmm) => drop(vmm.load(launch, &launch.guest.folder).await?),
        }
        self.discard_saved_memory(launch.guest)
    }

    pub(crate) fn discard_saved_memory(self, guest: &Guest) -> Result<()> {
        match self {
            Self::Process => Ok(()),
            Self::Qemu => qemu::discard_saved_memory(guest),
            Self::Rest(_) => rest_vmm::discard_saved_memory(guest),
        }
    }

    /// Cleans up after a host process that crashed while saving the guest, and takes over a VM's console.
    pub(crate) async fn recover(self, guest: &Guest) -> Result<()> {
        *guest.console.lock() =
            guest.cgroup.is_populated().then(|| Console::reopen(&guest.folder).ok()).flatten();
        match self {
            Self::Process => Ok(()),
            Self::Qemu => qemu::recover(guest).await,
            Self::Rest(vmm) => vmm.recover(guest),
        }
    }
}
