//! The audit log: which API key made which change.

use jiff::Timestamp;
use porthole_config::{Name, ScopedName};

use crate::error::Result;
use crate::store::rows::ApiKeyRow;
use crate::store::sql::row::Json;
use crate::store::transaction::Tx;

pub(crate) struct AuditRow {
    pub(crate) id: i64,
    pub(crate) time: Timestamp,
    pub(crate) tenant: Option<Name>,
    pub(crate) key: Name,
    pub(crate) key_id: String,
    pub(crate) method: String,
    pub(crate) path: String,
    pub(crate) subjects: Vec<Name>,
    pub(crate) status: Option<u16>,
    pub(crate) detail: Option<String>,
}

/// What a decision about a sandbox's request adds to its audit entry.
#[derive(Clone)]
pub(crate) struct AuditNote {
    pub(crate) sandbox: ScopedName,
    pub(crate) detail: String,
}

impl Tx<'_> {
    /// Records a change before the change runs, and returns the entry's id.
    pub(crate) fn begin_audit(
        &self,
        key: &ApiKeyRow,
        tenant: Option<&Name>,
        method: &str,
        path: &str,
    ) -> Result<i64> {
        self.sweep()?;
        let next =
            self.state.last_audit_id.get().map_or_else(|| self.next_id("audit"), |last| Ok(last + 1))?;
        let id = Timestamp::now().as_microsecond().max(next);
        self.state.last_audit_id.set(Some(id));
        let sql = "INSERT INTO audit (id, tenant, key_id, key_name, method, path) VALUES (?, ?, ?, ?, ?, ?)";
        self.send(sql, (id, tenant, &key.id, &key.name, method, path)).map(|()| id)
    }

    pub(crate) fn finish_audit(&self, id: i64, status: u16, subjects: &[Name]) -> Result<()> {
        self.send("UPDATE audit SET status = ?, subjects = ? WHERE id = ?", (status, Json(subjects), id))
    }

    pub(crate) fn annotate_audit(&self, id: i64, AuditNote { sandbox, detail }: &AuditNote) -> Result<()> {
        let sql = "UPDATE audit SET tenant = ?, subjects = ?, detail = ? WHERE id = ?";
        self.send(sql, (&sandbox.tenant, Json([&sandbox.name]), &detail.replace('\0', "\u{fffd}"), id))
    }

    /// The entries of `tenant`, or of all tenants, newest first.
    pub(crate) fn audit(
        &self,
        tenant: Option<&Name>,
        before: Option<i64>,
        limit: u32,
    ) -> Result<Vec<AuditRow>> {
        let sql =
            "SELECT * FROM audit WHERE id < ?1 AND (tenant = ?2 OR ?2 IS NULL) ORDER BY id DESC LIMIT ?3";
        self.rows(sql, (before.unwrap_or(i64::MAX), tenant, limit), |row| {
            Ok(AuditRow {
                id: row.get("id")?,
                time: Timestamp::from_microsecond(row.get("id")?).map_err(anyhow::Error::new)?,
                tenant: row.optional("tenant")?,
                key: row.parsed("key_name")?,
                key_id: row.get("key_id")?,
                method: row.get("method")?,
                path: row.get("path")?,
                subjects: row.json("subjects")?,
                status: row.get("status")?,
                detail: row.get("detail")?,
            })
        })
    }
}
