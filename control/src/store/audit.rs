//! Which key made which change.

use std::time::Duration;

use jiff::Timestamp;
use porthole_api::model::{AuditEntry, Key};
use porthole_config::Name;

use super::Tx;
use super::columns::{Checked, Json, checked, json};
use crate::error::Result;

const KEPT: Duration = Duration::from_secs(90 * 86_400);

impl Tx<'_> {
    /// Returns the entry's id.
    pub(crate) fn begin_audit(
        &self,
        key: &Key,
        tenant: Option<&Name>,
        method: &str,
        path: &str,
    ) -> Result<i64> {
        self.sweep()?;
        let next =
            self.notes.last_audit_id.get().map_or_else(|| self.next_id("audit"), |last| Ok(last + 1))?;
        let id = Timestamp::now().as_microsecond().max(next);
        self.notes.last_audit_id.set(Some(id));
        let sql = "INSERT INTO audit (id, tenant, key_id, key_name, method, path) VALUES (?, ?, ?, ?, ?, ?)";
        self.send(sql, (id, tenant.map(Name::as_str), &key.id, key.name.as_str(), method, path)).map(|()| id)
    }

    pub(crate) fn finish_audit(&self, id: i64, status: u16, subjects: &[Name]) -> Result<()> {
        self.send("UPDATE audit SET status = ?, subjects = ? WHERE id = ?", (status, Json(subjects), id))
    }

    pub(super) fn forget_old_audit(&self) -> Result<()> {
        self.send("DELETE FROM audit WHERE id < ?", [(Timestamp::now() - KEPT).as_microsecond()])
    }

    /// The newest first. Of every tenant, unless one is named.
    pub(crate) fn audit(
        &self,
        tenant: Option<&Name>,
        before: Option<i64>,
        limit: u32,
    ) -> Result<Vec<AuditEntry>> {
        let sql =
            "SELECT * FROM audit WHERE id < ?1 AND (tenant = ?2 OR ?2 IS NULL) ORDER BY id DESC LIMIT ?3";
        self.rows(sql, (before.unwrap_or(i64::MAX), tenant.map(Name::as_str), limit), |row| {
            Ok(AuditEntry {
                id: row.get("id")?,
                time: Timestamp::from_microsecond(row.get("id")?).map_err(anyhow::Error::new)?,
                tenant: row.get::<Option<_>>("tenant")?.map(|Checked(name)| name),
                key: checked(row, "key_name")?,
                key_id: row.get("key_id")?,
                method: row.get("method")?,
                path: row.get("path")?,
                subjects: json(row, "subjects")?,
                status: row.get("status")?,
            })
        })
    }
}
