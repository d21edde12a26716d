//! A connection to SQLite or PostgreSQL. Each query is written once for both, with `?` or `?N` for its parameters.

use std::path::Path;

use anyhow::ensure;
use rusqlite::types::Value;
use rusqlite::{Connection, params_from_iter};

use super::parameters::Parameters;
use super::postgres::{Access, ConnectionKind, PostgresClient};
use super::postgres_config::PostgresConfig;
use super::postgres_types::translate_schema;
use super::row::Row;
use crate::error::{Error, Result};

/// Prepared statements are cached, so a list in a statement has one of only these lengths.
pub(crate) const LIST_LENGTHS: [usize; 3] = [1, 16, 128];

type Visitor<'a> = &'a mut dyn FnMut(&Row<'_>) -> Result<()>;

/// When a commit becomes safe from a power loss. A commit is always safe from a crash of the process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Durability {
    Immediate,
    /// With the next immediate commit.
    Deferred,
}

pub(crate) enum Database {
    Sqlite(Connection),
    Postgres(Box<PostgresClient>),
}

#[derive(Debug, thiserror::Error)]
#[error("a newer Porthole has written it (schema {0}, and this one knows {1}); upgrade")]
pub(crate) struct SchemaTooNew(pub(crate) u32, pub(crate) usize);

/// Rolls the transaction back when dropped, unless the transaction has been committed.
struct RollbackGuard<'a>(&'a Database);

impl Database {
    pub(crate) fn postgres(postgres: &PostgresConfig, kind: ConnectionKind) -> Result<Self> {
        Ok(Self::Postgres(PostgresClient::connect(postgres, kind)?.into()))
    }

    /// Runs the migrations that a PostgreSQL database lacks. `table` lists the migrations that have run.
    pub(crate) fn migrate(&self, table: &str, migrations: &[&str]) -> anyhow::Result<()> {
        self.transact(Durability::Immediate, || {
            self.run(&format!("CREATE TABLE IF NOT EXISTS {table} (number BIGINT PRIMARY KEY)"))?;
            let version = self.rows(&format!("SELECT number FROM {table}"), (), |_| Ok(()))?.len();
            ensure!(version <= migrations.len(), SchemaTooNew(version as u32, migrations.len()));
            for (number, migration) in (1_i64..).zip(migrations).skip(version) {
                self.run(&translate_schema(migration))?;
                self.send(&format!("INSERT INTO {table} VALUES (?)"), [number])?;
            }
            Ok(())
        })
    }

    /// Runs `work` in a transaction. Reconnects first if the connection has been lost.
    pub(crate) fn transact<T, E: From<Error>>(
        &self,
        durability: Durability,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.begin(durability)?;
        let _guard = RollbackGuard(self);
        let result = work()?;
        self.commit()?;
        Ok(result)
    }

    pub(crate) fn begin(&self, durability: Durability) -> Result<()> {
        match (self, durability) {
            (Self::Sqlite(_), Durability::Immediate) => self.run("PRAGMA synchronous = FULL; BEGIN"),
            (Self::Sqlite(_), Durability::Deferred) => self.run("PRAGMA synchronous = NORMAL; BEGIN"),
            (Self::Postgres(client), Durability::Immediate) => client.begin("BEGIN"),
            (Self::Postgres(client), Durability::Deferred) => {
                client.begin("BEGIN; SET LOCAL synchronous_commit = off")
            }
        }
    }

    pub(crate) fn commit(&self) -> Result<()> {
        match self {
            Self::Sqlite(_) => self.run("COMMIT"),
            Self::Postgres(client) => client.commit(),
        }
    }

    /// Does nothing outside a transaction.
    pub(crate) fn roll_back(&self) {
        match self {
            Self::Sqlite(connection) if connection.is_autocommit() => {}
            Self::Sqlite(_) => drop(self.run("ROLLBACK")),
            Self::Postgres(client) => client.roll_back(),
        }
    }

    /// Runs statements that have no parameters.
    pub(crate) fn run(&self, sql: &str) -> Result<()> {
        match self {
            Self::Sqlite(connection) => Ok(connection.execute_batch(sql)?),
            Self::Postgres(client) => client.run(sql),
        }
    }

    /// Returns how many rows have changed.
    pub(crate) fn write(&self, sql: &str, values: &[Value]) -> Result<u64> {
        match self {
            Self::Sqlite(connection) => {
                Ok(connection.prepare_cached(sql)?.execute(params_from_iter(values))? as u64)
            }
            Self::Postgres(client) => client.write(sql, values),
        }
    }

    /// Pipelines a write inside a transaction. If the write fails, a later statement or the commit returns the error.
    pub(crate) fn send(&self, sql: &str, parameters: impl Parameters) -> Result<()> {
        let values = parameters.values()?;
        match self {
            Self::Sqlite(_) => self.write(sql, &values).map(drop),
            Self::Postgres(client) => client.send(sql, values),
        }
    }

    /// Like [`Self::send`], for many rows in few statements. `sql` has `{rows}` where a `VALUES` clause lists them.
    pub(crate) fn send_rows(&self, sql: &str, rows: impl IntoIterator<Item: Parameters>) -> Result<()> {
        let mut rest = rows.into_iter().map(Parameters::values).collect::<Result<Vec<_>>>()?.into_iter();
        while let Some(count) = LIST_LENGTHS.into_iter().rfind(|length| *length <= rest.len()) {
            let values = Vec::from_iter(rest.by_ref().take(count).flatten());
            let row = format!("({})", vec!["?"; values.len() / count].join(", "));
            self.send(&sql.replace("{rows}", &vec![row; count].join(", ")), values)?;
        }
        Ok(())
    }

    /// Runs a statement that only reads.
    pub(crate) fn rows<T>(
        &self,
        sql: &str,
        parameters: impl Parameters,
        mut read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.each(sql, &parameters.values()?, &mut |row| read(row).map(|row| rows.push(row)))?;
        Ok(rows)
    }

    /// Runs a write that has a `RETURNING` clause.
    pub(crate) fn write_returning<T>(
        &self,
        sql: &str,
        parameters: impl Parameters,
        read: impl Fn(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        let mut visit = |row: &Row<'_>| read(row).map(|row| rows.push(row));
        self.query(Access::Write, sql, &parameters.values()?, &mut visit)?;
        Ok(rows)
    }

    /// Streams the rows of a statement that only reads. `visit` must not use this database.
    pub(crate) fn each(&self, sql: &str, values: &[Value], visit: Visitor<'_>) -> Result<()> {
        self.query(Access::Read, sql, values, visit)
    }

    fn query(&self, access: Access, sql: &str, values: &[Value], visit: Visitor<'_>) -> Result<()> {
        match self {
            Self::Sqlite(connection) => {
                let mut query = connection.prepare_cached(sql)?;
                query.query_and_then(params_from_iter(values), |row| visit(&Row::Sqlite(row)))?.collect()
            }
            Self::Postgres(client) => client.each(access, sql, values, &mut |row| visit(&Row::Postgres(row))),
        }
    }
}

impl Drop for RollbackGuard<'_> {
    fn drop(&mut self) {
        self.0.roll_back();
    }
}

/// Opens an SQLite file, and runs the migrations that the file lacks.
pub(crate) fn open_sqlite_file(database: &Path, migrations: &[&str]) -> anyhow::Result<Connection> {
    let mut connection = Connection::open(database)?;
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(version as usize <= migrations.len(), SchemaTooNew(version, migrations.len()));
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
