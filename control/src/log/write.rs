//! Appends to the egress log, and trims the log to its size limit.
//!
//! A writer allocates ids from the single row of `totals`, and holds that row's lock until it commits. So ids become
//! visible in order, even when several controls write.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::log::{Entry, ModelUsage};
use porthole_config::{Name, SandboxId, ScopedName, Size};
use porthole_wire::watch::{LogBatch, SandboxLog};
use rusqlite::types::Value;

use crate::error::Result;
use crate::store::sql::Database;
use crate::store::sql::row::{Json, Row};
use crate::store::{Durability, Labels};

/// Small enough that a trim never delays a batch for long.
const MAX_TRIMMED_AT_ONCE: i64 = 2000;
/// Far longer than a gateway could go on resending a batch that has been stored.
const PROGRESS_RETENTION: Duration = Duration::from_secs(30 * 86_400);
const USUAL_ENTRY_BYTES: i64 = 200;
/// The size of an entry in PostgreSQL without its event: the other columns, and three indexes.
const POSTGRES_ENTRY_BYTES: i64 = 300;
/// Longer than any name, and short enough for an index.
const MAX_NAME_CHARS: usize = 512;
/// A sandbox that takes more than a quarter of the log is trimmed first.
const FAIR_SHARE: i64 = 4;
/// How long a deleted sandbox's traffic totals are kept: long enough for a last bill.
const TALLY_RETENTION: Duration = Duration::from_secs(90 * 86_400);

const ADD_ENTRIES: &str =
    "INSERT INTO entries (id, time, tenant, sandbox, sandbox_id, policy, host, count, event) VALUES {rows}";
/// A statement can name each sandbox only once.
const ADD_TO_TALLIES: &str =
    "INSERT INTO tallies (sandbox_id, tenant, name, bytes_in, bytes_out, size, deleted_at) VALUES {rows}
     ON CONFLICT (sandbox_id) DO UPDATE SET bytes_in = tallies.bytes_in + excluded.bytes_in,
     bytes_out = tallies.bytes_out + excluded.bytes_out, size = tallies.size + excluded.size,
     deleted_at = coalesce(excluded.deleted_at, tallies.deleted_at)";
const ADD_TOKENS: &str = "INSERT INTO token_tallies VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (sandbox_id, model) DO UPDATE
     SET calls = token_tallies.calls + ?3, input = token_tallies.input + ?4, output = token_tallies.output + ?5,
     estimated = token_tallies.estimated + ?6";
const SET_LABELS: &str = "UPDATE tallies SET labels = ? WHERE sandbox_id = ?";
/// Records a gateway's batch number, and returns a row only if the batch is new. Batch numbers wrap around.
const ADVANCE_PROGRESS: &str =
    "INSERT INTO progress (source, batch, stored_at) VALUES (?1, ?2, ?3) ON CONFLICT (source) DO UPDATE
     SET batch = ?2, stored_at = ?3 WHERE ((?2 - progress.batch) & 4294967295) BETWEEN 1 AND 2147483647 RETURNING source";

pub(crate) struct Writer {
    database: Database,
    max_size: Size,
}

impl Writer {
    pub(super) fn new(database: Database, max_size: Size) -> Result<Self> {
        database.transact(Durability::Immediate, || {
            database.send("DELETE FROM progress WHERE stored_at < ?", [ago(PROGRESS_RETENTION)])
        })?;
        Ok(Self { database, max_size })
    }

