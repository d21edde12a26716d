//! A result row of either database, and the encodings of values in columns.

use std::str::FromStr;

use jiff::Timestamp;
use porthole_config::{Invalid, ScopedName};
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, Value, ValueRef};
use serde::de::DeserializeOwned;

use super::postgres_types::cell;

pub(crate) enum Row<'a> {
    Sqlite(&'a rusqlite::Row<'a>),
    Postgres(&'a tokio_postgres::Row),
}

impl Row<'_> {
    pub(crate) fn get<T: FromSql>(&self, column: &str) -> rusqlite::Result<T> {
        match self {
            Self::Sqlite(row) => row.get(column),
            Self::Postgres(row) => Ok(T::column_result(cell(row, column)?)?),
        }
    }

    /// The row's values, in column order.
    pub(crate) fn values(&self) -> rusqlite::Result<Vec<Value>> {
        let own = |cell: rusqlite::Result<ValueRef<'_>>| Ok(Value::column_result(cell?)?);
        match self {
            Self::Sqlite(row) => {
                (0..row.as_ref().column_count()).map(|column| own(row.get_ref(column))).collect()
            }
            Self::Postgres(row) => (0..row.len()).map(|column| own(cell(row, column))).collect(),
        }
    }
}

/// A value that is stored as JSON text.
pub(crate) struct Json<T>(pub(crate) T);

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

/// A value that is stored as text, and parsed when it is read.
pub(crate) struct Parsed<T>(pub(crate) T);

impl<T: FromStr<Err = Invalid>> FromSql for Parsed<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_str()?.parse().map(Self).map_err(FromSqlError::other)
    }
}

pub(crate) fn json<T: DeserializeOwned>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    row.get(column).map(|Json(value)| value)
}

pub(crate) fn parsed<T: FromStr<Err = Invalid>>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    row.get(column).map(|Parsed(value)| value)
}

pub(crate) fn optional<T: FromStr<Err = Invalid>>(
    row: &Row<'_>,
    column: &str,
) -> rusqlite::Result<Option<T>> {
    Ok(row.get::<Option<_>>(column)?.map(|Parsed(value)| value))
}

pub(crate) fn time(row: &Row<'_>, column: &str) -> rusqlite::Result<Timestamp> {
    Timestamp::from_second(row.get(column)?).map_err(|error| FromSqlError::other(error).into())
}

pub(crate) fn scoped_name(row: &Row<'_>) -> rusqlite::Result<ScopedName> {
    Ok(ScopedName { tenant: parsed(row, "tenant")?, name: parsed(row, "name")? })
}

/// The parameters for the columns `tenant` and `name`.
pub(crate) fn name_columns(name: &ScopedName) -> [&str; 2] {
    [name.tenant.as_str(), name.name.as_str()]
}

/// The value for an `ordinal` column, which orders rows by the time of their creation.
pub(crate) fn ordinal() -> i64 {
    Timestamp::now().as_microsecond()
}
