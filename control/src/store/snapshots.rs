//! Snapshots. Their memory and disk are the host's to keep.

use std::collections::BTreeMap;

use jiff::Timestamp;
use porthole_api::model::Labels;
use porthole_config::lifecycle::Sleep;
use porthole_config::preview::PortSettings;
use porthole_config::sandbox::Spec;
use porthole_config::{Name, Port, SandboxId, ScopedName, SnapshotId};
use serde::{Deserialize, Serialize};

use super::columns::{Checked, Json, checked, json, key, time};
use super::database::Row;
use super::{SandboxRow, Tx};
use crate::error::{Error, Result};
use crate::random;

#[derive(Debug, Clone)]
pub(crate) struct SnapshotRow {
    pub(crate) id: SnapshotId,
    pub(crate) name: Option<Name>,
    pub(crate) sandbox: SandboxId,
    /// It stays there, and so what is made from it starts there.
    pub(crate) host: Name,
    pub(crate) created_at: Timestamp,
    pub(crate) legacy: Legacy,
}

/// What a sandbox that is made from a snapshot inherits. No way in is part of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Legacy {
    pub(crate) parent: Name,
    spec: Spec,
    sleep: Sleep,
    policy: Option<Name>,
    bindings: BTreeMap<Name, Name>,
    labels: Labels,
    ports: BTreeMap<Port, PortSettings>,
    placeholder_seed: String,
    #[serde(default)]
    host_labels: Labels,
}

impl SnapshotRow {
    pub(crate) fn of(parent: SandboxRow, host: Name) -> Self {
        let SandboxRow {
            id,
            name,
            spec,
            sleep,
            policy,
            bindings,
            labels,
            ports,
            placeholder_seed,
            host_labels,
            ..
        } = parent;
        let private = |(port, settings)| {
            (port, PortSettings { public: false, domains: Default::default(), ..settings })
        };
        let ports = ports
            .into_iter()
            .map(private)
            .filter(|(_, settings)| *settings != PortSettings::default())
            .collect();
        let legacy = Legacy {
            parent: name.name,
            spec,
            sleep,
            policy,
            bindings,
            labels,
            ports,
            placeholder_seed,
            host_labels,
        };
        Self { id: random::id(), name: None, sandbox: id, host, created_at: Timestamp::now(), legacy }
    }

    pub(crate) fn bequeath(&self, heir: SandboxRow) -> SandboxRow {
        let Legacy { spec, sleep, policy, bindings, labels, ports, placeholder_seed, host_labels, .. } =
            self.legacy.clone();
        SandboxRow {
            origin: Some(self.id.clone()),
            host: Some(self.host.clone()),
            host_labels,
            spec,
            sleep,
            policy,
            bindings,
            labels,
            ports,
            placeholder_seed,
            ..heir
        }
    }
}

impl Tx<'_> {
    pub(crate) fn insert_snapshot(&self, tenant: &Name, row: &SnapshotRow) -> Result<()> {
        let sql =
            "INSERT INTO snapshots (id, tenant, sandbox, created_at, legacy, host) VALUES (?, ?, ?, ?, ?, ?)";
        let created_at = row.created_at.as_second();
        self.write(
            sql,
            (
                row.id.as_str(),
                tenant.as_str(),
                row.sandbox.as_str(),
                created_at,
                Json(&row.legacy),
                row.host.as_str(),
            ),
        )
        .map(drop)
    }

    pub(crate) fn name_snapshot(&self, id: &SnapshotId, name: &Name) -> Result<()> {
        let sql = "UPDATE snapshots SET name = ?1 WHERE id = ?2
                   AND NOT EXISTS (SELECT 1 FROM snapshots AS other WHERE other.tenant = snapshots.tenant AND other.name = ?1)";
        let is_named = self.write(sql, [name.as_str(), id.as_str()])?;
        is_named.then_some(()).ok_or_else(|| Error::taken("snapshot", name))
    }

    pub(crate) fn snapshot(&self, name: &ScopedName) -> Result<SnapshotRow> {
        let found = self.row("SELECT * FROM snapshots WHERE tenant = ? AND name = ?", key(name), read)?;
        found.ok_or_else(|| Error::missing("snapshot", &name.name))
    }

    /// Of every tenant, unless one is named.
    pub(crate) fn snapshots(&self, tenant: Option<&Name>) -> Result<Vec<SnapshotRow>> {
        self.rows(
            "SELECT * FROM snapshots WHERE (tenant = ?1 OR ?1 IS NULL) ORDER BY name",
            [tenant.map(Name::as_str)],
            read,
        )
    }

    /// Its host must be told to clear it away.
    pub(crate) fn delete_snapshot(&self, id: &SnapshotId) -> Result<()> {
        self.write("DELETE FROM snapshots WHERE id = ?", [id.as_str()]).map(drop)
    }
}

fn read(row: &Row<'_>) -> Result<SnapshotRow> {
    Ok(SnapshotRow {
        id: checked(row, "id")?,
        name: row.get::<Option<_>>("name")?.map(|Checked(name)| name),
        sandbox: checked(row, "sandbox")?,
        host: checked(row, "host")?,
        created_at: time(row, "created_at")?,
        legacy: json(row, "legacy")?,
    })
}
