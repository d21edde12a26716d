//! What E2B's API keeps about the sandboxes that were created through it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use porthole_config::{Name, SandboxId};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::store::rows::{SandboxRow, read_sandbox};
use crate::store::sql::row::{Json, Row};
use crate::store::transaction::Tx;

/// Leaves out the sandboxes that are still being created.
const SELECT: &str = "SELECT sandboxes.*, e2b.record FROM e2b_sandboxes AS e2b
                      JOIN sandboxes ON sandboxes.id = e2b.sandbox WHERE sandboxes.is_made = 1";

#[derive(Clone)]
pub(crate) struct E2bSandbox {
    pub(crate) row: SandboxRow,
    pub(crate) record: E2bRecord,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct E2bRecord {
    pub(crate) template: String,
    pub(crate) metadata: BTreeMap<String, String>,
    /// When the sandbox times out or, if the timeout is suspended, when the sandbox was paused.
    pub(crate) ends_at: Timestamp,
    /// From a pause until a caller connects or sets a timeout, even if traffic wakes the sandbox meanwhile.
    pub(crate) is_timeout_suspended: bool,
    /// The latest timeout that a caller has set.
    pub(crate) timeout_seconds: u32,
    pub(crate) on_timeout: OnTimeout,
    pub(crate) resumes_on_traffic: bool,
    /// How long the sandbox is kept while it is paused.
    pub(crate) retention_seconds: Option<u32>,
    /// The ids of the API keys that were last given an access token, oldest first.
    pub(crate) keys: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnTimeout {
    Kill,
    Pause { keeps_memory: bool },
}

/// A position in the list of a tenant's sandboxes: a creation time in milliseconds, and an id.
pub(crate) type E2bCursor = (i64, String);

impl E2bSandbox {
    pub(crate) fn cursor(&self) -> E2bCursor {
        (self.row.created_at.as_millisecond(), self.row.id.to_string())
    }
}

impl Tx<'_> {
    pub(crate) fn put_e2b_record(&self, row: &SandboxRow, record: &E2bRecord) -> Result<()> {
        let sql = "INSERT INTO e2b_sandboxes (sandbox, tenant, created_at, due_at, record) VALUES (?1, ?2, ?3, ?4, ?5)
                   ON CONFLICT (sandbox) DO UPDATE SET due_at = ?4, record = ?5";
        // Rounded up, so that the timeout has passed when the sandbox is due.
        let due_at = (!record.is_timeout_suspended).then(|| record.ends_at.as_millisecond() + 1);
        self.write(sql, (&row.id, &row.name.tenant, row.created_at.as_millisecond(), due_at, Json(record)))
    }

    pub(crate) fn e2b_sandbox(&self, label: &str) -> Result<Option<E2bSandbox>> {
        self.row(&format!("{SELECT} AND sandboxes.label = ?"), [label], read)
    }

    /// The sandboxes that follow `after`, from the oldest to the newest or the reverse.
    pub(crate) fn e2b_sandboxes(
        &self,
        tenant: &Name,
        (time, id): &E2bCursor,
        is_ascending: bool,
        limit: u32,
    ) -> Result<Vec<E2bSandbox>> {
        let (follows, order) = if is_ascending { (">", "ASC") } else { ("<", "DESC") };
        let sql = format!(
            "{SELECT} AND e2b.tenant = ? AND (e2b.created_at, e2b.sandbox) {follows} (?, ?)
             ORDER BY e2b.created_at {order}, e2b.sandbox {order} LIMIT ?"
        );
        self.rows(&sql, (tenant, *time, id, limit), read)
    }

    pub(crate) fn e2b_sandboxes_due(&self, now: Timestamp, limit: u32) -> Result<Vec<E2bSandbox>> {
        let sql = format!("{SELECT} AND e2b.due_at <= ? ORDER BY e2b.due_at LIMIT ?");
        self.rows(&sql, (now.as_millisecond(), limit), read)
    }

    pub(crate) fn next_e2b_due_time(&self) -> Result<Option<Timestamp>> {
        let sql = "SELECT due_at FROM e2b_sandboxes WHERE due_at IS NOT NULL ORDER BY due_at LIMIT 1";
        let due_at = self.row(sql, (), |row| row.get("due_at"))?;
        Ok(due_at.map(Timestamp::from_millisecond).transpose().map_err(anyhow::Error::new)?)
    }

    pub(crate) fn set_e2b_due_time(&self, id: &SandboxId, time: Timestamp) -> Result<()> {
        self.write("UPDATE e2b_sandboxes SET due_at = ? WHERE sandbox = ?", (time.as_millisecond(), id))
    }
}

fn read(row: &Row<'_>) -> Result<E2bSandbox> {
    Ok(E2bSandbox { row: read_sandbox(row)?, record: row.json("record")? })
}
