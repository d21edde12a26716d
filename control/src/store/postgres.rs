//! PostgreSQL, on one connection that is made again when it is lost. All of it blocks.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytes::BytesMut;
use porthole_config::settings;
use porthole_wire::tls;
use postgres::config::{Host, SslMode, TargetSessionAttrs};
use postgres::error::SqlState;
use postgres::fallible_iterator::FallibleIterator;
use postgres::row::RowIndex;
use postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};
use postgres::{Client, Config, Statement};
use rusqlite::types::{FromSqlError, Value, ValueRef};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::database::TooNew;
use crate::error::{Error, Result};

/// For the server to accept, and to acknowledge what is sent. Every call of the API waits behind these.
const NETWORK_TIMEOUT: Duration = Duration::from_secs(5);
const RECONNECTION_PAUSE: Duration = Duration::from_millis(500);
/// One control at a time, which is never idle for long. The server frees the lock of one that has vanished.
const TAKE_OFFICE: &str = "SET idle_session_timeout = '20s'; SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 5;
                           SET tcp_keepalives_count = 3; SET tcp_user_timeout = 20000; SET lock_timeout = '5s';
                           SELECT pg_advisory_lock(8101820098873224293); RESET lock_timeout";

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// How to reach the database.
#[derive(Clone)]
pub(crate) struct Address {
    config: Config,
    tls: MakeRustlsConnect,
    /// Whether other controls may be waiting for the office, which then ends with its connection.
    pub(crate) is_contested: bool,
}

pub(super) struct Server {
    address: Address,
    /// What each new connection runs first.
    greeting: &'static str,
    session: RefCell<Session>,
    retry_at: Cell<Instant>,
    has_reconnected: Cell<bool>,
}

struct Session {
    client: Client,
    statements: HashMap<String, Statement>,
}

impl Address {
    /// Reads the roots, while the process still can. `None` for SQLite.
    pub(crate) fn of(settings: &settings::Store) -> anyhow::Result<Option<Self>> {
        let Some(url) = &settings.url else { return Ok(None) };
        // Certificates are always verified, and the client knows that mode by another name.
        let url = url.0.expose().replace("sslmode=verify-full", "sslmode=require");
        let mut config: Config = url.parse().context("[store] url is wrong")?;
        let is_local = |host: &Host| match host {
            Host::Tcp(host) => {
                host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
            }
            Host::Unix(_) => true,
        };
        let is_local =
            config.get_hosts().iter().all(is_local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback);
        // Preferring TLS would let anyone on the way turn it off.
        if config.get_ssl_mode() == SslMode::Prefer {
            config.ssl_mode(if is_local { SslMode::Disable } else { SslMode::Require });
        }
        config.application_name("porthole").target_session_attrs(TargetSessionAttrs::ReadWrite);
        config.connect_timeout(NETWORK_TIMEOUT).tcp_user_timeout(NETWORK_TIMEOUT);
        config.keepalives_idle(NETWORK_TIMEOUT).keepalives_interval(NETWORK_TIMEOUT);
        Ok(Some(Self {
            config,
            is_contested: false,
            tls: MakeRustlsConnect::new(tls::client_config(tls::roots_with(&settings.roots)?)),
        }))
    }

    fn connect(&self, greeting: &str) -> Result<Session> {
        let unavailable = |error| Error::StoreUnavailable(format!("{:#}", anyhow::Error::new(error)));
        let mut client = self.config.connect(self.tls.clone()).map_err(unavailable)?;
        client.batch_execute(greeting).map_err(|error| match error.code() {
            Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                Error::StoreUnavailable("another control is serving it".into())
            }
            _ => unavailable(error),
        })?;
        Ok(Session { client, statements: HashMap::new() })
    }
}

impl Server {
    /// As the one writer.
    pub(super) fn take(address: &Address) -> Result<Self> {
        Self::connect(address, TAKE_OFFICE)
    }

    /// Beside the writer. Each transaction sees one instant.
    pub(super) fn visit(address: &Address) -> Result<Self> {
        Self::connect(
            address,
            "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY",
        )
    }

    pub(super) fn migrate(&self, migrations: &[&str]) -> anyhow::Result<()> {
        let client = &mut self.session.borrow_mut().client;
        let mut transaction = client.transaction()?;
        transaction.batch_execute("CREATE TABLE IF NOT EXISTS migrations (number BIGINT PRIMARY KEY)")?;
        let version =
            u32::try_from(transaction.query_one("SELECT count(*) FROM migrations", &[])?.get::<_, i64>(0))?;
        ensure!(version as usize <= migrations.len(), TooNew(version, migrations.len()));
        for (number, migration) in (1_i64..).zip(migrations).skip(version as usize) {
            transaction.batch_execute(&with_own_types(migration))?;
            transaction.execute("INSERT INTO migrations VALUES ($1)", &[&number])?;
        }
        Ok(transaction.commit()?)
    }

