//! One connection to PostgreSQL. A request whose answer nobody needs travels with the next one that is waited for.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryStreamExt};
use rusqlite::types::Value;
use tokio::runtime::{self, Runtime};
use tokio_postgres::{Client, Config, Error, Row, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::postgres::{Sent, with_own_parameters};
use crate::error::Result;

const MAX_UNANSWERED: usize = 256;

pub(super) struct Session {
    client: Arc<Client>,
    statements: HashMap<String, Statement>,
    /// In the order in which they were made.
    unanswered: Vec<BoxFuture<'static, Result<(), Error>>>,
    /// Moves the bytes, but only while something is waited for. `None` once it has ended.
    connection: Option<BoxFuture<'static, Result<(), Error>>>,
    runtime: OwnRuntime,
}

/// Runs on the thread that waits, and may be dropped in a task of another.
struct OwnRuntime(Option<Runtime>);

impl Session {
    pub(super) fn connect(config: &Config, tls: MakeRustlsConnect, greeting: &str) -> anyhow::Result<Self> {
        let runtime = OwnRuntime(Some(runtime::Builder::new_current_thread().enable_all().build()?));
        let (client, connection) = runtime.block_on(config.connect(tls))?;
        let client = Arc::new(client);
        let mut session = Self {
            client: Arc::clone(&client),
            statements: HashMap::new(),
            unanswered: Vec::new(),
            connection: Some(connection.boxed()),
            runtime,
        };
        session.wait(client.batch_execute(greeting))??;
        Ok(session)
    }

    /// As far as can be known without asking the server.
    pub(super) fn is_lost(&mut self) -> bool {
        self.drive(tokio::task::yield_now());
        self.connection.is_none()
    }

    /// Statements with no parameters. It does not wait.
    pub(super) fn send_text(&mut self, sql: &str) -> Result<()> {
        let (client, sql) = (Arc::clone(&self.client), sql.to_owned());
        self.queue(async move { client.batch_execute(&sql).await }.boxed())
    }

    /// It does not wait.
    pub(super) fn send(&mut self, sql: &str, values: Vec<Value>) -> Result<()> {
        let (client, statement) = (Arc::clone(&self.client), self.prepare(sql)?);
        self.queue(
            async move { client.execute_raw(&statement, values.iter().map(Sent)).await.map(drop) }.boxed(),
        )
    }

    /// Waits for all that has been sent.
    pub(super) fn settle(&mut self) -> Result<()> {
        Ok(self.wait(async {})?)
    }

    /// The same, but after `patience` the connection is given up.
    pub(super) fn settle_within(&mut self, time_limit: Duration) -> Option<Result<()>> {
        let earlier = std::mem::take(&mut self.unanswered);
        let settled = self.drive(async { tokio::time::timeout(time_limit, answers(earlier)).await }).ok();
        self.connection.take_if(|_| settled.is_none());
        settled.map(|settled| Ok(settled?))
    }

    /// Leaves what has been sent unheard.
    pub(super) fn disregard(&mut self) {
        self.unanswered.clear();
    }

    /// Returns how many rows have changed.
    pub(super) fn write(&mut self, sql: &str, values: &[Value]) -> Result<u64> {
        let (client, statement) = (Arc::clone(&self.client), self.prepare(sql)?);
        Ok(self.wait(client.execute_raw(&statement, values.iter().map(Sent)))??)
    }

    /// Until `visit` returns false.
    pub(super) fn each(
        &mut self,
        sql: &str,
        values: &[Value],
        mut visit: impl FnMut(&Row) -> bool,
    ) -> Result<()> {
        let (client, statement) = (Arc::clone(&self.client), self.prepare(sql)?);
        self.wait(async {
            let mut rows = pin!(client.query_raw(&statement, values.iter().map(Sent)).await?);
            while let Some(row) = rows.try_next().await?
                && visit(&row)
            {}
            Ok(())
        })?
    }

    fn prepare(&mut self, sql: &str) -> Result<Statement> {
        if let Some(statement) = self.statements.get(sql) {
            return Ok(statement.clone());
        }
        let client = Arc::clone(&self.client);
        let statement = self.wait(client.prepare(&with_own_parameters(sql)))??;
        self.statements.insert(sql.into(), statement.clone());
        Ok(statement)
    }

    fn queue(&mut self, mut request: BoxFuture<'static, Result<(), Error>>) -> Result<()> {
        // The first poll gives a request its place in line, or finds that it cannot be sent.
        if let Some(outcome) = request.as_mut().now_or_never() {
            return Ok(outcome?);
        }
        self.unanswered.push(request);
        if self.unanswered.len() < MAX_UNANSWERED { Ok(()) } else { self.settle() }
    }

    /// Fails if a request before this one has.
    fn wait<T>(&mut self, request: impl Future<Output = T>) -> Result<T, Error> {
        let (earlier, mut request) = (std::mem::take(&mut self.unanswered), pin!(request));
        let at_once = request.as_mut().now_or_never();
        self.drive(async {
            answers(earlier).await?;
            Ok(if let Some(outcome) = at_once { outcome } else { request.await })
        })
    }

    fn drive<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        self.runtime.block_on(poll_fn(|context| {
            // Dropping it fails every request.
            self.connection.take_if(|connection| connection.poll_unpin(context).is_ready());
            work.as_mut().poll(context)
        }))
    }
}

async fn answers(requests: Vec<BoxFuture<'static, Result<(), Error>>>) -> Result<(), Error> {
    for answer in requests {
        answer.await?;
    }
    Ok(())
}

impl OwnRuntime {
    fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.0.as_ref().expect("it is there until it is dropped").block_on(work)
    }
}

impl Drop for OwnRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
