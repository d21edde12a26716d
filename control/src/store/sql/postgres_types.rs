//! Translates types, placeholders and values between SQLite's conventions and PostgreSQL's.

use bytes::BytesMut;
use rusqlite::types::{FromSqlError, Value, ValueRef};
use tokio_postgres::Row;
use tokio_postgres::row::RowIndex;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};

use crate::error::Result;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(super) fn cell(row: &Row, column: impl RowIndex + std::fmt::Display) -> rusqlite::Result<ValueRef<'_>> {
    Ok(row.try_get(column).map(|Decode(value)| value).map_err(FromSqlError::other)?)
}

/// Translates the column types. The "C" collation orders text by its bytes, as SQLite does.
pub(super) fn translate_schema(schema: &str) -> String {
    let swaps =
        [(") STRICT;", ");"), (" INTEGER", " BIGINT"), (" BLOB", " BYTEA"), (" TEXT", " TEXT COLLATE \"C\"")];
    swaps.iter().fold(schema.into(), |schema: String, (sqlite, postgres)| schema.replace(sqlite, postgres))
}

/// Turns `?` and `?N` into `$N`. A query must not mix the two forms.
pub(super) fn translate_placeholders(sql: &str) -> String {
    let mut parts = sql.split('?');
    let start = parts.next().unwrap_or_default().to_owned();
    (1..).zip(parts).fold(start, |sql, (number, part)| {
        match part.starts_with(|char: char| char.is_ascii_digit()) {
            true => format!("{sql}${part}"),
            false => format!("{sql}${number}{part}"),
        }
    })
}

#[derive(Debug)]
pub(super) struct Encode<'a>(pub(super) &'a Value);

impl ToSql for Encode<'_> {
    fn to_sql(&self, kind: &Type, bytes: &mut BytesMut) -> Result<IsNull, BoxError> {
        match self.0 {
            Value::Null => Ok(IsNull::Yes),
            Value::Integer(number) => number.to_sql_checked(kind, bytes),
            Value::Real(number) => number.to_sql_checked(kind, bytes),
            Value::Text(text) => text.to_sql_checked(kind, bytes),
            Value::Blob(blob) => blob.to_sql_checked(kind, bytes),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

struct Decode<'a>(ValueRef<'a>);

impl<'a> FromSql<'a> for Decode<'a> {
    fn from_sql(kind: &Type, bytes: &'a [u8]) -> Result<Self, BoxError> {
        Ok(Self(match *kind {
            Type::BOOL => ValueRef::Integer(bool::from_sql(kind, bytes)?.into()),
            Type::INT4 => ValueRef::Integer(i32::from_sql(kind, bytes)?.into()),
            Type::INT8 => ValueRef::Integer(i64::from_sql(kind, bytes)?),
            Type::TEXT => ValueRef::Text(bytes),
            _ => ValueRef::Blob(bytes),
        }))
    }

    fn from_sql_null(_: &Type) -> Result<Self, BoxError> {
        Ok(Self(ValueRef::Null))
    }

    fn accepts(kind: &Type) -> bool {
        [Type::BOOL, Type::INT4, Type::INT8, Type::TEXT, Type::BYTEA].contains(kind)
    }
}
