//! The machines of a cluster, and the invitations to join it.

use std::collections::BTreeSet;

use jiff::Timestamp;
use porthole_config::settings::MachineRole;
use porthole_config::{Name, Secret};
use porthole_wire::cluster::Member;

use super::api_keys::digest_of;
use crate::error::{Error, Result};
use crate::random;
use crate::store::rows::Labels;
use crate::store::sql::row::{Json, Row};
use crate::store::transaction::Tx;

#[derive(Debug, Clone)]
pub(crate) struct MachineRow {
    pub(crate) member: Member,
    pub(crate) labels: Labels,
    /// A draining host is given no more sandboxes.
    pub(crate) is_draining: bool,
}

pub(crate) struct Invitation {
    pub(crate) name: Name,
    pub(crate) roles: BTreeSet<MachineRole>,
    pub(crate) labels: Labels,
    pub(crate) expires_at: Timestamp,
}

impl MachineRow {
    pub(crate) fn new(name: Name, roles: BTreeSet<MachineRole>, labels: Labels) -> Self {
        let id = random::text::<26>().parse().expect("this is a name");
        Self { member: Member { name, id, roles, control: None, tunnel: None }, labels, is_draining: false }
    }
}

impl Tx<'_> {
    pub(crate) fn machines(&self) -> Result<Vec<MachineRow>> {
        self.rows("SELECT * FROM machines ORDER BY name", (), read)
    }

    pub(crate) fn find_machine(&self, name: &Name) -> Result<Option<MachineRow>> {
        self.row("SELECT * FROM machines WHERE name = ?", [name], read)
    }

    pub(crate) fn machine(&self, name: &Name) -> Result<MachineRow> {
        self.find_machine(name)?.ok_or_else(|| Error::missing("host", name))
    }

    pub(crate) fn put_machine(&self, MachineRow { member, labels, is_draining }: &MachineRow) -> Result<()> {
        let Member { name, id, roles, control, tunnel } = member;
        let sql = "INSERT INTO machines (name, id, draining, duties, labels, control, tunnel) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
                   ON CONFLICT (name) DO UPDATE SET draining = ?3, duties = ?4, labels = ?5, control = ?6, tunnel = ?7";
        let values = (name, id, *is_draining, Json(roles), Json(labels), Json(control), Json(tunnel));
        self.write(sql, values)
    }

    /// Also deletes the machine's invitation and pending cleanups, and its snapshots that are not in the archive.
    pub(crate) fn delete_machine(&self, name: &Name) -> Result<()> {
        self.release_archived_snapshots(name)?;
        for rows in [
            "machines WHERE name",
            "invitations WHERE name",
            "snapshots WHERE host",
            "departures WHERE host",
            "positions WHERE machine",
        ] {
            self.write(&format!("DELETE FROM {rows} = ?"), [name])?;
        }
        Ok(())
    }

    /// Replaces any earlier invitation for the same name.
    pub(crate) fn invite(&self, invitation: &Invitation, secret: &Secret) -> Result<()> {
        let Invitation { name, roles, labels, expires_at } = invitation;
        let sql = "DELETE FROM invitations WHERE name = ? OR expires_at <= ?";
        self.write(sql, (name, Timestamp::now().as_second()))?;
        let sql = "INSERT INTO invitations (name, digest, expires_at, duties, labels) VALUES (?, ?, ?, ?, ?)";
        self.write(sql, (name, digest_of(secret), expires_at.as_second(), Json(roles), Json(labels)))
    }

    pub(crate) fn is_invited(&self, name: &Name) -> Result<bool> {
        self.exists("SELECT 1 FROM invitations WHERE name = ?", [name])
    }

    /// Finds the invitation of a join token and deletes it, so that a token works only once.
    pub(crate) fn take_invitation(&self, secret: &Secret) -> Result<Option<Invitation>> {
        let sql = "SELECT * FROM invitations WHERE digest = ? AND expires_at > ?";
        let found = self.row(sql, (digest_of(secret), Timestamp::now().as_second()), |row| {
            Ok(Invitation {
                name: row.parsed("name")?,
                roles: row.json("duties")?,
                labels: row.json("labels")?,
                expires_at: row.time("expires_at")?,
            })
        })?;
        self.write("DELETE FROM invitations WHERE digest = ?", [digest_of(secret)]).map(|()| found)
    }
}

fn read(row: &Row<'_>) -> Result<MachineRow> {
    let member = Member {
        name: row.parsed("name")?,
        id: row.parsed("id")?,
        roles: row.json("duties")?,
        control: row.json("control")?,
        tunnel: row.json("tunnel")?,
    };
    Ok(MachineRow { member, labels: row.json("labels")?, is_draining: row.get("draining")? })
}
