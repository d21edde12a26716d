//! Creates, reads, updates and deletes sandboxes.

use std::collections::{BTreeMap, HashMap};

use porthole_config::event::EventKind;
use porthole_config::lifecycle::Cause;
use porthole_config::quota::Allocation;
use porthole_config::{Name, SandboxId, ScopedName};

use crate::error::{Error, Result};
use crate::store::rows::{Labels, SandboxRow, SandboxSettings, read_sandbox};
use crate::store::sql::row::Json;
use crate::store::transaction::Tx;

impl Tx<'_> {
    /// The caller must have claimed the name, and then found it unused.
    pub(crate) fn insert_sandbox(&self, row: &SandboxRow) -> Result<()> {
        self.require_policy_of(row)?;
        self.reallocate(&row.name.tenant, Allocation::default(), Allocation::of(&row.settings.spec))?;
        let sql = "INSERT INTO sandboxes (id, tenant, name, label, placeholder_seed, created_at, status, origin, made_by, spec, labels,
                   ports, policy, bindings, sleep, host_labels, host, budget_owner, is_public, restriction, belongings)
                   VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let values = (
            &row.id,
            &row.name,
            &row.label,
            &row.settings.placeholder_seed,
            row.created_at.as_millisecond(),
            Json(&row.status),
            row.origin.as_ref(),
            &row.request_digest,
            Json(&row.settings.spec),
            Json(&row.settings.labels),
            Json(&row.settings.ports),
            row.settings.policy.as_ref(),
            Json(&row.settings.bindings),
            Json(&row.settings.sleep),
            Json(&row.settings.host_labels),
            (
                row.host.as_ref(),
                row.shares_budgets_of.as_ref(),
                row.is_public,
                row.settings.restriction.as_ref().map(Json),
                row.gateway_state.as_ref().map(Json),
            ),
        );
        self.send(sql, values)?;
        self.state.creation_cache.borrow_mut().insert_sandbox(row);
        self.record_event(row, EventKind::Created, Default::default())?;
        if !row.settings.ports.is_empty() {
            self.index_preview_dependencies(row)?;
        }
        self.insert_index_rows(row)
    }

    /// Writes every field that the API can change.
    pub(crate) fn update_sandbox(&self, row: &SandboxRow) -> Result<()> {
        self.require_policy_of(row)?;
        self.index_preview_dependencies(row)?;
        self.write("DELETE FROM labels WHERE tenant = ? AND name = ?", &row.name)?;
        self.write("DELETE FROM domains WHERE sandbox = ?", [&row.id])?;
        self.insert_index_rows(row)?;
        let sql = "UPDATE sandboxes SET policy = ?, spec = ?, labels = ?, ports = ?, token_generation = ?, revoked_at = ?,
                   quarantined = ?, is_public = ?, bindings = ?, sleep = ?, restriction = ? WHERE id = ?";
        let SandboxSettings { policy, spec, labels, ports, bindings, sleep, restriction, .. } = &row.settings;
        let settings = (policy.as_ref(), Json(spec), Json(labels), Json(ports));
        let access = (row.token_generation, row.revoked_at, row.is_quarantined, row.is_public);
        self.write_cached(
            sql,
            (settings, access, Json(bindings), Json(sleep), restriction.as_ref().map(Json), &row.id),
        )
        .map(drop)
    }

    pub(crate) fn set_grants(&self, row: &SandboxRow) -> Result<()> {
        self.write_cached("UPDATE sandboxes SET grants = ? WHERE id = ?", (Json(&row.grants), &row.id))
            .map(drop)
    }

    /// The sandboxes of `tenant`, or of all tenants, that have grants. The grants may have expired.
    pub(crate) fn sandboxes_with_grants(&self, tenant: Option<&Name>) -> Result<Vec<SandboxRow>> {
        self.rows(
            "SELECT * FROM sandboxes WHERE grants <> '[]' AND (tenant = ?1 OR ?1 IS NULL)",
            [tenant],
            read_sandbox,
        )
    }

    /// The labels of each of a tenant's sandboxes that has any.
    pub(crate) fn labels_in(&self, tenant: &Name) -> Result<HashMap<Name, Labels>> {
        let rows = self.rows("SELECT * FROM labels WHERE tenant = ?", [tenant], |row| {
            Ok((row.parsed("name")?, row.get("key")?, row.get("value")?))
        });
        let mut labels = HashMap::<Name, Labels>::new();
        rows?
            .into_iter()
            .for_each(|(name, key, value)| _ = labels.entry(name).or_default().insert(key, value));
        Ok(labels)
    }

    fn require_policy_of(&self, row: &SandboxRow) -> Result<()> {
        row.policy_name().map_or(Ok(()), |policy| self.require_policy(&policy))
    }

    /// Inserts the rows by which the sandbox is looked up: its labels and its custom domains.
    fn insert_index_rows(&self, row: &SandboxRow) -> Result<()> {
        for (key, value) in &row.settings.labels {
            let sql = "INSERT INTO labels (tenant, name, key, value) VALUES (?, ?, ?, ?)";
            self.send(sql, (&row.name, key, value))?;
        }
        for domain in row.settings.ports.values().flat_map(|settings| &settings.domains) {
            let sql = "INSERT INTO domains (name, sandbox) VALUES (?, ?) ON CONFLICT DO NOTHING";
            if !self.write_changed(sql, (domain, &row.id))? {
                return Err(Error::Conflict(format!("{domain} already leads to another port or sandbox")));
            }
        }
        Ok(())
    }

    pub(crate) fn sandbox(&self, name: &ScopedName) -> Result<SandboxRow> {
        self.find_sandbox(name)?.ok_or_else(|| Error::missing("sandbox", &name.name))
    }

    pub(crate) fn find_sandbox(&self, name: &ScopedName) -> Result<Option<SandboxRow>> {
        self.row("SELECT * FROM sandboxes WHERE tenant = ? AND name = ?", name, read_sandbox)
    }

    pub(crate) fn sandbox_with_id(&self, id: &SandboxId) -> Result<Option<SandboxRow>> {
        if let Some(row) = self.state.creation_cache.borrow().sandbox(id) {
            return Ok(Some(row));
        }
        self.row("SELECT * FROM sandboxes WHERE id = ?", [id], read_sandbox)
    }

    /// Skips the ids that no sandbox has.
    pub(crate) fn sandboxes_with_ids(&self, ids: &[SandboxId]) -> Result<Vec<SandboxRow>> {
        self.rows_among("SELECT * FROM sandboxes WHERE id", ids, read_sandbox)
    }

    /// The name and host of each sandbox that exists. Cheaper than reading whole rows.
    pub(crate) fn names_and_hosts(
        &self,
        ids: &[SandboxId],
    ) -> Result<HashMap<SandboxId, (ScopedName, Option<Name>)>> {
        let found = self.rows_among("SELECT id, tenant, name, host FROM sandboxes WHERE id", ids, |row| {
            Ok((row.parsed("id")?, (row.scoped_name()?, row.optional("host")?)))
        });
        found.map(HashMap::from_iter)
    }

    /// Counts the sandboxes of `tenant`, or of all tenants, by their last state that was not transitional.
    pub(crate) fn count_by_state(&self, tenant: Option<&Name>) -> Result<BTreeMap<String, u32>> {
        // The first part reads only an index. The others correct it, for the sandboxes that are not cold.
        let sql = "WITH overridden AS (SELECT settled_state, unindexed_state FROM sandboxes
                       WHERE is_shelved = 0 AND unindexed_state <> settled_state AND tenant BETWEEN ?1 AND ?2)
                   SELECT settled_state AS state, count(*) AS count FROM sandboxes
                       WHERE tenant BETWEEN ?1 AND ?2 GROUP BY tenant, settled_state
                   UNION ALL SELECT settled_state, -count(*) FROM overridden GROUP BY settled_state
                   UNION ALL SELECT unindexed_state, count(*) FROM overridden GROUP BY unindexed_state";
        let tenants = tenant.map_or(["", "~"], |tenant| [tenant.as_str(); 2]);
        let mut counts = BTreeMap::<String, i64>::new();
        for (state, count) in
            self.rows(sql, tenants, |row| Ok((row.get("state")?, row.get::<i64>("count")?)))?
        {
            *counts.entry(state).or_default() += count;
        }
        Ok(counts
            .into_iter()
            .filter(|(_, count)| *count > 0)
            .map(|(state, count)| (state, count as u32))
            .collect())
    }

    /// Frees the name at once. The caller must also order the sandbox's hosts to delete its files.
    pub(crate) fn delete_sandbox(&self, row: &SandboxRow, cause: Cause) -> Result<()> {
        if self.write_cached("DELETE FROM sandboxes WHERE id = ?", [&row.id])? {
            self.reallocate(&row.name.tenant, Allocation::of(&row.settings.spec), Allocation::default())?;
        }
        self.delete_unused_token_shares(row.budget_owner())?;
        self.record_event(row, EventKind::Deleted, cause)
    }

    /// Records that the sandbox's creation has succeeded, and returns its current row.
    pub(crate) fn mark_created(&self, SandboxRow { id, name, .. }: &SandboxRow) -> Result<SandboxRow> {
        let row = self.sandbox_with_id(id)?.ok_or_else(|| Error::missing("sandbox", &name.name))?;
        self.state.creation_cache.borrow_mut().remove_sandbox(id);
        self.send("UPDATE sandboxes SET is_made = 1 WHERE id = ?", [id]).map(|()| row)
    }

    pub(crate) fn half_created_sandboxes(&self) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE is_made = 0", (), read_sandbox)
    }
}
