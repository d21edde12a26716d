//! One interface to SQLite and PostgreSQL, for the store and the egress log.

pub(crate) mod row;

mod database;
mod parameters;
mod pool;
mod postgres;
mod postgres_config;
mod postgres_session;
mod postgres_tls;
mod postgres_types;

pub(crate) use self::database::{Database, Durability, LIST_LENGTHS, SchemaTooNew, open_sqlite_file};
pub(crate) use self::parameters::Parameters;
pub(crate) use self::pool::{Pool, open_sqlite_to_read};
pub(crate) use self::postgres::{ConnectionKind, PostgresSavepoint};
pub(crate) use self::postgres_config::PostgresConfig;
