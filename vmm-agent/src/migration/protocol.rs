//! The host's decisions in a migration, as pure functions of a sandbox's record.

use porthole_config::lifecycle::State;
use porthole_wire::migration::{MigrationId, MigrationSide};

use crate::record::Record;

/// Whether a source may send this sandbox here, under `migration_id`.
pub(super) fn accepts_transfer(record: &Record, migration_id: &MigrationId) -> bool {
    let migration = record.definition.migration.as_ref();
    migration.is_some_and(|migration| migration.migration_id == *migration_id)
        && is_destination(record)
        && !record.is_prepared()
}

/// Whether only control can end the current migration. A source that has not prepared may still abort by itself.
pub(crate) fn awaits_decision(record: &Record) -> bool {
    record.is_prepared() || is_destination(record)
}

/// Whether the guest's memory is live, rather than saved to disk or discarded.
pub(super) fn is_in_memory(state: State) -> bool {
    matches!(state, State::Running | State::Paused)
}

fn is_destination(record: &Record) -> bool {
    record.definition.migration.as_ref().is_some_and(|migration| migration.side == MigrationSide::Destination)
}
