//! Executes the lifecycle's actions on a guest that this host runs. A failed action rolls itself back.

use std::time::Duration;

use porthole_config::SnapshotId;
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;

use super::start::{BOOT_TIMEOUT, mount_in_vm, start};
use super::{Sandbox, external};
use crate::drivers::Driver;
use crate::drivers::guest::Launch;
use crate::error::{Context, ErrorKind, Result, ensure, with_timeout};
use crate::helper::{self, Frozen};
use crate::lifecycle::Action;
use crate::resources::storage::remove_folder;

pub(crate) async fn perform(sandbox: &Sandbox, action: Action, definition: &Definition) -> Result<()> {
    if matches!(action, Action::Quiesce | Action::Pause | Action::Hibernate | Action::Stop | Action::Delete) {
        sandbox.host.notifier.quiesce(&sandbox.guest.id).await;
    }
    let Some(driver) = Driver::of(definition) else {
        return external::perform(sandbox, action, definition).await;
    };
    match action {
        Action::Start => {
            sandbox.tear_down().await?;
            let started = start(sandbox, driver, definition).await;
            if started.is_err() {
                sandbox.tear_down().await?;
            }
            started.map_err(|error| driver.explain(error))
        }
        Action::Quiesce | Action::Migrate(..) => Ok(()),
        Action::Follow(_) => {
            Err(Refusal::Conflict("only an external sandbox's state can be reported".into()).into())
        }
        Action::Pause => {
            sandbox.record_ports().await;
            driver.pause(&sandbox.guest).await
        }
        Action::Resume => resume(sandbox, driver).await,
        Action::Hibernate => hibernate(sandbox, driver).await,
        Action::Restore => restore(sandbox, driver, definition).await,
        Action::Snapshot(id) => snapshot(sandbox, driver, &id).await,
        Action::Stop => stop(sandbox, driver, definition).await,
        Action::Delete => sandbox.erase().await,
    }
}

pub(crate) async fn resume(sandbox: &Sandbox, driver: Driver) -> Result<()> {
    resume_within(sandbox, driver, helper::CLOCK_TIMEOUT).await
}

/// `clock_timeout` is how long a VM's helper has to set the clock, which also thaws the guest's programs.
async fn resume_within(sandbox: &Sandbox, driver: Driver, clock_timeout: Duration) -> Result<()> {
    driver.resume(&sandbox.guest).await?;
    if let Some(slot) = sandbox.slot().filter(|_| driver.is_vm()) {
        helper::set_clock(&slot, sandbox.idle_helper.lock().await.take(), clock_timeout).await;
    }
    Ok(())
}

pub(crate) async fn hibernate(sandbox: &Sandbox, driver: Driver) -> Result<()> {
    let is_paused = driver.is_paused(&sandbox.guest).await?;
    if !is_paused {
        sandbox.record_ports().await;
    }
    // Flush the guest's disk, so that no write is lost if the saved memory later fails to load.
    if driver.is_vm() {
        let flush = freeze_programs(sandbox, true);
        let flushed = if is_paused { run_during(sandbox, driver, flush).await? } else { flush.await };
        match flushed {
            Ok(frozen) => thaw_at_resume(sandbox, frozen).await,
            Err(error) => {
                tracing::warn!(sandbox = %sandbox.guest.id, "the VM's disk may not be flushed: {error}")
            }
        }
    }
    // Saving a halted kernel would hide its end from the actor.
    ensure!(sandbox.guest.is_alive(), "the guest has ended");
    if let Err(error) = driver.hibernate(&sandbox.guest).await {
        if !is_paused {
            let _ = resume(sandbox, driver).await;
        }
        return Err(error);
    }
    *sandbox.reservation.lock().await = None;
    // The memory is saved, so the hibernation succeeds even if the VMM cannot be killed.
    if driver.has_saved_memory(&sandbox.guest)
        && let Err(error) = sandbox.kill_processes().await
    {
        tracing::warn!(sandbox = %sandbox.guest.id, "{error}");
    }
    Ok(())
}

