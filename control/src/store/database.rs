//! The two databases, behind what they have in common. Every query is written once, with `?` or `?N` for its
//! parameters.

use std::path::Path;

use anyhow::ensure;
use rusqlite::types::{FromSql, Value, ValueRef};
use rusqlite::{Connection, params_from_iter};

use super::Durability;
use super::parameters::Parameters;
use super::postgres::{self, Address, Server};
use crate::error::{Error, Result};

pub(crate) enum Database {
    Sqlite(Connection),
    Postgres(Box<Server>),
}

pub(crate) enum Row<'a> {
    Sqlite(&'a rusqlite::Row<'a>),
    Postgres(&'a tokio_postgres::Row),
}

#[derive(Debug, thiserror::Error)]
#[error("a newer Porthole has written it (schema {0}, and this one knows {1}); upgrade")]
pub(super) struct TooNew(pub(super) u32, pub(super) usize);

/// Rolls a transaction back, unless that has been committed.
struct Undo<'a>(&'a Database);

impl Database {
    /// A connection to PostgreSQL for tables that are not the store's. `greeting` runs whenever it is made.
    pub(crate) fn aside(address: &Address, greeting: &'static str) -> Result<Self> {
        Ok(Self::Postgres(Server::aside(address, greeting)?.into()))
    }

    /// For PostgreSQL. The table `ledger` lists those that have run.
    pub(crate) fn migrate(&self, ledger: &str, migrations: &[&str]) -> anyhow::Result<()> {
        self.transact(Durability::Now, || {
            self.run(&format!("CREATE TABLE IF NOT EXISTS {ledger} (number BIGINT PRIMARY KEY)"))?;
            let version = self.rows(&format!("SELECT number FROM {ledger}"), (), |_| Ok(()))?.len();
            ensure!(version <= migrations.len(), TooNew(version as u32, migrations.len()));
            for (number, migration) in (1_i64..).zip(migrations).skip(version) {
                self.run(&postgres::with_own_types(migration))?;
                self.send(&format!("INSERT INTO {ledger} VALUES (?)"), [number])?;
            }
            Ok(())
        })
    }

    /// Keeps all of `work`, or none of it. A connection that has been lost is made again first.
    pub(crate) fn transact<T, E: From<Error>>(
        &self,
        durability: Durability,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.begin(durability)?;
        let _undo = Undo(self);
        let result = work()?;
        self.commit()?;
        Ok(result)
    }

    pub(super) fn begin(&self, durability: Durability) -> Result<()> {
        match (self, durability) {
            (Self::Sqlite(_), Durability::Now) => self.run("PRAGMA synchronous = FULL; BEGIN"),
            (Self::Sqlite(_), Durability::WithTheNext) => self.run("PRAGMA synchronous = NORMAL; BEGIN"),
            (Self::Postgres(server), Durability::Now) => server.begin("BEGIN"),
            (Self::Postgres(server), Durability::WithTheNext) => {
                server.begin("BEGIN; SET LOCAL synchronous_commit = off")
            }
        }
    }

    pub(super) fn commit(&self) -> Result<()> {
        match self {
            Self::Sqlite(_) => self.run("COMMIT"),
            Self::Postgres(server) => server.commit(),
        }
    }

    /// Does nothing outside a transaction.
    pub(super) fn roll_back(&self) {
        match self {
            Self::Sqlite(connection) if connection.is_autocommit() => {}
            Self::Sqlite(_) => drop(self.run("ROLLBACK")),
            Self::Postgres(server) => server.roll_back(),
        }
    }

    /// Statements with no parameters.
    pub(crate) fn run(&self, sql: &str) -> Result<()> {
        match self {
            Self::Sqlite(connection) => Ok(connection.execute_batch(sql)?),
            Self::Postgres(server) => server.run(sql),
        }
    }

    /// Returns how many rows have changed.
    pub(super) fn write(&self, sql: &str, values: &[Value]) -> Result<u64> {
        match self {
            Self::Sqlite(connection) => {
                Ok(connection.prepare_cached(sql)?.execute(params_from_iter(values))? as u64)
            }
            Self::Postgres(server) => server.write(sql, values),
        }
    }

    /// A write that is not waited for, in a transaction. If it fails, a later statement or the commit does.
    pub(crate) fn send(&self, sql: &str, parameters: impl Parameters) -> Result<()> {
        match self {
            Self::Sqlite(_) => self.write(sql, &parameters.values()?).map(drop),
            Self::Postgres(server) => server.send(sql, parameters.values()?),
        }
    }

    pub(crate) fn rows<T>(
        &self,
        sql: &str,
        parameters: impl Parameters,
        mut read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.each(sql, &parameters.values()?, |row| read(row).map(|row| rows.push(row))).map(|()| rows)
    }

    /// `visit` must not use this database.
    pub(crate) fn each(
        &self,
        sql: &str,
        values: &[Value],
        mut visit: impl FnMut(&Row<'_>) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Sqlite(connection) => {
                let mut query = connection.prepare_cached(sql)?;
                query.query_and_then(params_from_iter(values), |row| visit(&Row::Sqlite(row)))?.collect()
            }
            Self::Postgres(server) => server.each(sql, values, |row| visit(&Row::Postgres(row))),
        }
    }
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        self.0.roll_back();
    }
}

impl Row<'_> {
    pub(crate) fn get<T: FromSql>(&self, column: &str) -> rusqlite::Result<T> {
        match self {
            Self::Sqlite(row) => row.get(column),
            Self::Postgres(row) => Ok(T::column_result(postgres::cell(row, column)?)?),
        }
    }

    /// In the order of the columns.
    pub(crate) fn values(&self) -> rusqlite::Result<Vec<Value>> {
        let own = |cell: rusqlite::Result<ValueRef<'_>>| Ok(Value::column_result(cell?)?);
        match self {
            Self::Sqlite(row) => {
                (0..row.as_ref().column_count()).map(|column| own(row.get_ref(column))).collect()
            }
            Self::Postgres(row) => (0..row.len()).map(|column| own(postgres::cell(row, column))).collect(),
        }
    }
}

/// Opens a file of SQLite's, and runs the migrations that it lacks.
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
