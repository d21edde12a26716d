//! A result row of either database, and the encodings of values in columns.

use std::str::FromStr;

use jiff::Timestamp;
use porthole_config::{Invalid, ScopedName};
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, Value, ValueRef};
use serde::de::DeserializeOwned;

use super::postgres_types::cell;
use crate::error::Result;

pub(crate) enum Row<'a> {
    Sqlite(&'a rusqlite::Row<'a>),
    Postgres(&'a tokio_postgres::Row),
}

impl Row<'_> {
    pub(crate) fn get<T: FromSql>(&self, column: &str) -> Result<T> {
        match self {
            Self::Sqlite(row) => Ok(row.get(column)?),
            Self::Postgres(row) => decode(cell(row, column)?),
        }
    }

    /// The row's values, in column order.
    pub(crate) fn values(&self) -> Result<Vec<Value>> {
        match self {
            Self::Sqlite(row) => {
                (0..row.as_ref().column_count()).map(|at| decode(row.get_ref(at)?)).collect()
            }
            Self::Postgres(row) => (0..row.len()).map(|at| decode(cell(row, at)?)).collect(),
        }
    }

    pub(crate) fn json<T: DeserializeOwned>(&self, column: &str) -> Result<T> {
        self.get(column).map(|Json(value)| value)
    }

    pub(crate) fn optional_json<T: DeserializeOwned>(&self, column: &str) -> Result<Option<T>> {
        Ok(self.get::<Option<_>>(column)?.map(|Json(value)| value))
    }

    pub(crate) fn parsed<T: FromStr<Err = Invalid>>(&self, column: &str) -> Result<T> {
        self.get(column).map(|Parsed(value)| value)
    }

    pub(crate) fn optional<T: FromStr<Err = Invalid>>(&self, column: &str) -> Result<Option<T>> {
        Ok(self.get::<Option<_>>(column)?.map(|Parsed(value)| value))
    }

    /// Reads a time that is stored in seconds.
    pub(crate) fn time(&self, column: &str) -> Result<Timestamp> {
        let time = Timestamp::from_second(self.get(column)?).map_err(FromSqlError::other);
        Ok(time.map_err(rusqlite::Error::from)?)
    }

    /// Reads the columns `tenant` and `name`.
    pub(crate) fn scoped_name(&self) -> Result<ScopedName> {
        Ok(ScopedName { tenant: self.parsed("tenant")?, name: self.parsed("name")? })
    }
}

fn decode<T: FromSql>(cell: ValueRef<'_>) -> Result<T> {
    Ok(T::column_result(cell).map_err(rusqlite::Error::from)?)
}

/// A value that is stored as JSON text.
pub(crate) struct Json<T>(pub(crate) T);

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

/// A value that is stored as text, and parsed when it is read.
struct Parsed<T>(T);

impl<T: FromStr<Err = Invalid>> FromSql for Parsed<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_str()?.parse().map(Self).map_err(FromSqlError::other)
    }
}

/// The value for an `ordinal` column, which orders rows by the time of their creation.
pub(crate) fn ordinal() -> i64 {
    Timestamp::now().as_microsecond()
}
