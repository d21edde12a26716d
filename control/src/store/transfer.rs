//! Copies a whole store from one database to the other.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};

use super::database::Database;
use super::postgres::{Address, Server};
use super::{DATABASE, Durability, LEDGER, MIGRATIONS, MOVED, Store};
use crate::error::Result;

/// With the log. Returns how many rows the store had. The state folder's control is not running.
pub(crate) fn move_to_postgres(folder: &Path, address: &Address) -> anyhow::Result<u64> {
    ensure!(folder.join(DATABASE).exists(), "there is no {} to move", folder.join(DATABASE).display());
    let (store, target) = (Store::open(folder, None)?, Database::Postgres(Server::take(address)?.into()));
    target.migrate(LEDGER, &MIGRATIONS).context("cannot make the tables")?;
    ensure!(super::is_blank(&target)?, "that database holds a store already; name an empty one");
    let rows = copy(&store.database, &target)?;
    drop(store);
    fs::rename(folder.join(DATABASE), folder.join(MOVED))?;
    fs::File::open(folder)?.sync_all()?;
    crate::log::open_postgres(folder, address)
        .context("the store has moved, and the next start moves the log")?;
    Ok(rows)
}

/// All of it or none, in place of what the migrations have put there. Returns how many rows there were.
pub(super) fn copy(from: &Database, to: &Database) -> Result<u64> {
    from.run("BEGIN")?;
    to.begin(Durability::Now)?;
    to.run("DELETE FROM tenants")?;
    let mut rows = 0;
    // Each table is made after those that it refers to.
    let named = |verb, end| {
        let lines = MIGRATIONS.iter().flat_map(|schema| schema.lines());
        lines.filter_map(move |line| line.strip_prefix(verb)?.strip_suffix(end))
    };
    for table in
        named("CREATE TABLE ", " (").filter(|made| named("DROP TABLE ", ";").all(|gone| gone != *made))
    {
        from.each(&format!("SELECT * FROM {table}"), &[], |row| {
            let values = row.values()?;
            let insert = format!("INSERT INTO {table} VALUES ({})", vec!["?"; values.len()].join(", "));
            to.send(&insert, values).map(|()| rows += 1)
        })?;
    }
    from.run("ROLLBACK")?;
    to.commit().map(|()| rows)
}
