//! Drivers launch a guest's processes, put them to sleep, and copy them. Slots, cgroups, the helper and
//! every decision are the same for all of them, and are not their business.

mod process;
mod qemu;
mod spawn;
mod swap;

use anyhow::Result;
use porthole_config::SnapshotId;
use porthole_config::sandbox::Driver;
use porthole_netd::Slot;
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;

pub(crate) use self::qemu::{
    SharedMemories, discard_saved_memory, has_saved_memory, load_saved_memory, tidy,
};
use self::spawn::Console;
use crate::guest::Guest;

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

pub(crate) async fn launch(launch: Launch<'_>) -> Result<Launched> {
    match launch.definition.spec.driver {
        Driver::Process => process::launch(launch).await.map(Launched::Booting),
        Driver::Qemu => qemu::launch(launch).await,
    }
}

/// In bytes. A process sandbox without a limit counts for nothing.
pub(crate) fn memory_to_start(definition: &Definition) -> u64 {
    let memory = definition.spec.resources.memory.map(|size| size.0);
    match definition.spec.driver {
        Driver::Process => memory.unwrap_or(0),
        Driver::Qemu => memory.unwrap_or(qemu::DEFAULT_MEMORY),
    }
}

/// The same for a guest that has started: its definition may have changed since.
pub(crate) fn memory_held(guest: &Guest, definition: &Definition) -> u64 {
    qemu::Shape::load(&guest.folder).map_or_else(|_| memory_to_start(definition), |shape| shape.memory)
}

pub(crate) fn has_own_clock(driver: Driver) -> bool {
    driver != Driver::Process
}

pub(crate) async fn pause(driver: Driver, guest: &Guest) -> Result<()> {
    match driver {
        Driver::Process => guest.cgroup.freeze().await,
        Driver::Qemu => {
            let stopped = qemu::command(guest, "stop").await;
            if stopped.is_err() {
                // One that timed out may yet take effect, and this is then queued behind it.
                let _ = resume(driver, guest).await;
            }
            stopped.map(drop)
        }
    }
}

/// Harmless to a guest that is running.
pub(crate) async fn resume(driver: Driver, guest: &Guest) -> Result<()> {
    match driver {
        Driver::Process => guest.cgroup.thaw(),
        Driver::Qemu => qemu::command(guest, "cont").await.map(drop),
    }
}

pub(crate) async fn is_paused(driver: Driver, guest: &Guest) -> Result<bool> {
    match driver {
        Driver::Process => Ok(guest.cgroup.is_frozen()),
        Driver::Qemu => Ok(qemu::command(guest, "query-status").await?["running"] != true),
    }
}

/// Leaves the guest paused, with its memory on disk.
pub(crate) async fn hibernate(driver: Driver, guest: &Guest) -> Result<()> {
    match driver {
        Driver::Process => swap::push_out(&guest.cgroup).await,
        Driver::Qemu => qemu::hibernate(guest).await,
    }
}

/// Leaves the guest running or paused, as it was.
pub(crate) async fn snapshot(driver: Driver, guest: &Guest, id: &SnapshotId) -> Result<()> {
    match driver {
        Driver::Process => Err(Refusal::Conflict("only a VM's memory can be copied".into()).into()),
        Driver::Qemu => qemu::snapshot(guest, &guest.site.folder_of_snapshot(id)).await,
    }
}
