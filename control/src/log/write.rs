//! Adds to the log, and keeps it within its size.

use std::time::Duration;

use jiff::Timestamp;
use porthole_config::log::Entry;
use porthole_config::{Name, SandboxId, ScopedName, Size};
use porthole_wire::watch::{Batch, Page};
use rusqlite::{Connection, OptionalExtension};

use crate::error::Result;
use crate::store::columns::Json;

/// Few enough that a batch never waits long for it.
const MAX_TRIMMED_AT_ONCE: i64 = 2000;
/// More than can be running at once.
const SOURCES_KEPT: u32 = 16;
const USUAL_ENTRY_BYTES: i64 = 200;
/// A sandbox that takes more than one part in this many loses its own first.
const FAIR_SHARE: i64 = 4;
/// Long enough for a last bill.
const TALLY_KEPT_AFTER_DELETION: Duration = Duration::from_secs(90 * 86_400);

pub(crate) struct Writer {
    connection: Connection,
    max_size: Size,
}

impl Writer {
    pub(super) fn new(connection: Connection, max_size: Size) -> Result<Self> {
        connection.execute_batch("PRAGMA secure_delete = OFF; PRAGMA journal_size_limit = 8000000;")?;
        Ok(Self { connection, max_size })
    }

    /// Each source, with its last batch.
    pub(crate) fn progress(&self) -> Result<Vec<(u32, u32)>> {
        let mut query = self.connection.prepare_cached("SELECT source, batch FROM progress")?;
        Ok(query.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?)
    }

    /// A batch that comes again changes nothing, so that no byte is billed twice.
    pub(crate) fn append(&mut self, batch: &Batch) -> Result<()> {
        if self.progress()?.contains(&(batch.source, batch.id)) {
            return Ok(());
        }
        let tx = self.connection.transaction()?;
        tx.execute(
            "INSERT OR REPLACE INTO progress (source, batch) VALUES (?, ?)",
            [batch.source, batch.id],
        )?;
        tx.execute("DELETE FROM progress WHERE rowid NOT IN (SELECT rowid FROM progress ORDER BY rowid DESC LIMIT ?)", [SOURCES_KEPT])?;
        for Page { id, name, traffic, .. } in &batch.pages {
            let [bytes_in, bytes_out] = [traffic.bytes_in, traffic.bytes_out].map(u64::cast_signed);
            tx.prepare_cached(
                "INSERT INTO tallies (sandbox_id, tenant, name, bytes_in, bytes_out) VALUES (?1, ?2, ?3, ?4, ?5)
                 ON CONFLICT DO UPDATE SET bytes_in = bytes_in + ?4, bytes_out = bytes_out + ?5",
            )?
            .execute((id.as_str(), name.tenant.as_str(), name.name.as_str(), bytes_in, bytes_out))?;
        }
        let entries =
            batch.pages.iter().flat_map(|page| page.entries.iter().map(|entry| (&page.name.tenant, entry)));
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by_key(|(_, entry)| entry.time);
        for (tenant, Entry { time, sandbox, sandbox_id, policy, event, count }) in entries {
            tx.prepare_cached(
                "INSERT INTO entries (time, tenant, sandbox, sandbox_id, policy, host, count, event) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            )?
            .execute((
                time.as_millisecond(),
                tenant.as_str(),
                sandbox.as_str(),
                sandbox_id.as_str(),
                policy.as_ref().map(Name::as_str),
                &event.host,
                count.cast_signed(),
                Json(event),
            ))?;
        }
        Ok(tx.commit()?)
    }

    pub(crate) fn note_deletion(&mut self, id: &SandboxId, name: &ScopedName) -> Result<()> {
        let now = Timestamp::now().as_millisecond();
        self.connection.execute(
            "INSERT INTO tallies (sandbox_id, tenant, name, deleted_at) VALUES (?1, ?2, ?3, ?4)
             ON CONFLICT DO UPDATE SET deleted_at = ?4",
            (id.as_str(), name.tenant.as_str(), name.name.as_str(), now),
        )?;
        let long_ago = now - TALLY_KEPT_AFTER_DELETION.as_millis() as i64;
        Ok(self.connection.execute("DELETE FROM tallies WHERE deleted_at < ?", [long_ago]).map(drop)?)
    }

    /// Deletes some of the oldest entries if there are too many, and returns whether it did.
    pub(super) fn trim(&mut self) -> Result<bool> {
        let sql = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        if self.connection.prepare_cached(sql)?.query_row([], |row| row.get::<_, i64>(0))?.unsigned_abs()
            <= self.max_size.0
        {
            return Ok(false);
        }
        let sql = "SELECT name, sandbox_id, size, sum(size) OVER () FROM tallies ORDER BY size DESC LIMIT 1";
        let largest = self
            .connection
            .query_row(sql, [], |row| <(String, String, i64, i64)>::try_from(row))
            .optional()?;
        let (name, id, own, all) = largest.unwrap_or_default();
        let count = (all / 100 / USUAL_ENTRY_BYTES).clamp(1, MAX_TRIMMED_AT_ONCE);

        // One guest's flood must not push out what its neighbours did.
        let deleted = if own * FAIR_SHARE > all {
            let sql = "DELETE FROM entries WHERE id IN (SELECT id FROM entries WHERE sandbox = ? AND sandbox_id = ? ORDER BY id LIMIT ?)";
            self.connection.execute(sql, (name, id, count))?
        } else {
            self.connection.execute(
                "DELETE FROM entries WHERE id IN (SELECT id FROM entries ORDER BY id LIMIT ?)",
                [count],
            )?
        };
        Ok(deleted > 0)
    }
}
