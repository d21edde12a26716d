//! Adoption: a restarted host takes over the guests that its predecessor left running.

use porthole_config::lifecycle::{Cause, State, Status};
use porthole_netd::Slot;

use super::{Sandbox, actions, hook_program};
use crate::drivers::Driver;
use crate::error::Result;
use crate::record::Record;

/// Works out the guest's real status, and cleans up anything that the previous host process left half done.
pub(crate) async fn adopt(sandbox: &Sandbox) -> Result<Status> {
    let record = sandbox.record.lock().await.clone();
    let status = |state| match record.status.clone() {
        last if last.state == state => last,
        last => Status { state, cause: Cause::Crash, failure: None, ..last },
    };
    let (guest, definition) = (&sandbox.guest, &record.definition);
    let Some(driver) = Driver::of(definition) else {
        return adopt_external(sandbox, &record).await.map(status);
    };
    if record.unfetched_archive().is_some() {
        return Ok(status(State::Hibernated));
    }
    let is_hibernated = driver.has_saved_memory(guest);
    driver.recover(guest).await?;
    if is_hibernated || (record.booted && guest.cgroup.is_populated()) {
        if let Some(slot) = Slot::adopt(&sandbox.guest.slot_path(), None, &definition.openings)? {
            sandbox.publish_slot(slot).await;
        }
        if is_hibernated {
            sandbox.kill_processes().await?;
            return Ok(status(State::Hibernated));
        }
        if sandbox.slot().is_some() {
            let reservation = guest.host.memory.force_reserve(driver.memory_held(guest, definition));
            *sandbox.reservation.lock().await = Some(guest.host.memory.measure(reservation, &guest.cgroup));
            // Assume paused when in doubt, since resuming a running guest is harmless.
            let mut is_paused = driver.is_paused(guest).await.unwrap_or(true);
            // A snapshot or migration was interrupted. Resume, unless the migration is already prepared.
            if is_paused && record.status.state == State::Running && !record.is_prepared() {
                is_paused = actions::resume(sandbox, driver).await.is_err();
            }
            let asleep =
                if record.status.state == State::Hibernated { State::Hibernated } else { State::Paused };
            return Ok(status(if is_paused { asleep } else { State::Running }));
        }
        tracing::warn!(sandbox = %sandbox.guest.id, "stopping a sandbox that has lost its slot");
    }
    sandbox.tear_down().await?;
    Ok(status(if record.status.state == State::Failed { State::Failed } else { State::Stopped }))
}

async fn adopt_external(sandbox: &Sandbox, record: &Record) -> Result<State> {
    let Record { definition, booted, status, .. } = record;
    hook_program::kill_orphan(&sandbox.guest.folder);
    if *booted
        && let Some(slot) =
            Slot::adopt(&sandbox.guest.slot_path(), definition.spec.link.as_ref(), &definition.openings)?
    {
        sandbox.publish_slot(slot).await;
        // A slot with a stopped status means an interrupted wake, so the guest may be running.
        let was_waking = matches!(status.state, State::Stopped | State::Failed);
        return Ok(if was_waking { State::Paused } else { status.state });
    }
    sandbox.tear_down().await?;
    Ok(if status.state == State::Hibernated { State::Hibernated } else { State::Stopped })
}
