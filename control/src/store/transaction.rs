//! A transaction, and the few kinds of statement that the tables' queries are built from.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use porthole_config::SandboxId;
use rusqlite::types::Value;

use super::cache::{CreationCache, ReadCache, SharedCache};
use super::master_key::MasterKey;
use super::plugin_compiler::PluginCompiler;
use super::sql::row::Row;
use super::sql::{Database, LIST_LENGTHS, Parameters, PostgresSavepoint};
use crate::error::Result;

pub(crate) type TextsBySandbox = HashMap<SandboxId, BTreeSet<String>>;

/// Dropping a transaction rolls it back, unless it has been committed.
pub(crate) struct Tx<'a> {
    pub(super) database: &'a Database,
    pub(super) state: &'a WriterState,
    pub(super) key: Arc<MasterKey>,
    pub(super) cache: &'a RefCell<ReadCache>,
    pub(crate) shared: &'a SharedCache,
    pub(crate) compiler: &'a PluginCompiler,
}

/// What the store's only writer remembers between transactions.
#[derive(Default)]
pub(super) struct WriterState {
    pub(super) writes: Cell<u64>,
    pub(super) last_audit_id: Cell<Option<i64>>,
    pub(super) swept_at: Cell<Option<Instant>>,
    pub(super) has_reconnected: Cell<bool>,
    pub(super) creation_cache: RefCell<CreationCache>,
    /// Whether the API keys or their rates may differ from those in the [`SharedCache`].
    pub(super) has_changed_api_keys: Cell<bool>,
    /// Whether the previous transaction was committed.
    pub(super) has_committed: Cell<bool>,
}

/// A point to which a transaction can be rolled back, so that one part of a group commit can fail alone.
pub(crate) struct Savepoint<'a> {
    tx: &'a Tx<'a>,
    postgres: Option<PostgresSavepoint<'a>>,
}

impl Tx<'_> {
    pub(crate) fn savepoint(&self) -> Result<Savepoint<'_>> {
        let postgres = match self.database {
            Database::Postgres(client) => Some(client.savepoint()?),
            Database::Sqlite(_) => self.database.run("SAVEPOINT part").map(|()| None)?,
        };
        Ok(Savepoint { tx: self, postgres })
    }

    /// Writes to `sandboxes` or `secrets`, and clears the cache of their rows. Returns whether any row changed.
    pub(super) fn write_cached(&self, sql: &str, parameters: impl Parameters) -> Result<bool> {
        self.state.creation_cache.take();
        self.write_changed(sql, parameters)
    }

    /// Writes to any table but `sandboxes` and `secrets`.
    pub(super) fn write(&self, sql: &str, parameters: impl Parameters) -> Result<()> {
        self.write_changed(sql, parameters).map(drop)
    }

    /// Like [`Self::write`], and returns whether any row changed.
    pub(super) fn write_changed(&self, sql: &str, parameters: impl Parameters) -> Result<bool> {
        let rows = self.database.write(sql, &parameters.values()?)?;
        self.state.writes.update(|writes| writes + rows);
        Ok(rows > 0)
    }

    /// Pipelines a write, which saves a round trip. A failure surfaces later and fails the whole group commit, so do
    /// not pipeline a write that a user's input can make fail. The caller must update any cached row itself.
    pub(super) fn send(&self, sql: &str, parameters: impl Parameters) -> Result<()> {
        self.state.writes.update(|writes| writes + 1);
        self.database.send(sql, parameters)
    }

    /// Like [`Self::send`], for many rows. See [`Database::send_rows`].
    pub(super) fn send_rows(&self, sql: &str, rows: impl IntoIterator<Item: Parameters>) -> Result<()> {
        let count = |_: &_| self.state.writes.update(|writes| writes + 1);
        self.database.send_rows(sql, rows.into_iter().inspect(count))
    }

    pub(super) fn rows<T>(
        &self,
        sql: &str,
        parameters: impl Parameters,
        read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.database.rows(sql, parameters, read)
    }

    pub(super) fn row<T>(
        &self,
        sql: &str,
        parameters: impl Parameters,
        read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.rows(sql, parameters, read)?.pop())
    }

    pub(super) fn exists(&self, sql: &str, parameters: impl Parameters) -> Result<bool> {
        Ok(self.row(sql, parameters, |_| Ok(()))?.is_some())
    }

    /// Reads rows of many sandboxes in few round trips. `select` must end with the column that holds a sandbox's id.
    pub(super) fn rows_among<T>(
        &self,
        select: &str,
        ids: &[SandboxId],
        read: impl Fn(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        let [.., longest] = LIST_LENGTHS;
        for ids in ids.chunks(longest) {
            let count = LIST_LENGTHS.into_iter().find(|length| *length >= ids.len()).unwrap_or(longest);
            let values = Vec::from_iter(ids.iter().cycle().take(count).map(|id| Value::from(id.to_string())));
            let sql = format!("{select} IN ({})", vec!["?"; count].join(", "));
            rows.extend(self.rows(&sql, values, &read)?);
        }
        Ok(rows)
    }

    /// Groups the column `text` by the column `sandbox`. `select` is as for [`Self::rows_among`].
    pub(super) fn texts_by_sandbox(&self, select: &str, ids: &[SandboxId]) -> Result<TextsBySandbox> {
        let mut found = TextsBySandbox::new();
        let rows = self.rows_among(select, ids, |row| Ok((row.parsed("sandbox")?, row.get("text")?)))?;
        for (id, text) in rows {
            found.entry(id).or_default().insert(text);
        }
        Ok(found)
    }

    /// One more than the highest `id` of a table.
    pub(super) fn next_id(&self, table: &str) -> Result<i64> {
        let sql = format!("SELECT id FROM {table} ORDER BY id DESC LIMIT 1");
        Ok(self.row(&sql, (), |row| row.get("id"))?.unwrap_or(0) + 1)
    }
}

impl Drop for Tx<'_> {
    fn drop(&mut self) {
        self.database.roll_back();
    }
}

impl Savepoint<'_> {
    /// Fails if the transaction cannot go on without a rollback to this savepoint.
    pub(crate) fn check(&self) -> Result<()> {
        self.postgres.as_ref().map_or(Ok(()), PostgresSavepoint::check)
    }

    /// Undoes the writes since the savepoint. An error means that the whole transaction is lost.
    pub(crate) fn roll_back(self) -> Result<()> {
        let Tx { database, state, cache, .. } = self.tx;
        self.postgres.map_or_else(|| database.run("ROLLBACK TO part"), PostgresSavepoint::roll_back)?;
        state.creation_cache.take();
        if cache.borrow().has_uncommitted_changes {
            cache.replace(ReadCache { has_uncommitted_changes: true, ..ReadCache::default() });
        }
        Ok(())
    }
}