    /// Ignores a batch that is repeated or out of order, so that no byte is billed twice. Returns how many entries it added.
    pub(crate) fn append(&mut self, batch: &LogBatch) -> Result<u64> {
        let (mut entries, mut tallies) = (Vec::new(), HashMap::<_, (&ScopedName, [i64; 3])>::new());
        for page in &batch.sandbox_logs {
            let (_, [bytes_in, bytes_out, size]) = tallies.entry(&page.id).or_insert((&page.name, [0; 3]));
            *bytes_in = bytes_in.saturating_add_unsigned(page.traffic.bytes_in);
            *bytes_out = bytes_out.saturating_add_unsigned(page.traffic.bytes_out);
            for entry in &page.entries {
                let event = storable_event(&serde_json::to_string(&entry.event).map_err(anyhow::Error::new)?);
                *size += event.len() as i64;
                entries.push((&page.name.tenant, entry, event));
            }
        }
        entries.sort_by_key(|(_, entry, _)| entry.time);

        self.transact(|database| {
            let now = Timestamp::now().as_millisecond();
            let progress = (batch.source, batch.id, now);
            if database.write_returning(ADVANCE_PROGRESS, progress, |_| Ok(()))?.is_empty() {
                return Ok(0);
            }
            let count = entries.len() as i64;
            let before =
                add_to_totals(database, count, count, tallies.values().map(|(_, [.., size])| size).sum())?;
            database
                .send_rows(ADD_TO_TALLIES, tallies.into_iter().map(|(id, tally)| (id, tally, None::<i64>)))?;
            for SandboxLog { id, tokens, .. } in &batch.sandbox_logs {
                for ModelUsage { model, calls, input, output, estimated } in tokens {
                    // An absurd count from an upstream must not overflow the sums, which would stop the log.
                    let counts = [calls, input, output, estimated]
                        .map(|count| i64::from(u32::try_from(*count).unwrap_or(u32::MAX)));
                    database.send(ADD_TOKENS, (id, storable_name(model), counts))?;
                }
            }
            let rows = (before + 1..).zip(entries).map(|(id, (tenant, entry, json))| {
                let Entry { time, sandbox, sandbox_id, policy, event, count } = entry;
                let (time, count) = (time.as_millisecond(), count.cast_signed());
                let host = event.host.as_deref().map(storable_name);
                (id, time, tenant, sandbox, sandbox_id, policy.as_ref(), host, count, json)
            });
            database.send_rows(ADD_ENTRIES, rows).map(|()| count.cast_unsigned())
        })
    }

    pub(crate) fn record_deletion(
        &mut self,
        id: &SandboxId,
        name: &ScopedName,
        labels: &Labels,
    ) -> Result<()> {
        self.transact(|database| {
            lock(database)?;
            let now = Timestamp::now().as_millisecond();
            database.send_rows(ADD_TO_TALLIES, [(id, name, 0_i64, 0_i64, 0_i64, now)])?;
            database.send(SET_LABELS, (Json(labels), id))?;
            let expired = "SELECT sandbox_id FROM tallies WHERE deleted_at < ?";
            let limit = ago(TALLY_RETENTION);
            database.send(&format!("DELETE FROM token_tallies WHERE sandbox_id IN ({expired})"), [limit])?;
            database.send("DELETE FROM tallies WHERE deleted_at < ?", [limit])
        })
    }

    /// Deletes a tenant's next entries after an id, and returns the last one's id. With none left, deletes its tallies.
    pub(crate) fn purge_tenant(&mut self, tenant: &Name, after: i64) -> Result<Option<i64>> {
        self.transact(|database| {
            lock(database)?;
            let sql = "DELETE FROM entries WHERE id IN (SELECT id FROM entries WHERE tenant = ? AND id > ? ORDER BY id LIMIT ?)
                       RETURNING id, octet_length(event) AS size";
            let read = |row: &Row<'_>| Ok((row.get::<i64>("id")?, row.get::<i64>("size")?));
            let (ids, sizes): (Vec<_>, Vec<_>) =
                database.write_returning(sql, (tenant, after, MAX_TRIMMED_AT_ONCE), read)?.into_iter().unzip();
            add_to_totals(database, 0, -(ids.len() as i64), -sizes.iter().sum::<i64>())?;
            if ids.is_empty() {
                let sql = "DELETE FROM token_tallies WHERE sandbox_id IN (SELECT sandbox_id FROM tallies WHERE tenant = ?)";
                database.send(sql, [tenant])?;
                database.send("DELETE FROM tallies WHERE tenant = ?", [tenant])?;
            }
            Ok(ids.into_iter().max())
        })
    }

