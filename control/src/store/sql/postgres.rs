//! A blocking PostgreSQL client with one connection, which it reopens after a loss.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use rusqlite::types::Value;

use super::postgres_config::PostgresConfig;
use super::postgres_session::Session;
use crate::error::{Error, Result};

/// Without a timeout, a commit would wait for ever for a synchronous standby that is down.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);
const RECONNECT_BACKOFF: Duration = Duration::from_millis(500);
/// Leader election by an advisory lock. The timeouts make the server free the lock of a leader that has vanished: a
/// live leader is never idle for long. The lock timeout is caught, or every standby would fill the server's log.
const ACQUIRE_LEADER_LOCK: &str = "SET idle_session_timeout = '20s'; SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 5;
                            SET tcp_keepalives_count = 3; SET tcp_user_timeout = 20000; SET lock_timeout = '5s';
                            DO 'BEGIN PERFORM pg_advisory_lock(8101820098873224293);
                                EXCEPTION WHEN lock_not_available THEN NULL; END';
                            RESET lock_timeout";
const HOLDS_LEADER_LOCK: &str =
    "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND granted AND pid = pg_backend_pid()";
/// Query plans are discarded this often. PostgreSQL keeps a plan until it next analyses the table, and a plan made
/// for a small table would go on scanning the table as it grows.
const PLAN_LIFETIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) enum ConnectionKind {
    /// The store's only writer, which holds the leader's advisory lock.
    Leader,
    /// A reader of the store. Each transaction sees one consistent snapshot.
    Snapshot,
    /// For tables outside the store. It holds no lock, so it may always reconnect. `setup` runs on each connect.
    Auxiliary { setup: &'static str },
}

/// Whether a statement can write.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    Write,
}

pub(crate) struct PostgresSavepoint<'a> {
    client: &'a PostgresClient,
    before: Stage,
}

pub(crate) struct PostgresClient {
    config: PostgresConfig,
    kind: ConnectionKind,
    session: RefCell<Session>,
    retry_at: Cell<Instant>,
    has_reconnected: Cell<bool>,
    planned_at: Cell<Instant>,
    stage: Cell<Stage>,
    has_queried: Cell<bool>,
    /// The number of the latest savepoint.
    savepoint: Cell<u64>,
    /// Whether the transaction has written since the latest savepoint.
    has_written: Cell<bool>,
}

/// The state of a transaction. `BEGIN` is sent only with the first write, which saves a round trip: an earlier read
/// sees the committed rows, just as it would inside the transaction.
#[derive(Clone, Copy)]
enum Stage {
    Outside,
    Reading { begin: &'static str },
    Writing,
    Failed,
}

impl ConnectionKind {
    fn connect(self, config: &PostgresConfig) -> Result<Session> {
        let setup = match self {
            Self::Leader => ACQUIRE_LEADER_LOCK,
            Self::Snapshot => {
                "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY"
            }
            Self::Auxiliary { setup } => setup,
        };
        let mut session =
            Session::connect(&config.config, config.tls.clone(), &format!("SET jit = off; {setup}"))
                .map_err(|error| Error::Unavailable(format!("{error:#}")))?;
        if matches!(self, Self::Leader) && session.write(HOLDS_LEADER_LOCK, &[])? == 0 {
            return Err(Error::Unavailable("another control is serving it".into()));
        }
        Ok(session)
    }
}

impl PostgresClient {
    pub(super) fn connect(config: &PostgresConfig, kind: ConnectionKind) -> Result<Self> {
        Ok(Self {
            session: RefCell::new(kind.connect(config)?),
            config: config.clone(),
            kind,
            retry_at: Instant::now().into(),
            has_reconnected: false.into(),
            planned_at: Instant::now().into(),
            stage: Stage::Outside.into(),
            has_queried: false.into(),
            savepoint: 0.into(),
            has_written: false.into(),
        })
    }

    /// Whether the client has reconnected since the last call. If so, a commit that seemed to fail may have
    /// succeeded.
    pub(crate) fn has_reconnected(&self) -> bool {
        self.has_reconnected.take()
    }

