//! How values are kept in columns.

use std::str::FromStr;

use jiff::Timestamp;
use porthole_config::{Invalid, ScopedName};
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use serde::de::DeserializeOwned;

use super::Row;

pub(crate) struct Json<T>(pub(crate) T);

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

pub(crate) struct Checked<T>(pub(crate) T);

impl<T: FromStr<Err = Invalid>> FromSql for Checked<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_str()?.parse().map(Self).map_err(FromSqlError::other)
    }
}

pub(crate) fn json<T: DeserializeOwned>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    row.get(column).map(|Json(value)| value)
}

pub(crate) fn checked<T: FromStr<Err = Invalid>>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    row.get(column).map(|Checked(value)| value)
}

pub(crate) fn time(row: &Row<'_>, column: &str) -> rusqlite::Result<Timestamp> {
    Timestamp::from_second(row.get(column)?).map_err(|error| FromSqlError::other(error).into())
}

pub(crate) fn scoped_name(row: &Row<'_>) -> rusqlite::Result<ScopedName> {
    Ok(ScopedName { tenant: checked(row, "tenant")?, name: checked(row, "name")? })
}

/// A name as the parameters `?1` and `?2`.
pub(crate) fn key(name: &ScopedName) -> [&str; 2] {
    [name.tenant.as_str(), name.name.as_str()]
}

/// Orders rows by their making.
pub(crate) fn ordinal() -> i64 {
    Timestamp::now().as_microsecond()
}
