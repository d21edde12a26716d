//! Which host has each sandbox, which sandboxes are migrating, and which files hosts still have to delete.

use porthole_config::{Name, SandboxId};
use porthole_wire::migration::{GatewayState, MigrationId};

use crate::error::Result;
use crate::store::rows::{SandboxRow, read_sandbox};
use crate::store::sql::row::Json;
use crate::store::transaction::Tx;

impl Tx<'_> {
    /// Writes a sandbox's host, migration and archive record. A sandbox with no host becomes cold.
    pub(crate) fn set_location(&self, row: &SandboxRow) -> Result<()> {
        let sql = "UPDATE sandboxes SET host = ?, ticket = ?, destination = ?, stowage = ?, origin = ? WHERE id = ?";
        let SandboxRow { id, host, migration, archive_record, origin, .. } = row;
        let migration_id = migration.as_ref().map(|migration| &migration.migration_id);
        let archive_record = archive_record.as_ref().map(Json);
        let values = (host.as_ref(), migration_id, row.destination(), archive_record, origin.as_ref(), id);
        self.write_cached(sql, values)?;
        if row.host.is_none() { self.mark_cold(&row.id, row.next_timer()) } else { Ok(()) }
    }

    /// For a sandbox that is migrating from `host`, or a snapshot that is being uploaded from there.
    pub(crate) fn put_gateway_state(&self, id: &SandboxId, host: &Name, state: &GatewayState) -> Result<()> {
        self.write(
            "UPDATE snapshots SET gateway_state = ? WHERE id = ? AND host = ?",
            (Json(state), id, host),
        )?;
        let sql = "UPDATE sandboxes SET belongings = ? WHERE id = ? AND host = ? AND ticket IS NOT NULL";
        self.write_cached(sql, (Json(state), id, host)).map(drop)
    }

    /// The sandbox, if it exists and `host` owns it.
    pub(crate) fn sandbox_on(&self, host: &Name, id: &SandboxId) -> Result<Option<SandboxRow>> {
        Ok(self.sandbox_with_id(id)?.filter(|row| row.host.as_ref() == Some(host)))
    }

    pub(crate) fn sandboxes_on(&self, host: &Name) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE host = ? ORDER BY is_shelved", [host], read_sandbox)
    }

    pub(crate) fn loaded_sandboxes_on(&self, host: &Name) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE host = ? AND is_shelved = 0", [host], read_sandbox)
    }

    pub(crate) fn sandboxes_in_migration(&self) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE ticket IS NOT NULL", (), read_sandbox)
    }

    /// Records that a host must delete a sandbox's or snapshot's files. `archived` names an archive to delete as
    /// well.
    pub(crate) fn add_cleanup(
        &self,
        id: &SandboxId,
        host: &Name,
        archived: Option<&MigrationId>,
    ) -> Result<()> {
        let sql = "INSERT INTO departures (id, host, archived) VALUES (?1, ?2, ?3) ON CONFLICT (id, host) DO UPDATE SET archived = coalesce(?3, departures.archived)";
        self.write(sql, (id, host, archived))
    }

    pub(crate) fn pending_cleanups(&self, host: &Name) -> Result<Vec<(SandboxId, Option<MigrationId>)>> {
        self.rows("SELECT * FROM departures WHERE host = ?", [host], |row| {
            Ok((row.parsed("id")?, row.optional("archived")?))
        })
    }

    /// The hosts that have not finished deleting this sandbox's files. They must not be given the sandbox again yet.
    pub(crate) fn hosts_cleaning_up(&self, id: &SandboxId) -> Result<Vec<Name>> {
        self.rows("SELECT host FROM departures WHERE id = ?", [id], |row| row.parsed("host"))
    }

    pub(crate) fn finish_cleanup(&self, id: &SandboxId, host: &Name) -> Result<()> {
        self.write("DELETE FROM departures WHERE id = ? AND host = ?", (id, host))
    }
}
