//! The two databases, behind what they have in common. Every query is written once, with `?` or `?N` for its
//! parameters.

use rusqlite::types::{FromSql, Value, ValueRef};
use rusqlite::{Connection, params_from_iter};

use super::Durability;
use super::columns::Columns;
use super::postgres::{self, Server};
use crate::error::Result;

pub(super) enum Database {
    Sqlite(Connection),
    Postgres(Box<Server>),
}

pub(crate) enum Row<'a> {
    Sqlite(&'a rusqlite::Row<'a>),
    Postgres(&'a ::postgres::Row),
}

#[derive(Debug, thiserror::Error)]
#[error("a newer Porthole has written it (schema {0}, and this one knows {1}); upgrade")]
pub(super) struct TooNew(pub(super) u32, pub(super) usize);

impl Database {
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
            // After a statement has failed, COMMIT alone would roll back and report no error.
            Self::Postgres(_) => self.run("SELECT 1; COMMIT"),
        }
    }

    /// Statements with no parameters.
    pub(super) fn run(&self, sql: &str) -> Result<()> {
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

    /// `visit` must not use this database.
    pub(super) fn each(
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

impl Row<'_> {
    pub(crate) fn get<T: FromSql>(&self, column: &str) -> rusqlite::Result<T> {
        match self {
            Self::Sqlite(row) => row.get(column),
            Self::Postgres(row) => Ok(T::column_result(postgres::cell(row, column)?)?),
        }
    }

    /// In the order of the columns.
    pub(super) fn values(&self) -> rusqlite::Result<Vec<Value>> {
        let own = |cell: rusqlite::Result<ValueRef<'_>>| Ok(Value::column_result(cell?)?);
        match self {
            Self::Sqlite(row) => {
                (0..row.as_ref().column_count()).map(|column| own(row.get_ref(column))).collect()
            }
            Self::Postgres(row) => (0..row.len()).map(|column| own(postgres::cell(row, column))).collect(),
        }
    }
}

impl Columns for Row<'_> {
    fn column<T: FromSql>(&self, name: &str) -> rusqlite::Result<T> {
        self.get(name)
    }
}
