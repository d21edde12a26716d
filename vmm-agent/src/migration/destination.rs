//! The destination's side of a migration from another host.

use std::os::unix::net::UnixStream as StdUnixStream;

use porthole_config::lifecycle::State;
use porthole_wire::host::Refusal;
use porthole_wire::migration::MigrationId;
use porthole_wire::watch::Definition;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::{protocol, transfer};
use crate::drivers::Driver;
use crate::drivers::guest::Launch;
use crate::drivers::qemu::live_migration;
use crate::drivers::transfer_archive::{ArchiveReader, Header, Item};
use crate::error::{Result, ensure};
use crate::sandbox::{Sandbox, external};

/// Handles a source's `ReceiveMigration` call. Returns the socket on which the source is to send the sandbox.
pub(crate) async fn accept(sandbox: &Sandbox, migration_id: MigrationId) -> Result<StdUnixStream, Refusal> {
    if !protocol::accepts_transfer(&*sandbox.record.lock().await, &migration_id) {
        return Err(Refusal::Conflict("the sandbox is not expected here".into()));
    }
    let pair = UnixStream::pair().and_then(|(ours, theirs)| Ok((ours, theirs.into_std()?)));
    let (ours, theirs) = pair.map_err(|error| Refusal::Failed(error.to_string()))?;
    sandbox.host.incoming.send_modify(|incoming| _ = incoming.insert(migration_id, ours));
    Ok(theirs)
}

/// Handles control's last check before it commits. A reboot or a VMM crash may have destroyed the received memory.
pub(crate) async fn confirm_received(sandbox: &Sandbox, migration_id: &MigrationId) -> Result<(), Refusal> {
    let (guest, record) = (&sandbox.guest, sandbox.record.lock().await);
    let has_memory = |driver: Driver| guest.cgroup.is_populated() || driver.has_saved_memory(guest);
    let is_complete = record.prepared.as_ref() == Some(migration_id)
        && (!protocol::is_in_memory(record.status.state)
            || Driver::of(&record.definition).is_none_or(has_memory));
    let lost = || Refusal::Failed(format!("`{}` has lost its copy", sandbox.host.name()));
    is_complete.then_some(()).ok_or_else(lost)
}

/// Waits for the socket that [`accept`] creates.
pub(super) async fn wait_for_source(sandbox: &Sandbox, migration_id: &MigrationId) -> UnixStream {
    let (mut updates, mut taken) = (sandbox.host.incoming.subscribe(), None);
    loop {
        let _ = updates.wait_for(|incoming| incoming.contains_key(migration_id)).await;
        sandbox.host.incoming.send_modify(|incoming| taken = incoming.remove(migration_id));
        if let Some(source) = taken {
            return source;
        }
    }
}

/// Receives the sandbox, prepares, and acknowledges to the source. A live VM is left paused.
pub(super) async fn receive(
    sandbox: &Sandbox,
    source: &mut UnixStream,
    migration_id: &MigrationId,
    definition: &Definition,
) -> Result<()> {
    let (guest, reader, driver) = (&sandbox.guest, &mut ArchiveReader(source), Driver::of(definition));
    let (Header { status, leases, last_use, .. }, next) =
        transfer::read_header_and_files(sandbox, reader).await?;
    if let Some(driver) = driver {
        driver.require_vmm(guest)?;
        if protocol::is_in_memory(status.state) || driver.has_saved_memory(guest) {
            driver.require_accelerator(guest)?;
        }
        if protocol::is_in_memory(status.state) {
            *sandbox.reservation.lock().await =
                Some(guest.host.memory.admit(driver.memory_held(guest, definition))?);
        }
    }
    match (driver, next) {
        (Some(Driver::Qemu), Item::Live) => {
            let slot = sandbox.create_slot().await?;
            live_migration::receive(Launch { guest, definition, slot: &slot }, reader).await?;
        }
        (None, Item::End) if !matches!(status.state, State::Stopped | State::Failed) => {
            external::set_up_slot(sandbox, definition).await?
        }
        (_, next) => ensure!(matches!(next, Item::End), "the transfer archive's items are out of order"),
    }
    sandbox.save_last_use(last_use)?;
    sandbox
        .update_record(|record| (record.status, record.leases, record.booted) = (status, leases, true))
        .await;
    transfer::prepare(sandbox, migration_id).await?;
    Ok(source.write_u8(0).await?)
}