    /// Deletes some of the oldest entries if the log is too large, and returns whether it did.
    pub(super) fn trim(&mut self) -> Result<bool> {
        self.transact(|database| {
            // PostgreSQL does not report the free space inside its files, so the size is estimated.
            let taken = match database {
                Database::Sqlite(_) => {
                    "(SELECT (page_count - freelist_count) * page_size
                                        FROM pragma_page_count, pragma_freelist_count, pragma_page_size)"
                }
                Database::Postgres(_) => &format!("size + count * {POSTGRES_ENTRY_BYTES}"),
            };
            let totals = database.rows(&format!("SELECT size, {taken} AS taken FROM totals"), (), |row| {
                Ok((row.get::<i64>("size")?, row.get::<i64>("taken")?))
            });
            let (total_size, taken) = totals?.pop().unwrap_or_default();
            if taken.unsigned_abs() <= self.max_size.0 {
                return Ok(false);
            }
            lock(database)?;
            let deleted = delete_oldest(database, total_size)?;
            let mut freed = HashMap::<&str, i64>::new();
            deleted.iter().for_each(|(id, size)| *freed.entry(id).or_default() += size);
            add_to_totals(database, 0, -(deleted.len() as i64), -freed.values().sum::<i64>())?;
            for (id, size) in freed {
                database.send("UPDATE tallies SET size = size - ? WHERE sandbox_id = ?", (size, id))?;
            }
            Ok(!deleted.is_empty())
        })
    }

    pub(super) fn transact<T>(&self, work: impl FnOnce(&Database) -> Result<T>) -> Result<T> {
        self.database.transact(Durability::Immediate, || work(&self.database))
    }
}

/// Imports one log into another, at most once. Entries keep their ids if the target has never had an entry.
pub(super) fn import(from: &Database, to: &Database) -> Result<()> {
    let origin = from.rows("SELECT id FROM origins", (), |row| row.get::<String>("id"))?.pop();
    let totals = from.rows("SELECT * FROM totals", (), |row| {
        Ok((row.get("last_id")?, row.get("count")?, row.get("size")?))
    });
    let (last_id, count, size) = totals?.pop().unwrap_or_default();
    to.transact(Durability::Immediate, || {
        let sql = "INSERT INTO origins VALUES (?) ON CONFLICT DO NOTHING RETURNING id";
        if to.write_returning(sql, [origin], |_| Ok(()))?.is_empty() {
            return Ok(());
        }
        from.each("SELECT source, batch, stored_at FROM progress", &[], &mut |row| {
            to.send(ADVANCE_PROGRESS, row.values()?)
        })?;
        let before = add_to_totals(to, last_id, count, size)?;
        if before == 0 {
            from.each("SELECT last_id FROM export", &[], &mut |row| {
                to.send("UPDATE export SET last_id = ?", row.values()?)
            })?;
        }
        let sql = "SELECT sandbox_id, tenant, name, bytes_in, bytes_out, size, deleted_at FROM tallies";
        from.each(sql, &[], &mut |row| to.send_rows(ADD_TO_TALLIES, [row.values()?]))?;
        let sql = "SELECT labels, sandbox_id FROM tallies WHERE labels IS NOT NULL";
        from.each(sql, &[], &mut |row| to.send(SET_LABELS, row.values()?))?;
        from.each("SELECT * FROM token_tallies", &[], &mut |row| to.send(ADD_TOKENS, row.values()?))?;
        from.each("SELECT * FROM entries", &[], &mut |row| {
            let entry = (
                before + row.get::<i64>("id")?,
                row.get::<i64>("time")?,
                row.get::<String>("tenant")?,
                row.get::<String>("sandbox")?,
                row.get::<String>("sandbox_id")?,
                row.get::<Option<String>>("policy")?,
                row.get::<Option<String>>("host")?.as_deref().map(storable_name),
                row.get::<i64>("count")?,
                storable_event(&row.get::<String>("event")?),
            );
            to.send_rows(ADD_ENTRIES, [entry])
        })
    })
}

/// Locks the totals. A writer does that before it touches a tally, so that two controls cannot deadlock.
fn lock(database: &Database) -> Result<()> {
    database.send("UPDATE totals SET count = count", ())
}

/// Updates the totals and allocates `ids` ids. Returns the id before the first allocated id.
fn add_to_totals(database: &Database, ids: i64, count: i64, size: i64) -> Result<i64> {
    let sql = "UPDATE totals SET last_id = last_id + ?, count = count + ?, size = size + ? RETURNING last_id";
    let last_id = database.write_returning(sql, [ids, count, size], |row| row.get::<i64>("last_id"))?.pop();
    Ok(last_id.ok_or_else(|| anyhow::anyhow!("the log has lost its totals"))? - ids)
}

