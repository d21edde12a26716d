//! Sandboxes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use porthole_config::preview::PortSettings;
use porthole_config::sandbox::{Spec, Status};
use porthole_config::{Name, Port, SandboxId, ScopedName};
use rusqlite::Row;

use super::Tx;
use super::columns::{Checked, Json, checked, json, key, scoped_name, time};
use crate::error::{Error, Result};
use crate::model::Labels;
use crate::random;

#[derive(Debug, Clone)]
pub(crate) struct SandboxRow {
    pub(crate) id: SandboxId,
    pub(crate) name: ScopedName,
    /// Its random part is never used again: a browser keeps an origin's storage and service workers.
    pub(crate) label: String,
    pub(crate) policy: Option<Name>,
    pub(crate) placeholder_seed: String,
    pub(crate) token_generation: u32,
    pub(crate) revoked_at: Option<i64>,
    pub(crate) is_quarantined: bool,
    pub(crate) created_at: Timestamp,
    pub(crate) spec: Spec,
    pub(crate) labels: Labels,
    pub(crate) ports: BTreeMap<Port, PortSettings>,
    pub(crate) bindings: BTreeMap<Name, Name>,
    pub(crate) status: Status,
}

impl SandboxRow {
    pub(crate) fn new(name: ScopedName, spec: Spec, policy: Option<Name>, labels: Labels) -> Self {
        Self {
            id: random::text::<{ SandboxId::LENGTH }>().parse().expect("this is what an id is"),
            label: format!("{}-{}", name.name, random::text::<10>()),
            placeholder_seed: random::text::<26>(),
            token_generation: 0,
            revoked_at: None,
            is_quarantined: false,
            created_at: Timestamp::now(),
            ports: BTreeMap::new(),
            bindings: BTreeMap::new(),
            status: Status::default(),
            name,
            policy,
            spec,
            labels,
        }
    }

    pub(crate) fn policy_name(&self) -> Option<ScopedName> {
        self.policy.as_ref().map(|policy| self.name.sibling(policy))
    }

    pub(crate) fn has_labels(&self, wanted: &[(String, String)]) -> bool {
        wanted.iter().all(|(key, value)| self.labels.get(key) == Some(value))
    }
}

impl Tx<'_> {
    pub(crate) fn insert_sandbox(&self, row: &SandboxRow) -> Result<()> {
        let sql = "INSERT INTO sandboxes (id, tenant, name, label, placeholder_seed, created_at, status, spec, labels, ports)
                   VALUES (?, ?, ?, ?, ?, ?, ?, '', '', '') ON CONFLICT (tenant, name) DO NOTHING";
        let [tenant, name] = key(&row.name);
        let created_at = row.created_at.as_second();
        if !self.write(
            sql,
            (row.id.as_str(), tenant, name, &row.label, &row.placeholder_seed, created_at, Json(&row.status)),
        )? {
            return Err(Error::Conflict(format!("there is already a sandbox named `{name}`")));
        }
        self.update_sandbox(row)
    }

    /// Writes all that can be changed through the API.
    pub(crate) fn update_sandbox(&self, row: &SandboxRow) -> Result<()> {
        if let Some(policy) = row.policy_name() {
            self.revisions(&policy)?;
        }
        self.note_preview_needs(row)?;
        self.write("DELETE FROM domains WHERE sandbox = ?", [row.id.as_str()])?;
        for domain in row.ports.values().flat_map(|settings| &settings.domains) {
            if !self.write(
                "INSERT OR IGNORE INTO domains (name, sandbox) VALUES (?, ?)",
                [domain.as_str(), row.id.as_str()],
            )? {
                return Err(Error::Conflict(format!("{domain} already leads to another port or sandbox")));
            }
        }
        let sql = "UPDATE sandboxes SET policy = ?, spec = ?, labels = ?, ports = ?, token_generation = ?, revoked_at = ?,
                   quarantined = ?, bindings = ? WHERE id = ?";
        let policy = row.policy.as_ref().map(Name::as_str);
        self.write(
            sql,
            (
                policy,
                Json(&row.spec),
                Json(&row.labels),
                Json(&row.ports),
                row.token_generation,
                row.revoked_at,
                row.is_quarantined,
                Json(&row.bindings),
                row.id.as_str(),
            ),
        )
        .map(drop)
    }

    pub(crate) fn set_status(&self, id: &SandboxId, status: &Status) -> Result<()> {
        self.write(
            "UPDATE sandboxes SET status = ?1 WHERE id = ?2 AND status != ?1",
            (Json(status), id.as_str()),
        )
        .map(drop)
    }

    pub(crate) fn sandbox(&self, name: &ScopedName) -> Result<SandboxRow> {
        let found = self.row("SELECT * FROM sandboxes WHERE tenant = ? AND name = ?", key(name), read)?;
        found.ok_or_else(|| Error::missing("sandbox", &name.name))
    }

    pub(crate) fn sandboxes(&self, tenant: &Name) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE tenant = ? ORDER BY name", [tenant.as_str()], read)
    }

    pub(crate) fn sandboxes_under(&self, policy: &ScopedName) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE tenant = ? AND policy = ?", key(policy), read)
    }

    pub(crate) fn all_sandboxes(&self) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes", [], read)
    }

    /// Frees the name at once. The id is remembered until the host has cleared the sandbox away.
    pub(crate) fn delete_sandbox(&self, id: &SandboxId) -> Result<()> {
        self.write("DELETE FROM sandboxes WHERE id = ?", [id.as_str()])?;
        self.write("INSERT OR IGNORE INTO departing_sandboxes (id) VALUES (?)", [id.as_str()]).map(drop)
    }

    pub(crate) fn departing_sandboxes(&self) -> Result<Vec<SandboxId>> {
        self.rows("SELECT id FROM departing_sandboxes", [], |row| Ok(checked(row, "id")?))
    }

    pub(crate) fn forget_departed(&self, id: &SandboxId) -> Result<()> {
        self.write("DELETE FROM departing_sandboxes WHERE id = ?", [id.as_str()]).map(drop)
    }
}

fn read(row: &Row<'_>) -> Result<SandboxRow> {
    Ok(SandboxRow {
        id: checked(row, "id")?,
        name: scoped_name(row)?,
        label: row.get("label")?,
        policy: row.get::<_, Option<_>>("policy")?.map(|Checked(name)| name),
        placeholder_seed: row.get("placeholder_seed")?,
        token_generation: row.get("token_generation")?,
        revoked_at: row.get("revoked_at")?,
        is_quarantined: row.get("quarantined")?,
        created_at: time(row, "created_at")?,
        spec: json(row, "spec")?,
        labels: json(row, "labels")?,
        ports: json(row, "ports")?,
        bindings: json(row, "bindings")?,
        status: json(row, "status")?,
    })
}
