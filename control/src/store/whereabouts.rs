//! Which host has which sandbox, which are in transit, and what hosts have yet to clear away.

use jiff::Timestamp;
use porthole_config::{Name, SandboxId};
use porthole_wire::migration::{GatewayState, MigrationId};

use super::columns::{Checked, Json, checked};
use super::sandboxes::read;
use super::{SandboxRow, Tx};
use crate::error::Result;

/// A transit, as control sees it.
#[derive(Debug, Clone)]
pub(crate) struct Journey {
    pub(crate) migration_id: MigrationId,
    /// `None` for the archive.
    pub(crate) destination: Option<Name>,
}

impl Tx<'_> {
    /// Writes a sandbox's host, journey and stowage. One with no host goes on the shelf.
    pub(crate) fn set_whereabouts(&self, row: &SandboxRow) -> Result<()> {
        let sql = "UPDATE sandboxes SET host = ?, ticket = ?, destination = ?, stowage = ?, origin = ? WHERE id = ?";
        let journey = row.journey.as_ref();
        let values = (
            row.host.as_ref().map(Name::as_str),
            journey.map(|journey| journey.migration_id.as_str()),
            journey.and_then(|journey| journey.destination.as_ref()).map(Name::as_str),
            row.archive_record.as_ref().map(Json),
            row.origin.as_ref().map(SandboxId::as_str),
            row.id.as_str(),
        );
        self.write(sql, values)?;
        if row.host.is_none() { self.shelve(&row.id, row.next_timer()) } else { Ok(()) }
    }

    pub(crate) fn keep_gateway_state(
        &self,
        id: &SandboxId,
        host: &Name,
        gateway_state: &GatewayState,
    ) -> Result<()> {
        let sql = "UPDATE sandboxes SET belongings = ? WHERE id = ? AND host = ? AND ticket IS NOT NULL";
        self.write(sql, (Json(gateway_state), id.as_str(), host.as_str())).map(drop)
    }

    /// Unless it is another host's, or has been deleted.
    pub(crate) fn sandbox_on(&self, host: &Name, id: &SandboxId) -> Result<Option<SandboxRow>> {
        Ok(self.sandbox_with_id(id)?.filter(|row| row.host.as_ref() == Some(host)))
    }

    pub(crate) fn sandboxes_on(&self, host: &Name) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE host = ? ORDER BY is_shelved", [host.as_str()], read)
    }

    pub(crate) fn sandboxes_in_use_on(&self, host: &Name) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE host = ? AND is_shelved = 0", [host.as_str()], read)
    }

    pub(crate) fn sandboxes_in_migration(&self) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE ticket IS NOT NULL", (), read)
    }

    /// `archived` names what the host is also to delete from the archive.
    pub(crate) fn see_off(&self, id: &SandboxId, host: &Name, archived: Option<&MigrationId>) -> Result<()> {
        let sql = "INSERT INTO departures (id, host, archived) VALUES (?1, ?2, ?3) ON CONFLICT (id, host) DO UPDATE SET archived = ?3";
        self.write(sql, (id.as_str(), host.as_str(), archived.map(MigrationId::as_str))).map(drop)
    }

    pub(crate) fn departures_from(&self, host: &Name) -> Result<Vec<(SandboxId, Option<MigrationId>)>> {
        self.rows("SELECT * FROM departures WHERE host = ?", [host.as_str()], |row| {
            Ok((
                checked(row, "id")?,
                row.get::<Option<_>>("archived")?.map(|Checked(migration_id)| migration_id),
            ))
        })
    }

    /// None of them may be given that sandbox again just yet.
    pub(crate) fn hosts_clearing(&self, id: &SandboxId) -> Result<Vec<Name>> {
        self.rows("SELECT host FROM departures WHERE id = ?", [id.as_str()], |row| Ok(checked(row, "host")?))
    }

    pub(crate) fn forget_departed(&self, id: &SandboxId, host: &Name) -> Result<()> {
        self.write("DELETE FROM departures WHERE id = ? AND host = ?", [id.as_str(), host.as_str()]).map(drop)
    }
}

impl SandboxRow {
    pub(crate) fn destination(&self) -> Option<&Name> {
        self.journey.as_ref()?.destination.as_ref()
    }

    /// When one that has no host needs one for its timers.
    fn next_timer(&self) -> Option<Timestamp> {
        let last_use = self.archive_record.as_ref().map(|archive_record| archive_record.last_use);
        let timers = [
            (last_use, self.sleep.stop_after),
            (last_use.or(Some(Timestamp::now())), self.sleep.delete_after),
            (Some(self.created_at), self.sleep.lifetime),
        ];
        timers.into_iter().filter_map(|(since, period)| Some(since? + period.duration()?)).min()
    }
}
