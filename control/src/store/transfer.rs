//! Copies the store between SQLite and PostgreSQL, for `porthole move-store` and for backups.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};

use super::files::{DATABASE, MOVED_DATABASE};
use super::schema::{MIGRATIONS, MIGRATIONS_TABLE};
use super::sql::{ConnectionKind, Database, Durability, PostgresConfig};
use super::writer::{Store, is_blank};
use crate::error::Result;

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

/// Fails if the store is not in `folder`, since it may then be in use elsewhere.
pub(crate) fn has_sandboxes(folder: &Path) -> anyhow::Result<bool> {
    ensure!(
        folder.join(DATABASE).exists(),
        "this state folder's store is in PostgreSQL; use an empty folder"
    );
    let (store, mut has_any) = (Store::open(folder, None)?, false);
    let sql = "SELECT id FROM sandboxes UNION ALL SELECT id FROM snapshots LIMIT 1";
    store.database.each(sql, &[], &mut |_| {
        has_any = true;
        Ok(())
    })?;
    Ok(has_any)
}

/// Copies in one transaction into a database that has just been migrated. Returns the number of rows.
pub(super) fn copy_all_rows(from: &Database, to: &Database) -> Result<u64> {
    from.run("BEGIN")?;
    to.begin(Durability::Immediate)?;
    to.run("DELETE FROM tenants")?;
    let mut rows = 0;
    // The migrations create each table after the tables that it refers to, so their order satisfies the foreign keys.
    let tables = |verb, end| {
        let lines = MIGRATIONS.iter().flat_map(|schema| schema.lines());
        lines.filter_map(move |line| line.strip_prefix(verb)?.strip_suffix(end))
    };
    for table in tables("CREATE TABLE ", " (")
        .filter(|created| tables("DROP TABLE ", ";").all(|dropped| dropped != *created))
    {
        from.each(&format!("SELECT * FROM {table}"), &[], &mut |row| {
            let values = row.values()?;
            let insert = format!("INSERT INTO {table} VALUES ({})", vec!["?"; values.len()].join(", "));
            to.send(&insert, values).map(|()| rows += 1)
        })?;
    }
    from.run("ROLLBACK")?;
    to.commit().map(|()| rows)
}
