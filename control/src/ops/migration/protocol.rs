//! The steps of a migration, each inside one transaction. Nothing here waits.

use jiff::Timestamp;
use porthole_config::event::EventKind;
use porthole_config::lifecycle::{Cause, State, Status};
use porthole_config::sandbox::Driver;
use porthole_config::{Name, SandboxId};
use porthole_wire::Role;
use porthole_wire::host::Refusal;
use porthole_wire::migration::{ArchiveRecord, MigrationId};

use crate::error::{Error, Result};
use crate::ops::quarantine;
use crate::placement::Placement;
use crate::random;
use crate::store::{ActiveMigration, SandboxRow, Tx};
use crate::watch::{ChangeSet, Watchers};

pub(crate) enum Destination {
    /// The named host, or else any host that fits.
    Host(Option<Name>),
    Archive,
}

/// A source's report that it has prepared: it will not run the sandbox until control has decided.
pub(crate) struct Prepared {
    pub(crate) source: Name,
    pub(crate) id: SandboxId,
    pub(crate) migration_id: MigrationId,
    pub(crate) last_use: Timestamp,
    pub(crate) is_encrypted: bool,
}

/// Records a new migration, and tells both hosts. Returns the migration's id and the source host.
pub(super) fn begin(
    placement: &Placement,
    tx: &Tx<'_>,
    changes: &mut ChangeSet,
    mut row: SandboxRow,
    to: Destination,
) -> Result<(MigrationId, Name)> {
    let refuse = |reason: &str| Err(Error::Conflict(format!("the sandbox `{}` {reason}", row.name.name)));
    let source = match (&row.host, row.settings.spec.driver, &to) {
        _ if row.is_quarantined => return Err(quarantine::refusal(&row)),
        (_, Driver::Process, _) => return refuse("is a process, which cannot leave its host"),
        _ if !row.settings.spec.mounts.is_empty() => return refuse("has mounts, which tie it to its host"),
        (_, Driver::External, Destination::Archive) => {
            return refuse("is external, so its platform has its memory");
        }
        (Some(host), ..) if row.migration.is_none() => host.clone(),
        _ => return refuse("is being moved already"),
    };
    if !placement.is_up(&source) {
        return Err(Refusal::HostUnavailable.into());
    }
    let excluded = [tx.hosts_cleaning_up(&row.id)?, vec![source.clone()]].concat();
    let destination = match to {
        Destination::Host(named) => Some(placement.choose(&row, named.as_ref(), &excluded)?),
        Destination::Archive => None,
    };
    let migration_id = random::id();
    row.migration = Some(ActiveMigration { migration_id: migration_id.clone(), destination });
    tx.set_location(&row)?;
    changes.update_sandbox(tx, &row)?;
    Ok((migration_id, source))
}

/// Commits a prepared migration, or aborts it if `readiness` is an error. Ignores a stale or repeated report.
pub(super) fn decide(
    tx: &Tx<'_>,
    changes: &mut ChangeSet,
    prepared: Prepared,
    readiness: Result<(), Refusal>,
) -> Result<()> {
    let Prepared { source, id, migration_id, last_use, is_encrypted } = prepared;
    let Some(mut row) = tx.sandbox_on(&source, &id)?.filter(|row| is_in_migration(row, &migration_id)) else {
        return Ok(());
    };
    let quarantine = row.is_quarantined.then(|| Refusal::Conflict("it has been put in quarantine".into()));
    if let Some(reason) = readiness.err().or(quarantine) {
        return abort(tx, changes, row, reason);
    }
    changes.departed.push(row.clone());
    let destination = row.destination().cloned();
    let outdated = row.archive_record.take().map(|archive_record| archive_record.migration_id);
    let archive_record = ArchiveRecord { migration_id, last_use, wakes: row.status.wakes, is_encrypted };
    (row.archive_record, row.host, row.migration) =
        (destination.is_none().then_some(archive_record), destination, None);
    tx.set_location(&row)?;
    changes.order_cleanup(tx, &id, &source, outdated)?;
    if row.host.is_some() {
        tx.record_event(&row, EventKind::Moved, Cause::ApiCall)?;
    } else {
        let is_due = row
            .settings
            .sleep
            .archive_after
            .duration()
            .is_some_and(|wait| last_use + wait <= Timestamp::now());
        let cause = if is_due { Cause::Idleness } else { Cause::ApiCall };
        let status = Status { state: State::Archived, cause, ..row.status.clone() };
        tx.set_status(&mut row, status, Timestamp::now())?;
    }
    changes.update_sandbox(tx, &row)?;
    changes.update_route(tx, &row)
}

/// Aborts a migration on a host's report, if the host is the migration's source or destination.
pub(super) fn fail(
    tx: &Tx<'_>,
    changes: &mut ChangeSet,
    host: &Name,
    id: &SandboxId,
    migration_id: &MigrationId,
    reason: Refusal,
) -> Result<()> {
    let involves_host = |row: &SandboxRow| {
        is_in_migration(row, migration_id) && [row.host.as_ref(), row.destination()].contains(&Some(host))
    };
    tx.sandbox_with_id(id)?.filter(involves_host).map_or(Ok(()), |row| abort(tx, changes, row, reason))
}

/// Aborts the migrations to a host that is being drained.
pub(crate) fn abort_arrivals(tx: &Tx<'_>, changes: &mut ChangeSet, host: &Name) -> Result<()> {
    let mut arriving = tx.sandboxes_in_migration()?.into_iter().filter(|row| row.destination() == Some(host));
    arriving.try_for_each(|row| {
        abort(tx, changes, row, Refusal::Conflict(format!("the host `{host}` is draining")))
    })
}

/// Aborts the migrations whose source or destination is lost. Each sandbox stays on its source.
pub(crate) fn abort_stalled(watchers: &Watchers, tx: &Tx<'_>, changes: &mut ChangeSet) -> Result<()> {
    for row in tx.sandboxes_in_migration()? {
        let is_lost = |host: &&Name| watchers.of(host, Role::Host).is_none_or(|stream| stream.is_lost());
        if let Some(host) = row.host.iter().chain(row.destination()).find(is_lost) {
            let reason = Refusal::Failed(format!("the host `{host}` is unavailable"));
            abort(tx, changes, row, reason)?;
        }
    }
    Ok(())
}

pub(crate) fn abort(
    tx: &Tx<'_>,
    changes: &mut ChangeSet,
    mut row: SandboxRow,
    reason: Refusal,
) -> Result<()> {
    let Some(ActiveMigration { migration_id, destination }) = row.migration.take() else { return Ok(()) };
    tracing::warn!(sandbox = %row.name.name, %reason, "a move has been aborted");
    changes.aborted_migrations.push((migration_id, reason));
    tx.set_location(&row)?;
    destination.iter().try_for_each(|host| changes.order_cleanup(tx, &row.id, host, None))?;
    changes.update_sandbox(tx, &row)
}

fn is_in_migration(row: &SandboxRow, migration_id: &MigrationId) -> bool {
    row.migration.as_ref().is_some_and(|migration| migration.migration_id == *migration_id)
}
