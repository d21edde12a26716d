//! Drivers launch a guest's processes, and pause and resume them. Slots, cgroups, the helper and every
//! decision are the same for all of them, and are not their business.

mod initramfs;
mod process;
mod qemu;
mod qmp;
mod spawn;

use anyhow::Result;
use porthole_config::sandbox::Driver;
use porthole_netd::Slot;
use porthole_wire::watch::Definition;

use self::spawn::Console;
use crate::guest::Guest;

#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    pub(crate) guest: &'a Guest,
    pub(crate) definition: &'a Definition,
    pub(crate) slot: &'a Slot,
}

/// Returns as soon as the first process exists.
pub(crate) async fn launch(launch: Launch<'_>) -> Result<Console> {
    match launch.definition.spec.driver {
        Driver::Process => process::launch(launch).await,
        Driver::Qemu => qemu::launch(launch).await,
    }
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
