//! Snapshots. A snapshot's memory and disk are on its host, in the archive, or both.

use jiff::Timestamp;
use porthole_config::preview::PortSettings;
use porthole_config::{Name, SandboxId, ScopedName, SnapshotId};
use porthole_wire::migration::GatewayState;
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
    /// The host that took the snapshot. `None` once only the archive need have it.
    pub(crate) host: Option<Name>,
    pub(crate) upload: Option<Upload>,
    gateway_state: Option<GatewayState>,
    pub(crate) created_at: Timestamp,
    pub(crate) inherited: InheritedSettings,
}

/// How far a copy to the archive has come.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Upload {
    Begun,
    Done,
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
        let (host, upload, gateway_state) = (Some(host), None, None);
        Self {
            id: random::id(),
            name: None,
            sandbox: id,
            host,
            upload,
            gateway_state,
            created_at: Timestamp::now(),
            inherited,
        }
    }

    pub(crate) fn is_archived(&self) -> bool {
        self.upload == Some(Upload::Done)
    }

    pub(crate) fn policy(&self) -> Option<&Name> {
        self.inherited.settings.policy.as_ref()
    }

    /// Gives a new sandbox the settings that it inherits from the snapshot.
    pub(crate) fn initialise_child(&self, child: SandboxRow) -> SandboxRow {
        let settings = self.inherited.settings.clone();
        let (host, gateway_state) = (self.host.clone(), self.gateway_state.clone());
        SandboxRow { origin: Some(self.id.clone()), host, gateway_state, settings, ..child }
    }
}

impl Tx<'_> {
    pub(crate) fn insert_snapshot(&self, tenant: &Name, row: &SnapshotRow) -> Result<()> {
        let sql =
            "INSERT INTO snapshots (id, tenant, sandbox, created_at, legacy, host) VALUES (?, ?, ?, ?, ?, ?)";
        let SnapshotRow { id, sandbox, host, created_at, inherited, .. } = row;
        self.write(sql, (id, tenant, sandbox, created_at.as_second(), Json(inherited), host.as_ref()))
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

    pub(crate) fn snapshot_with_id(&self, id: &SnapshotId) -> Result<Option<SnapshotRow>> {
        self.row("SELECT * FROM snapshots WHERE id = ?", [id], read)
    }

    /// The snapshots that `host` has taken, and still has.
    pub(crate) fn snapshots_on(&self, host: &Name) -> Result<Vec<SnapshotRow>> {
        self.rows("SELECT * FROM snapshots WHERE host = ?", [host], read)
    }

    /// Leaves out those of forks.
    pub(crate) fn unarchived_snapshots(&self) -> Result<Vec<SnapshotRow>> {
        let sql = "SELECT * FROM snapshots WHERE name IS NOT NULL AND (upload IS NULL OR upload <> ?)";
        self.rows(sql, [Json(Upload::Done)], read)
    }

    /// Returns false if the snapshot has been deleted. A finished upload stays finished.
    pub(crate) fn set_snapshot_upload(&self, id: &SnapshotId, upload: Upload) -> Result<bool> {
        let sql = "UPDATE snapshots SET upload = CASE upload WHEN ?1 THEN upload ELSE ?2 END WHERE id = ?3";
        self.write_changed(sql, (Json(Upload::Done), Json(upload), id))
    }

    pub(crate) fn add_snapshot_copy(&self, id: &SnapshotId, host: &Name) -> Result<()> {
        self.write(
            "INSERT INTO snapshot_copies (snapshot, host) VALUES (?, ?) ON CONFLICT DO NOTHING",
            (id, host),
        )
    }

    pub(crate) fn hosts_with_copies_of(&self, id: &SnapshotId) -> Result<Vec<Name>> {
        self.rows("SELECT host FROM snapshot_copies WHERE snapshot = ?", [id], |row| row.parsed("host"))
    }

    /// Forgets that `host` has any snapshot that is also in the archive, and returns those snapshots.
    pub(crate) fn release_archived_snapshots(&self, host: &Name) -> Result<Vec<SnapshotId>> {
        let sql = "SELECT id FROM snapshots WHERE host = ?1 AND upload = ?2 UNION SELECT snapshot FROM snapshot_copies WHERE host = ?1";
        let released = self.rows(sql, (host, Json(Upload::Done)), |row| row.parsed("id"))?;
        self.write(
            "UPDATE snapshots SET host = '' WHERE host = ? AND upload = ?",
            (host, Json(Upload::Done)),
        )?;
        self.write("DELETE FROM snapshot_copies WHERE host = ?", [host]).map(|()| released)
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
        host: row.get::<String>("host")?.parse().ok(),
        upload: row.optional_json("upload")?,
        gateway_state: row.optional_json("gateway_state")?,
        created_at: row.time("created_at")?,
        inherited: row.json("legacy")?,
    })
}
