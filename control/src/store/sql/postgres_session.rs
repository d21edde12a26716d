//! One pipelined connection to PostgreSQL. A request whose result is not needed is sent with the next awaited
//! request.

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

use super::postgres_types::{Encode, translate_placeholders};
use crate::error::Result;

const MAX_PIPELINED: usize = 256;

pub(super) struct Session {
    client: Arc<Client>,
    statements: HashMap<String, Statement>,
    /// The requests whose responses have not been awaited, oldest first.
    pipelined: Vec<BoxFuture<'static, Result<(), Error>>>,
    /// The connection's I/O, which is polled only while a request is awaited. `None` once the connection has ended.
    connection: Option<BoxFuture<'static, Result<(), Error>>>,
    runtime: PrivateRuntime,
}

/// A runtime that runs on the calling thread. Unlike a plain `Runtime`, it can be dropped inside an async task.
struct PrivateRuntime(Option<Runtime>);

impl Session {
    pub(super) fn connect(config: &Config, tls: MakeRustlsConnect, setup: &str) -> anyhow::Result<Self> {
        let runtime = PrivateRuntime(Some(runtime::Builder::new_current_thread().enable_all().build()?));
        let (client, connection) = runtime.block_on(config.connect(tls))?;
        let (client, connection) = (Arc::new(client), Some(connection.boxed()));
        let mut session =
            Self { client, statements: HashMap::new(), pipelined: Vec::new(), connection, runtime };
        let client = Arc::clone(&session.client);
        session.wait(client.batch_execute(setup))??;
        Ok(session)
    }

    /// Whether the connection is known to be closed. Sends nothing to the server.
    pub(super) fn is_lost(&mut self) -> bool {
        self.drive(tokio::task::yield_now());
        self.connection.is_none()
    }

    /// Pipelines statements that have no parameters.
    pub(super) fn send_text(&mut self, sql: &str) -> Result<()> {
        let (client, sql) = (Arc::clone(&self.client), sql.to_owned());
        self.queue(async move { client.batch_execute(&sql).await }.boxed())
    }

    /// Pipelines a statement.
    pub(super) fn send(&mut self, sql: &str, values: Vec<Value>) -> Result<()> {
        let (client, statement) = (Arc::clone(&self.client), self.prepare(sql)?);
        self.queue(
            async move { client.execute_raw(&statement, values.iter().map(Encode)).await.map(drop) }.boxed(),
        )
    }

    /// Waits for the responses to all pipelined requests.
    pub(super) fn flush(&mut self) -> Result<()> {
        Ok(self.wait(async {})?)
    }

    /// Like [`Self::flush`], but closes the connection and returns `None` after `timeout`.
    pub(super) fn flush_within(&mut self, timeout: Duration) -> Option<Result<()>> {
        let earlier = std::mem::take(&mut self.pipelined);
        let flushed = self.drive(async { tokio::time::timeout(timeout, await_all(earlier)).await }).ok();
        self.connection.take_if(|_| flushed.is_none());
        flushed.map(|flushed| Ok(flushed?))
    }

    /// Discards the responses to all pipelined requests.
    pub(super) fn discard_responses(&mut self) {
        self.pipelined.clear();
    }

    /// Returns how many rows have changed.
    pub(super) fn write(&mut self, sql: &str, values: &[Value]) -> Result<u64> {
        let (client, statement) = (Arc::clone(&self.client), self.prepare(sql)?);
        Ok(self.wait(client.execute_raw(&statement, values.iter().map(Encode)))??)
    }

    /// Visits the rows until `visit` returns false.
    pub(super) fn each(
        &mut self,
        sql: &str,
        values: &[Value],
        mut visit: impl FnMut(&Row) -> bool,
    ) -> Result<()> {
        let (client, statement) = (Arc::clone(&self.client), self.prepare(sql)?);
        self.wait(async {
            let mut rows = pin!(client.query_raw(&statement, values.iter().map(Encode)).await?);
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
        let statement = self.wait(client.prepare(&translate_placeholders(sql)))??;
        self.statements.insert(sql.into(), statement.clone());
        Ok(statement)
    }

    fn queue(&mut self, mut request: BoxFuture<'static, Result<(), Error>>) -> Result<()> {
        // The first poll queues the request in the client, or finds that the connection is closed.
        if let Some(outcome) = request.as_mut().now_or_never() {
            return Ok(outcome?);
        }
        self.pipelined.push(request);
        if self.pipelined.len() < MAX_PIPELINED { Ok(()) } else { self.flush() }
    }

    /// Awaits `request`. Fails if an earlier pipelined request has failed.
    fn wait<T>(&mut self, request: impl Future<Output = T>) -> Result<T, Error> {
        let (earlier, mut request) = (std::mem::take(&mut self.pipelined), pin!(request));
        let immediate = request.as_mut().now_or_never();
        self.drive(async {
            await_all(earlier).await?;
            Ok(if let Some(outcome) = immediate { outcome } else { request.await })
        })
    }

    fn drive<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        self.runtime.block_on(poll_fn(|context| {
            // Dropping the ended connection fails every outstanding request.
            self.connection.take_if(|connection| connection.poll_unpin(context).is_ready());
            work.as_mut().poll(context)
        }))
    }
}

async fn await_all(requests: Vec<BoxFuture<'static, Result<(), Error>>>) -> Result<(), Error> {
    for response in requests {
        response.await?;
    }
    Ok(())
}

impl PrivateRuntime {
    fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.0.as_ref().expect("it is there until it is dropped").block_on(work)
    }
}

impl Drop for PrivateRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
