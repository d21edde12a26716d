//! Moves the store from SQLite to PostgreSQL, for `porthole move-store`.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};

use super::copy::copy_all_rows;
use super::files::{DATABASE, MOVED_DATABASE};
use super::schema::{MIGRATIONS, MIGRATIONS_TABLE};
use super::sql::{ConnectionKind, Database, PostgresConfig};
use super::writer::{Store, is_blank};

/// Returns the number of rows. Control must not be running.
pub(crate) fn move_to_postgres(folder: &Path, postgres: &PostgresConfig) -> anyhow::Result<u64> {
    ensure!(folder.join(DATABASE).exists(), "there is no {} to move", folder.join(DATABASE).display());
    let (store, target) = (Store::open(folder, None)?, Database::postgres(postgres, ConnectionKind::Leader)?);
    target.migrate(MIGRATIONS_TABLE, &MIGRATIONS).context("cannot make the tables")?;
    ensure!(is_blank(&target)?, "that database holds a store already; name an empty one");
    let rows = copy_all_rows(&store.database, &target)?;
    drop(store);
    fs::rename(folder.join(DATABASE), folder.join(MOVED_DATABASE))?;
    fs::File::open(folder)?.sync_all()?;
    Ok(rows)
}