/// Deletes about a hundredth of `total_size` bytes. Returns each deleted entry's sandbox id and size.
fn delete_oldest(database: &Database, total_size: i64) -> Result<Vec<(String, i64)>> {
    let sql = "SELECT name, sandbox_id, size FROM tallies WHERE size > 0 ORDER BY size DESC LIMIT 1";
    let largest =
        database.rows(sql, (), |row| Ok((row.get("name")?, row.get("sandbox_id")?, row.get("size")?)));
    let (name, id, largest_size): (String, String, i64) = largest?.pop().unwrap_or_default();
    // One guest's flood must not push out the entries of other sandboxes.
    let (condition, values): (_, Vec<Value>) = match largest_size * FAIR_SHARE > total_size {
        true => ("WHERE sandbox = ? AND sandbox_id = ?", vec![name.into(), id.into()]),
        false => ("", Vec::new()),
    };
    let count = (total_size / 100 / USUAL_ENTRY_BYTES).clamp(1, MAX_TRIMMED_AT_ONCE);
    let sql = format!(
        "DELETE FROM entries WHERE id IN (SELECT id FROM entries {condition} ORDER BY id LIMIT ?)
         RETURNING sandbox_id, octet_length(event) AS size"
    );
    database.write_returning(&sql, [values, vec![count.into()]].concat(), |row| {
        Ok((row.get("sandbox_id")?, row.get("size")?))
    })
}

/// Replaces NULs. PostgreSQL can neither store a NUL in text, nor search JSON that has an escaped NUL.
fn storable_event(json: &str) -> String {
    Vec::from_iter(json.split(r"\\").map(|part| part.replace(r"\u0000", r"\ufffd"))).join(r"\\")
}

fn storable_name(name: &str) -> String {
    name.replace('\0', "\u{fffd}").chars().take(MAX_NAME_CHARS).collect()
}

fn ago(duration: Duration) -> i64 {
    (Timestamp::now() - duration).as_millisecond()
}

#[cfg(test)]
mod tests {
    use porthole_config::Name;
    use porthole_config::log::{Event, Protocol, Traffic};

    use super::*;
    use crate::log::{Filter, Log};

    #[tokio::test]
    async fn a_batch_counts_once_however_late_it_comes_and_whatever_it_holds() {
        let folder = tempfile::tempdir().unwrap();
        let log = Log::open(folder.path(), None, Size(1 << 20)).unwrap();
        let (sandbox_id, name): (SandboxId, _) =
            ("a".repeat(SandboxId::LENGTH).parse().unwrap(), Name::default_tenant());
        let others = (1..=40).map(|source| (source, 0));
        for (source, id) in
            [(0, u32::MAX), (0, 0), (0, 0)].into_iter().chain(others).chain([(0, u32::MAX), (0, 0)])
        {
            let event = Event::new(Protocol::Dns, Some("\0\\u0000".into()), None);
            let (time, sandbox, sandbox_id) = (Timestamp::now(), name.clone(), sandbox_id.clone());
            let page = SandboxLog {
                id: sandbox_id.clone(),
                name: ScopedName { tenant: name.clone(), name: name.clone() },
                traffic: Traffic { bytes_in: 1, bytes_out: 0 },
                entries: vec![Entry { time, sandbox, sandbox_id, policy: None, event, count: 1 }],
                tokens: vec![ModelUsage { model: "m".into(), calls: 1, input: 2, output: 3, estimated: 0 }],
            };
            log.write(move |log| log.append(&LogBatch { source, id, sandbox_logs: vec![page] }))
                .await
                .unwrap();
        }
        let (entries, end) = log.read(|log| log.page(&Filter::default(), 0)).await.unwrap();
        assert_eq!((entries.len(), end), (42, 42));
        assert_eq!(entries[0].1.event.host.as_deref(), Some("\u{fffd}\\u0000"));
        let usage = log.read(move |log| log.usage(&name)).await.unwrap().remove(0);
        assert_eq!((usage.traffic.bytes_in, usage.models[0].tokens()), (42, 42 * 5));
    }
}
