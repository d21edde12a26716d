//! Tenants' quotas. Each is checked in the transaction that would exceed it, so no race can.

use std::collections::HashMap;

use porthole_config::Name;
use porthole_config::quota::{Allocation, Quota};
use rusqlite::types::Value;

use crate::error::{Error, Result};
use crate::store::sql::row::{Json, Row};
use crate::store::transaction::Tx;

impl Tx<'_> {
    pub(crate) fn quota(&self, tenant: &Name) -> Result<Quota> {
        if self.cache.borrow().quotas.is_none() {
            let all = self.rows("SELECT tenant, limits FROM quotas", (), |row| {
                Ok((row.parsed("tenant")?, row.json("limits")?))
            })?;
            self.cache.borrow_mut().quotas = Some(HashMap::from_iter(all));
        }
        Ok(self.cache.borrow().quotas.as_ref().and_then(|all| all.get(tenant).copied()).unwrap_or_default())
    }

    /// Also creates the tenant, if the tenant is new. Reads all its sandboxes.
    pub(crate) fn set_quota(&self, tenant: &Name, quota: Quota) -> Result<()> {
        self.add_tenant(tenant)?;
        self.state.has_changed_api_keys.set(true);
        self.cache.borrow_mut().quotas = None;
        self.cache.borrow_mut().has_uncommitted_changes = true;
        self.write("DELETE FROM quotas WHERE tenant = ?", [tenant])?;
        if quota == Quota::default() {
            return Ok(());
        }
        let mut total = Allocation::default();
        let mut add = |row: &Row<'_>| row.json("spec").map(|spec| total = total + Allocation::of(&spec));
        self.database.each(
            "SELECT spec FROM sandboxes WHERE tenant = ?",
            &[Value::from(tenant.to_string())],
            &mut add,
        )?;
        self.write(
            "INSERT INTO quotas (tenant, limits, allocation) VALUES (?, ?, ?)",
            (tenant, Json(&quota), Json(&total)),
        )
    }

    /// `None` for a tenant without a quota, for which no total is kept.
    pub(crate) fn allocation(&self, tenant: &Name) -> Result<Option<Allocation>> {
        if self.quota(tenant)? == Quota::default() {
            return Ok(None);
        }
        self.row("SELECT allocation FROM quotas WHERE tenant = ?", [tenant], |row| row.json("allocation"))
    }

    /// Replaces a part of the tenant's total. Call this when a sandbox is inserted, resized or deleted.
    pub(crate) fn reallocate(&self, tenant: &Name, old: Allocation, new: Allocation) -> Result<()> {
        let Some(total) = self.total_after(tenant, old, new)? else { return Ok(()) };
        self.write("UPDATE quotas SET allocation = ? WHERE tenant = ?", (Json(&total), tenant))
    }

    pub(crate) fn require_room_for_sandboxes(&self, tenant: &Name, new: Allocation) -> Result<()> {
        self.total_after(tenant, Allocation::default(), new).map(drop)
    }

    /// `None` if there is no total to change.
    fn total_after(&self, tenant: &Name, old: Allocation, new: Allocation) -> Result<Option<Allocation>> {
        let Some(total) = self.allocation(tenant)?.filter(|_| old != new) else { return Ok(None) };
        let checked = self.quota(tenant)?.replace(total, old, new);
        checked.map(Some).map_err(|reason| Error::QuotaExceeded(tenant.clone(), reason.0))
    }

    pub(crate) fn count_sandboxes(&self, tenant: &Name) -> Result<u32> {
        self.count("SELECT count(*) AS count FROM sandboxes WHERE tenant = ?", tenant)
    }

    pub(crate) fn count_images(&self, tenant: &Name) -> Result<u32> {
        self.count("SELECT count(*) AS count FROM images WHERE tenant = ?", tenant)
    }

    /// Leaves out the snapshots of forks, which have no name and last only as long as their call.
    pub(crate) fn count_snapshots(&self, tenant: &Name) -> Result<u32> {
        self.count("SELECT count(name) AS count FROM snapshots WHERE tenant = ?", tenant)
    }

    /// An image that replaces another of its name takes no more room.
    pub(crate) fn require_room_for_image(&self, tenant: &Name, name: &str) -> Result<()> {
        match self.quota(tenant)?.images {
            Some(limit) if self.count_images(tenant)? >= limit && self.image(tenant, name)?.is_none() => {
                Err(Error::QuotaExceeded(tenant.clone(), format!("its quota of images is {limit}")))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn require_room_for_snapshot(&self, tenant: &Name) -> Result<()> {
        match self.quota(tenant)?.snapshots {
            Some(limit) if self.count_snapshots(tenant)? >= limit => {
                Err(Error::QuotaExceeded(tenant.clone(), format!("its quota of snapshots is {limit}")))
            }
            _ => Ok(()),
        }
    }

    fn count(&self, sql: &str, tenant: &Name) -> Result<u32> {
        Ok(self.row(sql, [tenant], |row| row.get("count"))?.unwrap_or(0))
    }
}
