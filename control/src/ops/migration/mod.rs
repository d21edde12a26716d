//! Control's side of a migration. Control begins the migration and then commits or aborts it, as the coordinator of a
//! two-phase commit. [`porthole_wire::migration`] describes the whole protocol.

mod coordinator;
mod protocol;

#[cfg(test)]
mod tests;

pub(crate) use self::coordinator::{archive_idle, await_finished, migrate, on_failed, on_prepared};
pub(crate) use self::protocol::{Destination, Prepared, abort, abort_arrivals, abort_stalled};
