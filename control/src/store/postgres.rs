//! PostgreSQL, on one connection that is made again when it is lost. All of it blocks.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::BytesMut;
use porthole_config::address::is_this_machine;
use porthole_config::settings;
use porthole_runtime::tls;
use rusqlite::types::{FromSqlError, Value, ValueRef};
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres::error::SqlState;
use tokio_postgres::row::RowIndex;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Config, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::session::Session;
use crate::error::{Error, Result};

/// For the server to accept, and to acknowledge what is sent. Every call of the API waits behind these.
const NETWORK_TIMEOUT: Duration = Duration::from_secs(5);
/// The server would wait for a synchronous standby for ever.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);
const RECONNECTION_PAUSE: Duration = Duration::from_millis(500);
/// One control at a time, which is never idle for long. The server frees the lock of one that has vanished.
/// A wait that is in vain is caught, or every deputy would fill the server's log.
const AWAIT_OFFICE: &str = "SET idle_session_timeout = '20s'; SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 5;
                            SET tcp_keepalives_count = 3; SET tcp_user_timeout = 20000; SET lock_timeout = '5s';
                            DO 'BEGIN PERFORM pg_advisory_lock(8101820098873224293);
                                EXCEPTION WHEN lock_not_available THEN NULL; END';
                            RESET lock_timeout";
const HAS_OFFICE: &str =
    "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND granted AND pid = pg_backend_pid()";
/// The server keeps a plan until it next analyses the table. One that was made for a few rows would read them
/// all for each look-up, however many they have become.
const PLANS_KEPT: Duration = Duration::from_secs(1);

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// How to reach the database.
#[derive(Clone)]
pub(crate) struct Address {
    config: Config,
    tls: MakeRustlsConnect,
    /// Whether other controls may be waiting for the office, which then ends with its connection.
    pub(crate) is_contested: bool,
}

pub(crate) struct Server {
    address: Address,
    /// What each new connection runs first.
    greeting: &'static str,
    session: RefCell<Session>,
    retry_at: Cell<Instant>,
    has_reconnected: Cell<bool>,
    planned_at: Cell<Instant>,
    stage: Cell<Stage>,
    has_asked: Cell<bool>,
    /// The number of the latest savepoint.
    savepoint: Cell<u64>,
    /// Since that was taken.
    has_written: Cell<bool>,
}

/// How far a transaction has come. It begins with its first write: each read before that sees what is
/// committed, just as it would inside.
#[derive(Clone, Copy)]
enum Stage {
    Outside,
    Reading { begin: &'static str },
    Writing,
    Failed,
}

impl Address {
    /// Reads the roots, while the process still can. `None` for SQLite.
    pub(crate) fn of(settings: &settings::Store) -> anyhow::Result<Option<Self>> {
        let Some(url) = &settings.url else { return Ok(None) };
        // Certificates are always verified, and the client knows that mode by another name.
        let url = url.0.expose().replace("sslmode=verify-full", "sslmode=require");
        let mut config: Config = url.parse().context("[store] url is wrong")?;
        let is_local = |host: &Host| match host {
            Host::Tcp(host) => is_this_machine(host),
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
        let mut session =
            Session::connect(&self.config, self.tls.clone(), &format!("SET jit = off; {greeting}"))
                .map_err(|error| Error::StoreUnavailable(format!("{error:#}")))?;
        if greeting == AWAIT_OFFICE && session.write(HAS_OFFICE, &[])? == 0 {
            return Err(Error::StoreUnavailable("another control is serving it".into()));
        }
        Ok(session)
    }
}

impl Server {
    /// As the one writer.
    pub(super) fn take(address: &Address) -> Result<Self> {
        Self::connect(address, AWAIT_OFFICE)
    }

    /// Beside the writer. Each transaction sees one instant.
    pub(super) fn visit(address: &Address) -> Result<Self> {
        Self::connect(
            address,
            "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY",
        )
    }

    /// For tables that are not the store's. It holds no office, so it may always connect again.
    pub(super) fn aside(address: &Address, greeting: &'static str) -> Result<Self> {
        Self::connect(&Address { is_contested: false, ..address.clone() }, greeting)
    }

    /// Whether the connection has been made anew since this was last asked. A commit may then have gone unseen.
    pub(super) fn has_reconnected(&self) -> bool {
        self.has_reconnected.take()
    }

    /// Only between transactions may one connection take another's place.
    pub(super) fn begin(&self, begin: &'static str) -> Result<()> {
        if self.session.borrow_mut().is_lost() {
            if self.address.is_contested || Instant::now() < self.retry_at.get() {
                return Err(lost());
            }
            let session = self.address.connect(self.greeting);
            self.retry_at.set(Instant::now() + RECONNECTION_PAUSE);
            self.session.replace(session?);
            self.has_reconnected.set(true);
        }
        if self.planned_at.get().elapsed() > PLANS_KEPT {
            self.planned_at.set(Instant::now());
            self.session.borrow_mut().send_text("DISCARD PLANS")?;
        }
        self.stage.set(Stage::Reading { begin });
        self.has_asked.set(false);
        Ok(())
    }

    /// Even one that has done nothing succeeds only if the server answers.
    pub(super) fn commit(&self) -> Result<()> {
        match self.stage.get() {
            Stage::Reading { .. } if self.has_asked.get() => {}
            Stage::Reading { .. } => self.each("SELECT 1", &[], |_| Ok(()))?,
            _ => self.ask(true, |session| {
                let late = || {
                    Error::StoreUnavailable(
                        "a commit has not ended; a synchronous standby may be away".into(),
                    )
                };
                session.send_text("COMMIT")?;
                session.settle_within(COMMIT_TIMEOUT).ok_or_else(late)?
            })?,
        }
        self.stage.set(Stage::Outside);
        Ok(())
    }