    /// Reconnects if the connection is lost, which is safe only between transactions.
    pub(super) fn begin(&self, begin: &'static str) -> Result<()> {
        if self.session.borrow_mut().is_lost() {
            let is_contested = self.config.is_contested && matches!(self.kind, ConnectionKind::Leader);
            if is_contested || Instant::now() < self.retry_at.get() {
                return Err(Error::connection_lost());
            }
            let session = self.kind.connect(&self.config);
            self.retry_at.set(Instant::now() + RECONNECT_BACKOFF);
            self.session.replace(session?);
            self.has_reconnected.set(true);
        }
        if self.planned_at.get().elapsed() > PLAN_LIFETIME {
            self.planned_at.set(Instant::now());
            self.session.borrow_mut().send_text("DISCARD PLANS")?;
        }
        self.stage.set(Stage::Reading { begin });
        self.has_queried.set(false);
        match self.kind {
            // Others write meanwhile, so even the first read must be inside the transaction.
            ConnectionKind::Snapshot => self.request(Access::Write, |_| Ok(())),
            ConnectionKind::Leader | ConnectionKind::Auxiliary { .. } => Ok(()),
        }
    }

    /// Even an empty transaction succeeds only if the server responds, so that it serves as a health check.
    pub(super) fn commit(&self) -> Result<()> {
        match self.stage.get() {
            Stage::Reading { .. } if self.has_queried.get() => {}
            Stage::Reading { .. } => self.each(Access::Read, "SELECT 1", &[], &mut |_| Ok(()))?,
            _ => self.request(Access::Write, |session| {
                let timed_out =
                    || Error::Unavailable("a commit has not ended; a synchronous standby may be away".into());
                session.send_text("COMMIT")?;
                session.flush_within(COMMIT_TIMEOUT).ok_or_else(timed_out)?
            })?,
        }
        self.stage.set(Stage::Outside);
        Ok(())
    }

    /// Marks the point to which the next part of the transaction can be rolled back.
    pub(crate) fn savepoint(&self) -> Result<PostgresSavepoint<'_>> {
        let before = self.stage.get();
        if matches!(before, Stage::Writing) && self.has_written.take() {
            self.savepoint.update(|number| number + 1);
            let sql = format!("SAVEPOINT part{}", self.savepoint.get());
            self.request(Access::Read, |session| session.send_text(&sql))?;
        }
        Ok(PostgresSavepoint { client: self, before })
    }

    pub(super) fn roll_back(&self) {
        if let Stage::Writing | Stage::Failed = self.stage.replace(Stage::Outside) {
            self.session.borrow_mut().discard_responses();
            let _ = self.run("ROLLBACK");
        }
    }

    pub(super) fn run(&self, sql: &str) -> Result<()> {
        self.request(Access::Write, |session| session.send_text(sql).and_then(|()| session.flush()))
    }

    pub(super) fn send(&self, sql: &str, values: Vec<Value>) -> Result<()> {
        self.request(Access::Write, |session| session.send(sql, values))
    }

    pub(super) fn write(&self, sql: &str, values: &[Value]) -> Result<u64> {
        self.request(Access::Write, |session| session.write(sql, values))
    }

    pub(super) fn each(
        &self,
        access: Access,
        sql: &str,
        values: &[Value],
        visit: &mut dyn FnMut(&tokio_postgres::Row) -> Result<()>,
    ) -> Result<()> {
        // An error from `visit` does not fail the transaction.
        let mut visited = Ok(());
        self.request(access, |session| {
            session.each(sql, values, |row| {
                visited = visit(row);
                visited.is_ok()
            })
        })?;
        visited
    }

    fn request<T>(&self, access: Access, request: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        let (mut session, may_write) = (self.session.borrow_mut(), access == Access::Write);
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
        self.has_queried.set(true);
        self.has_written.update(|has_written| has_written || may_write);
        outcome
    }
}

impl PostgresSavepoint<'_> {
    /// Fails if a statement has failed since the savepoint, even if the caller ignored the error.
    pub(crate) fn check(&self) -> Result<()> {
        if matches!(self.client.stage.get(), Stage::Failed) { Err(failed_earlier()) } else { Ok(()) }
    }

    /// Undoes the writes since the savepoint. An error means that the whole transaction is lost.
    pub(crate) fn roll_back(self) -> Result<()> {
        let Self { client, before } = self;
        if !matches!(before, Stage::Writing) {
            client.roll_back();
            client.stage.set(before);
        } else if matches!(client.stage.replace(Stage::Writing), Stage::Failed) || client.has_written.get() {
            client.session.borrow_mut().discard_responses();
            // This fails if a pipelined write from before the savepoint failed, because the savepoint was never made.
            client.run(&format!("ROLLBACK TO part{}", client.savepoint.get()))?;
            client.has_written.set(false);
        }
        Ok(())
    }
}

fn failed_earlier() -> Error {
    anyhow::anyhow!("the store failed earlier in this transaction").into()
}
