//! Snapshots. A snapshot's memory and disk are on its host.

use jiff::Timestamp;
use porthole_config::preview::PortSettings;
use porthole_config::{Name, SandboxId, ScopedName, SnapshotId};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::random;
use crate::store::rows::{SandboxRow, SandboxSettings};
use crate::store::sql::row::{Json, Row};
use crate::store::transaction::Tx;

#[derive(Debug, Clone)]
pub(crate) struct SnapshotRow {
    pub(crate) id: SnapshotId,
    pub(crate) name: Option<Name>,
    pub(crate) sandbox: SandboxId,
    /// A snapshot never leaves its host, so a sandbox that is created from it starts on this host.
    pub(crate) host: Name,
    pub(crate) created_at: Timestamp,
    pub(crate) inherited: InheritedSettings,
}

/// What a sandbox inherits from a snapshot. Nothing that grants access is inherited: no token, share, domain,
/// or public port or path.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct InheritedSettings {
    pub(crate) parent: Name,
    #[serde(flatten)]
    settings: SandboxSettings,
}

impl SnapshotRow {
    pub(crate) fn of(SandboxRow { id, name, mut settings, .. }: SandboxRow, host: Name) -> Self {
        settings.ports.retain(|_, port| {
            let PortSettings { host, host_reason, plugins, .. } = std::mem::take(port);
            *port = PortSettings { host, host_reason, plugins, ..PortSettings::default() };
            *port != PortSettings::default()
        });
        let inherited = InheritedSettings { parent: name.name, settings };
        Self { id: random::id(), name: None, sandbox: id, host, created_at: Timestamp::now(), inherited }
    }

    pub(crate) fn policy(&self) -> Option<&Name> {
        self.inherited.settings.policy.as_ref()
    }

    /// Gives a new sandbox the settings that it inherits from the snapshot.
    pub(crate) fn initialise_child(&self, child: SandboxRow) -> SandboxRow {
        let settings = self.inherited.settings.clone();
        SandboxRow { origin: Some(self.id.clone()), host: Some(self.host.clone()), settings, ..child }
    }
}

impl Tx<'_> {
    pub(crate) fn insert_snapshot(&self, tenant: &Name, row: &SnapshotRow) -> Result<()> {
        let sql =
            "INSERT INTO snapshots (id, tenant, sandbox, created_at, legacy, host) VALUES (?, ?, ?, ?, ?, ?)";
        let SnapshotRow { id, sandbox, host, created_at, inherited, .. } = row;
        self.write(sql, (id, tenant, sandbox, created_at.as_second(), Json(inherited), host))
    }

    pub(crate) fn name_snapshot(&self, id: &SnapshotId, name: &Name) -> Result<()> {
        let sql = "UPDATE snapshots SET name = ?1 WHERE id = ?2
                   AND NOT EXISTS (SELECT 1 FROM snapshots AS other WHERE other.tenant = snapshots.tenant AND other.name = ?1)";
        let is_named = self.write_changed(sql, (name, id))?;
        is_named.then_some(()).ok_or_else(|| Error::taken("snapshot", name))
    }

    pub(crate) fn snapshot(&self, name: &ScopedName) -> Result<SnapshotRow> {
        let found = self.row("SELECT * FROM snapshots WHERE tenant = ? AND name = ?", name, read)?;
        found.ok_or_else(|| Error::missing("snapshot", &name.name))
    }

    /// The snapshots of `tenant`, or of all tenants.
    pub(crate) fn snapshots(&self, tenant: Option<&Name>) -> Result<Vec<SnapshotRow>> {
        self.rows("SELECT * FROM snapshots WHERE (tenant = ?1 OR ?1 IS NULL) ORDER BY name", [tenant], read)
    }

    /// The caller must also order the host to delete the snapshot's files.
    pub(crate) fn delete_snapshot(&self, id: &SnapshotId) -> Result<()> {
        self.write("DELETE FROM snapshots WHERE id = ?", [id])
    }
}

fn read(row: &Row<'_>) -> Result<SnapshotRow> {
    Ok(SnapshotRow {
        id: row.parsed("id")?,
        name: row.optional("name")?,
        sandbox: row.parsed("sandbox")?,
        host: row.parsed("host")?,
        created_at: row.time("created_at")?,
        inherited: row.json("legacy")?,
    })
}
