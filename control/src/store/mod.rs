//! The store: SQLite, reached only through transactions.

mod access;
mod audit;
pub(crate) mod backup;
mod certificates;
pub(crate) mod columns;
mod events;
mod keys;
mod linked;
mod plugins;
mod policies;
mod rekey;
mod sandboxes;
mod secrets;
mod shelf;
mod snapshots;
mod ssh;
mod tokens;

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use rusqlite::{Connection, Params, Row, Transaction};

pub(crate) use self::access::{FIRST_KEY, new_api_key};
pub(crate) use self::keys::Purpose;
use self::linked::Linked;
pub(crate) use self::plugins::Need;
pub(crate) use self::sandboxes::{SandboxRow, Search};
pub(crate) use self::snapshots::SnapshotRow;
use crate::compiler::Compiler;
use crate::error::Result;
use crate::seal::MasterKey;

/// The schema's version is the number of these that have run. A released one is never edited.
const MIGRATIONS: [&str; 1] = [include_str!("migrations/001-start.sql")];

const DATABASE: &str = "porthole.db";
const MASTER_KEY: &str = "master-key";

pub(crate) struct Store {
    connection: Connection,
    key: MasterKey,
    key_path: PathBuf,
    linked: RefCell<Linked>,
    pub(crate) compiler: Arc<Compiler>,
}

/// When a commit is safe from a loss of power. From a crash it always is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Durability {
    Now,
    WithTheNext,
}

/// One transaction.
pub(crate) struct Tx<'a> {
    sql: Transaction<'a>,
    key: &'a MasterKey,
    linked: &'a RefCell<Linked>,
    pub(crate) compiler: &'a Compiler,
}

impl Store {
    pub(crate) fn open(folder: &Path) -> anyhow::Result<Self> {
        let (database, key_path) = (folder.join(DATABASE), folder.join(MASTER_KEY));
        backup::settle(folder).context("cannot finish a restore")?;
        // A new key would not open an old store, so a missing one is then an error.
        if !database.exists() && !key_path.exists() {
            MasterKey::create(&key_path)?;
        }
        let key = MasterKey::load(&key_path)?;
        let connection = connect(&database, &MIGRATIONS).map_err(|error| {
            let advice =
                if error.is::<TooNew>() { "" } else { " (`porthole restore` replaces a damaged store)" };
            error.context(format!("cannot open {}{advice}", database.display()))
        })?;
        backup::drop_key(&connection)?;
        let compiler = Arc::new(Compiler::new(folder.join("compiled")));
        let mut store = Self { connection, key, key_path, linked: RefCell::default(), compiler };
        store.finish_rotation()?;
        Ok(store)
    }

    /// Keeps all of `work`, durably, or none of it.
    pub(crate) fn transact<T>(&mut self, work: impl FnOnce(&Tx<'_>) -> Result<T>) -> Result<T> {
        let tx = self.begin()?;
        let result = work(&tx)?;
        tx.sql.commit()?;
        tx.linked.borrow_mut().is_tentative = false;
        Ok(result)
    }

    pub(crate) fn transact_as<T>(
        &mut self,
        durability: Durability,
        work: impl FnOnce(&Tx<'_>) -> Result<T>,
    ) -> Result<T> {
        if durability == Durability::Now {
            return self.transact(work);
        }
        self.connection.execute_batch("PRAGMA synchronous = NORMAL")?;
        let result = self.transact(work);
        self.connection.execute_batch("PRAGMA synchronous = FULL")?;
        result
    }

    /// Keeps none of `work`.
    pub(crate) fn rehearse<T>(&mut self, work: impl FnOnce(&Tx<'_>) -> Result<T>) -> Result<T> {
        work(&self.begin()?)
    }

    /// Grows with each row that is written.
    pub(crate) fn writes(&self) -> u64 {
        self.connection.total_changes()
    }

    fn begin(&mut self) -> Result<Tx<'_>> {
        if self.linked.get_mut().is_tentative {
            self.linked.take();
        }
        Ok(Tx {
            sql: self.connection.transaction()?,
            key: &self.key,
            linked: &self.linked,
            compiler: &self.compiler,
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("a newer Porthole has written it (schema {0}, and this one knows {1}); upgrade")]
struct TooNew(u32, usize);

pub(crate) fn connect(database: &Path, migrations: &[&str]) -> anyhow::Result<Connection> {
    let mut connection = Connection::open(database)?;
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(version as usize <= migrations.len(), TooNew(version, migrations.len()));
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;
         PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;",
    )?;
    connection.set_prepared_statement_cache_capacity(64);
    for (next, migration) in (1_u32..).zip(migrations).skip(version as usize) {
        let transaction = connection.transaction()?;
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", next)?;
        transaction.commit()?;
    }
    Ok(connection)
}

impl Tx<'_> {
    /// Returns whether any row changed.
    fn write(&self, sql: &str, params: impl Params) -> Result<bool> {
        Ok(self.sql.prepare_cached(sql)?.execute(params)? > 0)
    }

    fn rows<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.sql.prepare_cached(sql)?.query_and_then(params, read)?.collect()
    }

    fn row<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.rows(sql, params, read)?.pop())
    }
}

#[cfg(test)]
mod tests {
    use porthole_config::{ScopedName, Secret};

    use super::*;
    use crate::error::Error;

    fn name(tenant: &str) -> ScopedName {
        ScopedName { tenant: tenant.parse().unwrap(), name: "key".parse().unwrap() }
    }

    #[test]
    fn a_migration_runs_once_and_whole_or_not_at_all() {
        let folder = tempfile::tempdir().unwrap();
        let database = folder.path().join("db");
        let [first, second] = ["CREATE TABLE t (a); INSERT INTO t VALUES (1)", "INSERT INTO t VALUES (2)"];
        connect(&database, &[first]).unwrap();
        connect(&database, &[first, "INSERT INTO t VALUES (40); nonsense"]).unwrap_err();
        connect(&database, &[first, second]).unwrap();
        let sum: u32 = connect(&database, &[first, second])
            .unwrap()
            .query_row("SELECT sum(a) FROM t", [], |row| row.get(0))
            .unwrap();
        assert_eq!(sum, 3);
        assert!(connect(&database, &[first]).unwrap_err().to_string().contains("a newer Porthole"));
    }

    #[test]
    fn a_lost_master_key_is_not_replaced() {
        let folder = tempfile::tempdir().unwrap();
        Store::open(folder.path()).unwrap();
        std::fs::remove_file(folder.path().join("master-key")).unwrap();
        assert!(Store::open(folder.path()).err().unwrap().to_string().contains("restore it from a backup"));
    }

    #[test]
    fn tenants_scope_names_and_a_failed_transaction_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let mut store = Store::open(folder.path()).unwrap();
        let fill = |tx: &Tx<'_>| {
            tx.write("INSERT INTO tenants VALUES ('other')", [])?;
            ["default", "other"].iter().try_for_each(|tenant| {
                tx.put_secret(&name(tenant), &Secret::new(tenant.to_string()), None).map(drop)
            })
        };
        store.transact(fill).unwrap();
        store.transact(|tx| tx.delete_secret(&name("default"))).unwrap();
        store.transact(|tx| tx.delete_secret(&name("other")).and(Err::<(), _>(Error::DiskFull))).unwrap_err();

        let left = store.transact(|tx| tx.all_secrets()).unwrap();
        assert_eq!(
            left.iter().map(|secret| (&secret.name, secret.value.expose())).collect::<Vec<_>>(),
            [(&name("other"), "other")]
        );
    }
}
