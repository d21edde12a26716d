//! Tenants.

use porthole_config::Name;

use crate::error::{Error, Result};
use crate::random;
use crate::store::cache::ReadCache;
use crate::store::transaction::Tx;

impl Tx<'_> {
    pub(crate) fn tenants(&self) -> Result<Vec<Name>> {
        self.rows("SELECT name FROM tenants ORDER BY name", (), |row| row.parsed("name"))
    }

    pub(crate) fn require_tenant(&self, name: &Name) -> Result<()> {
        let exists = self.exists("SELECT 1 FROM tenants WHERE name = ?", [name])?;
        exists.then_some(()).ok_or_else(|| Error::missing("tenant", name))
    }

    pub(crate) fn is_being_deleted(&self, tenant: &Name) -> Result<bool> {
        self.exists("SELECT 1 FROM tenant_deletions WHERE name = ? AND is_done = 0", [tenant])
    }

    /// From then on, the tenant gets no key, and its quota stays as it is.
    pub(crate) fn begin_tenant_deletion(&self, name: &Name) -> Result<()> {
        self.write("INSERT INTO tenant_deletions (id, name, is_done) VALUES (?, ?, 0)", (&random::id(), name))
    }

    /// Does nothing if the tenant exists.
    pub(super) fn add_tenant(&self, name: &Name) -> Result<()> {
        if self.is_being_deleted(name)? {
            return Err(Error::Conflict(format!(
                "the tenant `{name}` is being deleted: finish that with `porthole tenant delete {name}`"
            )));
        }
        self.write("INSERT INTO tenants (name) VALUES (?) ON CONFLICT DO NOTHING", [name])
    }

    /// Generates the value on first use.
    pub(crate) fn domain_proof(&self, tenant: &Name) -> Result<String> {
        let new = format!("porthole-proof-{}", random::text::<26>());
        self.write(
            "INSERT INTO domain_proofs (tenant, value) VALUES (?, ?) ON CONFLICT DO NOTHING",
            (tenant, &new),
        )?;
        Ok(self
            .row("SELECT value FROM domain_proofs WHERE tenant = ?", [tenant], |row| row.get("value"))?
            .unwrap_or(new))
    }

    pub(crate) fn any_quarantined_sandbox(&self, tenant: &Name) -> Result<Option<Name>> {
        self.row("SELECT name FROM sandboxes WHERE tenant = ? AND quarantined = 1 LIMIT 1", [tenant], |row| {
            row.parsed("name")
        })
    }

    /// The tenant must have no sandbox, snapshot or valid key left. Its revoked keys and its audit entries stay, but
    /// belong to no tenant, so that a later tenant of the same name does not see them.
    pub(crate) fn delete_tenant(&self, name: &Name) -> Result<()> {
        for table in ["events", "images", "plugins", "policies", "quotas", "secrets"] {
            self.write_cached(&format!("DELETE FROM {table} WHERE tenant = ?"), [name])?;
        }
        self.cache.replace(ReadCache { has_uncommitted_changes: true, ..ReadCache::default() });
        self.write("UPDATE api_keys SET tenant = NULL WHERE tenant = ? AND revoked = 1", [name])?;
        let sql =
            "UPDATE audit SET tenant = NULL, detail = ? || coalesce(': ' || detail, '') WHERE tenant = ?";
        self.write(sql, (format!("in the deleted tenant {name}"), name))?;
        self.write("UPDATE tenant_deletions SET is_done = 1 WHERE name = ?", [name])?;
        self.write("DELETE FROM tenants WHERE name = ?", [name])
    }
}