    /// Whether the connection has been made anew since this was last asked. A commit may then have gone unseen.
    pub(super) fn has_reconnected(&self) -> bool {
        self.has_reconnected.take()
    }

    /// Only between transactions may one connection take another's place.
    pub(super) fn begin(&self, sql: &str) -> Result<()> {
        match self.run(sql) {
            Err(_) if !self.address.is_contested && Instant::now() >= self.retry_at.get() => {}
            begun => return begun,
        }
        let session = self.address.connect(self.greeting);
        self.retry_at.set(Instant::now() + RECONNECTION_PAUSE);
        self.session.replace(session?);
        self.has_reconnected.set(true);
        self.run(sql)
    }

    pub(super) fn run(&self, sql: &str) -> Result<()> {
        Ok(self.session.borrow_mut().client.batch_execute(sql)?)
    }

    pub(super) fn write(&self, sql: &str, values: &[Value]) -> Result<u64> {
        let mut session = self.session.borrow_mut();
        let (statement, values) = (session.prepare(sql)?, Vec::from_iter(values.iter().map(Sent)));
        Ok(session.client.execute(&statement, &Vec::from_iter(values.iter().map(|value| value as _)))?)
    }

    pub(super) fn each(
        &self,
        sql: &str,
        values: &[Value],
        mut visit: impl FnMut(&postgres::Row) -> Result<()>,
    ) -> Result<()> {
        let mut session = self.session.borrow_mut();
        let statement = session.prepare(sql)?;
        let mut rows = session.client.query_raw(&statement, values.iter().map(Sent))?;
        while let Some(row) = rows.next()? {
            visit(&row)?;
        }
        Ok(())
    }

    fn connect(address: &Address, greeting: &'static str) -> Result<Self> {
        let session = RefCell::new(address.connect(greeting)?);
        Ok(Self {
            address: address.clone(),
            greeting,
            session,
            retry_at: Instant::now().into(),
            has_reconnected: false.into(),
        })
    }
}

impl Session {
    fn prepare(&mut self, sql: &str) -> Result<Statement> {
        if !self.statements.contains_key(sql) {
            self.statements.insert(sql.into(), self.client.prepare(&with_own_parameters(sql))?);
        }
        Ok(self.statements[sql].clone())
    }
}

pub(super) fn cell(
    row: &postgres::Row,
    column: impl RowIndex + std::fmt::Display,
) -> rusqlite::Result<ValueRef<'_>> {
    Ok(row.try_get(column).map(|Received(value)| value).map_err(FromSqlError::other)?)
}

/// Text is ordered by its bytes, as in SQLite.
fn with_own_types(schema: &str) -> String {
    let swaps =
        [(") STRICT;", ");"), (" INTEGER", " BIGINT"), (" BLOB", " BYTEA"), (" TEXT", " TEXT COLLATE \"C\"")];
    swaps.iter().fold(schema.into(), |schema: String, (sqlite, own)| schema.replace(sqlite, own))
}

/// A query numbers all of its parameters, or none.
fn with_own_parameters(sql: &str) -> String {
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
struct Sent<'a>(&'a Value);

impl ToSql for Sent<'_> {
    fn to_sql(&self, kind: &Type, bytes: &mut BytesMut) -> Result<IsNull, Cause> {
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

struct Received<'a>(ValueRef<'a>);

impl<'a> FromSql<'a> for Received<'a> {
    fn from_sql(kind: &Type, bytes: &'a [u8]) -> Result<Self, Cause> {
        Ok(Self(match *kind {
            Type::BOOL => ValueRef::Integer(bool::from_sql(kind, bytes)?.into()),
            Type::INT4 => ValueRef::Integer(i32::from_sql(kind, bytes)?.into()),
            Type::INT8 => ValueRef::Integer(i64::from_sql(kind, bytes)?),
            Type::TEXT => ValueRef::Text(bytes),
            _ => ValueRef::Blob(bytes),
        }))
    }

    fn from_sql_null(_: &Type) -> Result<Self, Cause> {
        Ok(Self(ValueRef::Null))
    }

    fn accepts(kind: &Type) -> bool {
        [Type::BOOL, Type::INT4, Type::INT8, Type::TEXT, Type::BYTEA].contains(kind)
    }
}

impl From<postgres::Error> for Error {
    fn from(error: postgres::Error) -> Self {
        let is_lost = error.is_closed()
            || std::error::Error::source(&error).is_some_and(|cause| cause.is::<std::io::Error>());
        match error.code() {
            Some(&SqlState::DISK_FULL) => Self::DiskFull,
            Some(&SqlState::CHARACTER_NOT_IN_REPERTOIRE) => {
                Self::Invalid("text cannot hold a NUL character".into())
            }
            // Class 57 is that of a server that is shutting down.
            code if is_lost || code.is_some_and(|code| code.code().starts_with("57")) => {
                Self::StoreUnavailable("the connection was lost".into())
            }
            _ => Self::Internal(anyhow::Error::new(error).context("the store failed")),
        }
    }
}
