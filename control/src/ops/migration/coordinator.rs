//! Drives a migration: waits for the hosts, and runs the protocol's steps through the write queue.

use std::sync::Arc;
use std::time::Duration;

use porthole_config::lifecycle::{Sleep, State, Status};
use porthole_config::{Name, SandboxId};
use porthole_wire::Role;
use porthole_wire::host::{Refusal, Request};
use porthole_wire::migration::MigrationId;
use porthole_wire::watch::GatewayChange;

use super::protocol::{self, Destination, Prepared};
use crate::error::{Error, Result};
use crate::host_calls::Hosts;
use crate::ops::quarantine;
use crate::store::{SandboxRow, Tx};
use crate::watch::{ChangeSet, unconfirmed};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const RETRY_BACKOFF: Duration = Duration::from_secs(1);

/// Returns when the sandbox has settled at its destination, or the migration has been aborted.
pub(crate) async fn migrate(hosts: &Hosts, row: SandboxRow, destination: Destination) -> Result<()> {
    match (&row.host, destination) {
        (None, Destination::Host(_)) if row.is_quarantined => Err(quarantine::refusal(&row)),
        (None, Destination::Host(named)) => hosts.assign(row, named).await.map(drop),
        (None, Destination::Archive) => Ok(()),
        (Some(host), Destination::Host(Some(named))) if *host == named && row.migration.is_none() => Ok(()),
        (Some(_), destination) => begin_and_wait(hosts, row, destination).await,
    }
}

/// Waits until the sandbox has no migration in progress, and returns its row.
pub(crate) async fn await_finished(hosts: &Hosts, mut row: SandboxRow) -> Result<SandboxRow> {
    while row.migration.is_some() {
        row = poll(hosts, row.id).await?;
    }
    Ok(row)
}

async fn poll(hosts: &Hosts, id: SandboxId) -> Result<SandboxRow> {
    tokio::time::sleep(POLL_INTERVAL).await;
    hosts.reload(id).await
}

async fn begin_and_wait(hosts: &Hosts, before: SandboxRow, destination: Destination) -> Result<()> {
    let (id, was_in_memory) = (before.id, matches!(before.status.state, State::Running | State::Paused));
    hosts.await_cleanup(&id).await?;
    let (mut aborts, placement) =
        (hosts.queue.publisher.aborted_migrations.subscribe(), Arc::clone(&hosts.placement));
    let begun = hosts.queue.commit({
        let id = id.clone();
        move |tx, changes| {
            let row = tx.sandbox_with_id(&id)?.ok_or(Refusal::NoSandbox)?;
            protocol::begin(&placement, tx, changes, row, destination)
        }
    });
    let (migration_id, source) = begun.await?;
    let row = loop {
        let row = poll(hosts, id.clone()).await?;
        let is_decided =
            row.migration.as_ref().is_none_or(|migration| migration.migration_id != migration_id);
        let is_host_down = row.host.as_ref().is_some_and(|host| !hosts.watchers.is_ready(host, [Role::Host]));
        if is_decided && (row.status.state != State::Moving || is_host_down) {
            break row;
        }
    };
    hosts.await_cleanup(&id).await?;
    let aborted = std::iter::from_fn(|| aborts.try_recv().ok()).find(|(id, _)| *id == migration_id);
    match (aborted, row.status) {
        (Some((_, reason)), _) => Err(Error::MigrationFailed(source, reason)),
        (None, Status { failure: Some(failure), state: State::Failed | State::Hibernated, .. })
            if row.host.is_some() && was_in_memory =>
        {
            Err(Refusal::Failed(format!("the sandbox has moved, but is not running: {failure}")).into())
        }
        _ => Ok(()),
    }
}

/// Begins archiving a sandbox that its host reports as idle. Ignores the report if the sandbox's timers have changed.
pub(crate) async fn archive_idle(hosts: Arc<Hosts>, host: Name, id: SandboxId, sleep: Sleep) {
    let placement = Arc::clone(&hosts.placement);
    let work = move |tx: &Tx<'_>, changes: &mut ChangeSet| {
        let is_eligible = |row: &SandboxRow| {
            row.settings.sleep == sleep && row.settings.spec.is_portable() && row.migration.is_none()
        };
        let row = tx.sandbox_on(&host, &id)?.filter(is_eligible);
        row.map(|row| protocol::begin(&placement, tx, changes, row, Destination::Archive)).transpose()
    };
    if let Err(error) = hosts.queue.commit(work).await {
        tracing::warn!(%error, "cannot archive a sandbox whose timer has expired");
    }
}

/// Decides a migration whose source has prepared.
pub(crate) async fn on_prepared(hosts: Arc<Hosts>, prepared: Prepared) {
    let source = prepared.source.clone();
    let readiness = check_readiness(&hosts, &prepared).await;
    handle_report(&hosts, &source, move |tx, changes| protocol::decide(tx, changes, prepared, readiness))
        .await;
}

/// Aborts a migration because its source or its destination has failed.
pub(crate) async fn on_failed(
    hosts: Arc<Hosts>,
    host: Name,
    id: SandboxId,
    migration_id: MigrationId,
    reason: Refusal,
) {
    let reporter = host.clone();
    let work = move |tx: &Tx<'_>, changes: &mut ChangeSet| {
        protocol::fail(tx, changes, &host, &id, &migration_id, reason)
    };
    handle_report(&hosts, &reporter, work).await;
}

/// Makes the source's gateway export its state for the sandbox, and asks the destination whether it has the sandbox's
/// files.
async fn check_readiness(hosts: &Hosts, prepared: &Prepared) -> Result<(), Refusal> {
    let Prepared { source, id, migration_id, .. } = prepared;
    let unavailable = || Refusal::Failed("a role that the move needs is unavailable".into());
    // The gateway sends its state before it acknowledges, so the state is stored once the update is confirmed.
    let exported = hosts.watchers.send(source, &[GatewayChange::ExportGatewayState(id.clone())]);
    if !unconfirmed(exported).await.is_empty() {
        return Err(unavailable());
    }
    let wanted = id.clone();
    let row = hosts.queue.transact(move |tx| tx.sandbox_with_id(&wanted)).await.map_err(|_| unavailable())?;
    let Some(destination) = row.as_ref().and_then(SandboxRow::destination) else { return Ok(()) };
    for role in [Role::Host, Role::Gateway, Role::Tunnel] {
        if !hosts.watchers.of(destination, role).ok_or_else(unavailable)?.becomes_ready().await {
            return Err(unavailable());
        }
    }
    hosts.clients.link(destination).call(id, Request::ConfirmReceived(migration_id.clone())).await.map(drop)
}

/// Commits the decision on a host's report. After a failure, disconnects the host: a host repeats its reports on
/// each new stream.
async fn handle_report(
    hosts: &Hosts,
    host: &Name,
    work: impl FnOnce(&Tx<'_>, &mut ChangeSet) -> Result<()> + Send + 'static,
) {
    if let Err(error) = hosts.queue.commit(work).await {
        tracing::warn!(%error, "cannot decide a move; its hosts wait");
        tokio::time::sleep(RETRY_BACKOFF).await;
        hosts.watchers.of(host, Role::Host).iter().for_each(|stream| stream.disconnect());
    }
}
