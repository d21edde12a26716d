//! Moves a sandbox to another host or to the archive, by a two-phase commit that control coordinates.
//!
//! 1. Control adds the migration to the sandbox's definition on both hosts.
//! 2. The source sends the sandbox. The destination saves a prepare record, and acknowledges.
//! 3. The source saves its own prepare record, and reports to control.
//! 4. Control commits or aborts. One host then gets a definition without the migration, and the other a deletion.
//!
//! A destination, or a source that has prepared, does not run the guest before step 4, even after a restart. So a
//! crash or a partition can leave a sandbox waiting, but never running twice.

pub(crate) mod archiving;
pub(crate) mod destination;
pub(crate) mod protocol;
mod source;
mod transfer;

use porthole_config::Name;
use porthole_config::lifecycle::{State, Status};
use porthole_wire::host::Refusal;
use porthole_wire::migration::{MigrationId, MigrationSide};
use porthole_wire::watch::{Definition, Report};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::drivers::Driver;
use crate::drivers::qemu::live_migration;
use crate::error::Result;
use crate::helper;
use crate::sandbox::{Location, Sandbox, actions, external};

/// Runs this host's side of a migration until it is decided. Fails only if the sandbox no longer belongs here.
/// Otherwise the record holds the resulting status. `before` is the status from before the migration.
pub(crate) async fn run(
    sandbox: &Sandbox,
    migration_id: &MigrationId,
    before: Status,
    definition: &Definition,
) -> Result<()> {
    let connect = |host| source::connect(sandbox, host, migration_id);
    run_with(sandbox, migration_id, before, definition, connect).await
}

/// `connect` opens a source's connection to the destination host, like [`source::connect`].
async fn run_with<S: AsyncRead + AsyncWrite + Unpin + Send, C, F: Future<Output = Result<(S, C)>>>(
    sandbox: &Sandbox,
    migration_id: &MigrationId,
    before: Status,
    definition: &Definition,
    connect: impl FnOnce(Name) -> F,
) -> Result<()> {
    let is_prepared = sandbox.record.lock().await.prepared.as_ref() == Some(migration_id);
    if !is_prepared {
        sandbox.update_record(|record| record.status = before).await;
    }
    let migration = definition.migration.as_ref().filter(|migration| migration.migration_id == *migration_id);
    let Some(side) = migration.map(|migration| &migration.side) else { return Ok(()) };

    let prepare = async {
        // Stays open after a failure, so that control gets the destination's reason rather than the source's
        // report of a closed connection.
        let mut incoming = None;
        let outcome = match side {
            _ if is_prepared => Ok(()),
            MigrationSide::ToHost(host) => {
                source::send(sandbox, host, connect(host.clone()), migration_id, definition).await
            }
            MigrationSide::ToArchive => archiving::upload(sandbox, migration_id).await,
            MigrationSide::Destination => {
                let source = incoming.insert(destination::wait_for_source(sandbox, migration_id).await);
                destination::receive(sandbox, source, migration_id, definition).await
            }
        };
        // A source that fails before it has prepared still owns the sandbox, and needs no decision.
        let needs_decision = outcome.is_ok() || *side == MigrationSide::Destination;
        report(sandbox, side, migration_id.clone(), outcome).await;
        if needs_decision {
            std::future::pending::<()>().await;
        }
    };
    let mut location = sandbox.location.subscribe();
    tokio::select! {
        biased;
        _ = location.wait_for(|location| *location != Location::Migrating(migration_id.clone())) => {}
        () = prepare => {}
    }
    sandbox.guest.serves_during_copy.send_replace(false);
    sandbox.host.incoming.send_modify(|incoming| _ = incoming.remove(migration_id));
    if *sandbox.location.borrow() == Location::Gone {
        sandbox.erase().await?;
        return Err(Refusal::NoSandbox.into());
    }
    if let Err(error) = resume_here(sandbox, definition, *side == MigrationSide::Destination).await {
        let is_saved = Driver::of(definition).is_some_and(|driver| driver.has_saved_memory(&sandbox.guest));
        // Keep a VMM that holds the only copy of the memory, so that the next wake can try again.
        let state = if !is_saved && sandbox.guest.cgroup.is_populated() {
            State::Paused
        } else {
            let _ = sandbox.tear_down().await;
            if is_saved { State::Hibernated } else { State::Failed }
        };
        let failure = Some(error.to_string());
        sandbox.update_record(|record| (record.status.state, record.status.failure) = (state, failure)).await;
    }
    if *side == MigrationSide::ToArchive && sandbox.host.archive().is_ok() {
        sandbox.host.delete_from_archive(&sandbox.guest.id, migration_id).await;
    }
    Ok(())
}

/// Tells control how this side ended. A destination's success is not reported, since the source's implies it.
async fn report(sandbox: &Sandbox, side: &MigrationSide, migration_id: MigrationId, outcome: Result<()>) {
    let id = sandbox.guest.id.clone();
    let report = match outcome {
        Ok(()) if *side == MigrationSide::Destination => None,
        Ok(()) => {
            let is_encrypted = sandbox.record.lock().await.encrypted.as_ref() == Some(&migration_id);
            let last_use = sandbox.last_use().await;
            Some(Report::MigrationPrepared { id, migration_id, last_use, is_encrypted })
        }
        Err(error) => Some(Report::MigrationFailed { id, migration_id, reason: error.into() }),
    };
    sandbox.migration_report.send_replace(report.clone());
    if let Some(report) = report {
        sandbox.host.notifier.report(report).await;
    }
}

/// Puts the guest in the state that its record names: on a destination after a commit, or a source after an abort.
async fn resume_here(sandbox: &Sandbox, definition: &Definition, is_destination: bool) -> Result<()> {
    let (guest, state) = (&sandbox.guest, sandbox.record.lock().await.status.state);
    let driver = match Driver::of(definition) {
        None if !matches!(state, State::Stopped | State::Failed) => {
            return external::set_up_slot(sandbox, definition).await;
        }
        Some(driver) if protocol::is_in_memory(state) => driver,
        _ => return Ok(()),
    };
    if driver.has_saved_memory(guest) {
        actions::restore(sandbox, driver, definition).await?;
    } else if let Some(slot) = sandbox.slot().filter(|_| is_destination) {
        // Send the sockets again, which makes the gateway wait for control's update about this sandbox.
        sandbox.host.notifier.send_sockets(&guest.id, &sandbox.slot).await;
        driver.resume(guest).await?;
        let _ = helper::renew(&slot, definition).await;
    } else {
        if matches!(driver, Driver::Qemu) {
            live_migration::cancel(guest).await?;
        }
        actions::resume(sandbox, driver).await?;
    }
    if state == State::Paused { driver.pause(guest).await } else { Ok(()) }
}

#[cfg(test)]
mod tests;
