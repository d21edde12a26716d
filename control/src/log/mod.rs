//! The egress log: what sandboxes tried to reach, and how many bytes they exchanged. The log has its own connections,
//! and in SQLite its own file, so that a flood of entries never blocks the store.

pub(crate) mod attribution;
pub(crate) mod export;

mod backend;
mod connections;
mod export_cursor;
mod otlp;
mod read;
mod write;

pub(crate) use self::backend::open_postgres;
pub(crate) use self::connections::Log;
pub(crate) use self::read::{Filter, UsageRow};