/// The guest's programs are frozen in the snapshot, so that none runs in a clone before its RNG is
/// reseeded.
async fn snapshot(sandbox: &Sandbox, driver: Driver, id: &SnapshotId) -> Result<()> {
    let freeze = async { freeze_programs(sandbox, false).await.context("cannot copy the VM") };
    let (is_paused, folder) = (driver.is_paused(&sandbox.guest).await?, sandbox.host.paths().snapshot(id));
    let taken = if is_paused {
        thaw_at_resume(sandbox, run_during(sandbox, driver, freeze).await??).await;
        driver.snapshot(&sandbox.guest, &folder, async { Ok(Frozen(None)) }).await
    } else {
        driver.snapshot(&sandbox.guest, &folder, freeze).await
    };
    sandbox.guest.serves_during_copy.send_replace(false);
    let resumed = if is_paused { Ok(()) } else { resume(sandbox, driver).await };
    if sandbox.host.is_deleted(id) {
        remove_folder(&folder).await?;
    }
    taken.and(resumed)
}

/// The VM must be running.
async fn freeze_programs(sandbox: &Sandbox, sync: bool) -> Result<Frozen> {
    helper::freeze(&*sandbox.slot().context("the guest has ended")?, sync).await
}

/// Keeps the connection that holds the programs frozen, for the next resume to use.
async fn thaw_at_resume(sandbox: &Sandbox, Frozen(helper): Frozen) {
    if helper.is_some() {
        *sandbox.idle_helper.lock().await = helper;
    }
}

/// Resumes a paused VM for the duration of `work`, which needs the guest's helper.
async fn run_during<T>(sandbox: &Sandbox, driver: Driver, work: impl Future<Output = T>) -> Result<T> {
    driver.resume(&sandbox.guest).await?;
    let outcome = work.await;
    driver.pause(&sandbox.guest).await.map(|()| outcome)
}

/// Wakes a hibernated guest. Its slot, and so its connections, still exist unless the machine has
/// restarted.
pub(crate) async fn restore(sandbox: &Sandbox, driver: Driver, definition: &Definition) -> Result<()> {
    let kept = sandbox.slot();
    // A guest that has just migrated here already holds a reservation, which must not count twice.
    sandbox.reservation.lock().await.take();
    let reservation = sandbox.admit(driver.memory_held(&sandbox.guest, definition))?;
    if driver.has_saved_memory(&sandbox.guest) {
        let slot = sandbox.slot_or_new().await?;
        let load = async {
            sandbox.kill_processes().await?;
            driver.load_saved_memory(Launch { guest: &sandbox.guest, definition, slot: &slot }).await
        };
        if let Err(error) = load.await {
            if kept.is_some() {
                sandbox.kill_processes().await?
            } else {
                sandbox.tear_down().await?
            }
            return Err(error);
        }
    }
    *sandbox.reservation.lock().await = Some(reservation);
    // The saved memory has been discarded, so there is no rollback. Killing a guest that fails to resume
    // makes the actor report a crash.
    if let Err(error) = resume_within(sandbox, driver, helper::connection::RENEWAL_TIMEOUT).await {
        tracing::warn!(sandbox = %sandbox.guest.id, "{error}");
        return sandbox.kill_processes().await;
    }
    if let (None, Some(slot)) = (kept, sandbox.slot()) {
        let _ = helper::renew(&slot, definition).await;
        if let Err(error) = with_timeout(BOOT_TIMEOUT, mount_in_vm(sandbox, driver, &slot, definition)).await
        {
            tracing::warn!(sandbox = %sandbox.guest.id, "{error}");
        }
    }
    Ok(())
}

async fn stop(sandbox: &Sandbox, driver: Driver, definition: &Definition) -> Result<()> {
    // Restore a hibernated guest first: its programs may hold data that they write only at shutdown.
    if driver.has_saved_memory(&sandbox.guest) {
        match restore(sandbox, driver, definition).await {
            Err(error) if error.kind == ErrorKind::Unloadable => {
                driver.discard_saved_memory(&sandbox.guest)?
            }
            restored => restored?,
        }
    }
    // A guest that has announced its end may still answer, if a program only printed such a line.
    if let Some(slot) = sandbox.slot().filter(|_| sandbox.guest.cgroup.is_populated())
        && (sandbox.guest.is_alive() || helper::list_ports(&slot).await.is_some())
        && driver.resume(&sandbox.guest).await.is_ok()
        && let Err(error) = helper::shut_down(&slot, definition).await
    {
        // A guest may flush its disk, but cannot prevent the stop.
        tracing::warn!(sandbox = %sandbox.guest.id, "the sandbox's disk may not be flushed: {error}");
    }
    sandbox.update_record(|record| record.listening.clear()).await;
    sandbox.tear_down().await
}
