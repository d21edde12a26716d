//! The names of the store's files in control's folder.

pub(crate) const DATABASE: &str = "porthole.db";
/// The name of the SQLite file after `move-store` has copied the store to PostgreSQL.
pub(crate) const MOVED_DATABASE: &str = "moved-to-postgres.db";
/// An empty marker file. Without the marker, settings that lack `[store] url` would start a new store in SQLite.
pub(crate) const IN_POSTGRES: &str = "store-is-in-postgres";
pub(crate) const MASTER_KEY: &str = "master-key";
/// Holds the new master key during a rotation.
pub(crate) const NEXT_MASTER_KEY: &str = "master-key-next";
/// A backup that has passed its checks. Once this file exists, the restore is committed.
pub(crate) const RESTORED_DATABASE: &str = "restored.db";
/// Begins the name of a temporary file for a backup that is being made or restored.
pub(crate) const TEMPORARY_PREFIX: &str = "draft-";