    /// A part of a transaction that can fail alone. After the outer error, the whole is lost.
    pub(super) fn attempt<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Result<T>> {
        let before = self.stage.get();
        if matches!(before, Stage::Writing) && self.has_written.take() {
            self.savepoint.update(|number| number + 1);
            self.ask(false, |session| session.send_text(&format!("SAVEPOINT part{}", self.savepoint.get())))?;
        }
        let error = match (work(), self.stage.get()) {
            (Ok(_), Stage::Failed) => failed_earlier(),
            (Ok(result), _) => return Ok(Ok(result)),
            (Err(error @ Error::StoreUnavailable(_)), _) => return Err(error),
            (Err(error), _) => error,
        };
        if !matches!(before, Stage::Writing) {
            self.roll_back();
            self.stage.set(before);
        } else if matches!(self.stage.replace(Stage::Writing), Stage::Failed) || self.has_written.get() {
            // If what an earlier part sent has failed, there is no such savepoint.
            self.session.borrow_mut().disregard();
            if let Err(failure) = self.run(&format!("ROLLBACK TO part{}", self.savepoint.get())) {
                return Err(if matches!(error, Error::DiskFull | Error::Internal(_)) {
                    error
                } else {
                    failure
                });
            }
            self.has_written.set(false);
        }
        Ok(Err(error))
    }

    pub(super) fn roll_back(&self) {
        if let Stage::Writing | Stage::Failed = self.stage.replace(Stage::Outside) {
            self.session.borrow_mut().disregard();
            let _ = self.run("ROLLBACK");
        }
    }

    pub(super) fn run(&self, sql: &str) -> Result<()> {
        self.ask(true, |session| session.send_text(sql).and_then(|()| session.settle()))
    }

    pub(super) fn send(&self, sql: &str, values: Vec<Value>) -> Result<()> {
        self.ask(true, |session| session.send(sql, values))
    }

    pub(super) fn write(&self, sql: &str, values: &[Value]) -> Result<u64> {
        self.ask(true, |session| session.write(sql, values))
    }

    pub(super) fn each(
        &self,
        sql: &str,
        values: &[Value],
        mut visit: impl FnMut(&Row) -> Result<()>,
    ) -> Result<()> {
        let only_reads = sql.starts_with("SELECT ") && !sql.contains(" FOR ");
        // A row that the caller cannot read does not spoil the transaction.
        let mut visited = Ok(());
        self.ask(!only_reads, |session| {
            session.each(sql, values, |row| {
                visited = visit(row);
                visited.is_ok()
            })
        })?;
        visited
    }

    fn ask<T>(&self, may_write: bool, request: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        let mut session = self.session.borrow_mut();
        let begun = match self.stage.get() {
            Stage::Failed => Err(failed_earlier()),
            Stage::Reading { begin } if may_write => {
                self.stage.set(Stage::Writing);
                session.send_text(begin)
            }
            _ => Ok(()),
        };
        let outcome = begun.and_then(|()| request(&mut session));
        if outcome.is_err() && !matches!(self.stage.get(), Stage::Outside) {
            self.stage.set(Stage::Failed);
        }
        self.has_asked.set(true);
        self.has_written.update(|has_written| has_written || may_write);
        outcome
    }

    fn connect(address: &Address, greeting: &'static str) -> Result<Self> {
        let session = RefCell::new(address.connect(greeting)?);
        Ok(Self {
            address: address.clone(),
            greeting,
            session,
            retry_at: Instant::now().into(),
            has_reconnected: false.into(),
            planned_at: Instant::now().into(),
            stage: Stage::Outside.into(),
            has_asked: false.into(),
            savepoint: 0.into(),
            has_written: false.into(),
        })
    }
}

pub(super) fn cell(row: &Row, column: impl RowIndex + std::fmt::Display) -> rusqlite::Result<ValueRef<'_>> {
    Ok(row.try_get(column).map(|Received(value)| value).map_err(FromSqlError::other)?)
}

/// Text is ordered by its bytes, as in SQLite.
pub(super) fn with_own_types(schema: &str) -> String {
    let swaps =
        [(") STRICT;", ");"), (" INTEGER", " BIGINT"), (" BLOB", " BYTEA"), (" TEXT", " TEXT COLLATE \"C\"")];
    swaps.iter().fold(schema.into(), |schema: String, (sqlite, own)| schema.replace(sqlite, own))
}

/// A query numbers all of its parameters, or none.
pub(super) fn with_own_parameters(sql: &str) -> String {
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
pub(super) struct Sent<'a>(pub(super) &'a Value);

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

fn failed_earlier() -> Error {
    anyhow::anyhow!("the store failed earlier in this transaction").into()
}

fn lost() -> Error {
    Error::StoreUnavailable("the connection was lost".into())
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let is_lost = error.is_closed()
            || std::error::Error::source(&error).is_some_and(|cause| cause.is::<std::io::Error>());
        match error.code() {
            Some(&SqlState::DISK_FULL) => Self::DiskFull,
            Some(&SqlState::CHARACTER_NOT_IN_REPERTOIRE) => {
                Self::Invalid("text cannot hold a NUL character".into())
            }
            // Class 57 is that of a server that is shutting down.
            code if is_lost || code.is_some_and(|code| code.code().starts_with("57")) => lost(),
            _ => Self::Internal(anyhow::Error::new(error).context("the store failed")),
        }
    }
}
