//! The machines of a cluster, and the invitations to join it.

use std::collections::BTreeSet;

use jiff::Timestamp;
use porthole_config::settings::MachineRole;
use porthole_config::{Name, Secret};
use porthole_wire::cluster::Member;

use super::api_keys::digest_of;
use crate::random;
use crate::store::error::{Error, Result};
use crate::store::rows::Labels;
use crate::store::sql::row::{Json, Row, json, parsed, time};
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
        self.row("SELECT * FROM machines WHERE name = ?", [name.as_str()], read)
    }

    pub(crate) fn machine(&self, name: &Name) -> Result<MachineRow> {
        self.find_machine(name)?.ok_or_else(|| Error::missing("host", name))
    }

    pub(crate) fn put_machine(&self, MachineRow { member, labels, is_draining }: &MachineRow) -> Result<()> {
        let Member { name, id, roles, control, tunnel } = member;
        let sql = "INSERT INTO machines (name, id, draining, duties, labels, control, tunnel) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
                   ON CONFLICT (name) DO UPDATE SET draining = ?3, duties = ?4, labels = ?5, control = ?6, tunnel = ?7";
        let (name, id) = (name.as_str(), id.as_str());
        let values = (name, id, *is_draining, Json(roles), Json(labels), Json(control), Json(tunnel));
        self.write_uncached(sql, values).map(drop)
    }

    /// Also deletes the machine's invitation, snapshots and pending cleanups.
    pub(crate) fn delete_machine(&self, name: &Name) -> Result<()> {
        let deletions = [
            "machines WHERE name",
            "invitations WHERE name",
            "snapshots WHERE host",
            "departures WHERE host",
        ];
        deletions.iter().try_for_each(|rows| {
            self.write_uncached(&format!("DELETE FROM {rows} = ?"), [name.as_str()]).map(drop)
        })
    }

    /// Replaces any earlier invitation for the same name.
    pub(crate) fn invite(
        &self,
        Invitation { name, roles, labels, expires_at }: &Invitation,
        secret: &Secret,
    ) -> Result<()> {
        self.write_uncached(
            "DELETE FROM invitations WHERE name = ? OR expires_at <= ?",
            (name.as_str(), Timestamp::now().as_second()),
        )?;
        let sql = "INSERT INTO invitations (name, digest, expires_at, duties, labels) VALUES (?, ?, ?, ?, ?)";
        self.write_uncached(
            sql,
            (name.as_str(), digest_of(secret), expires_at.as_second(), Json(roles), Json(labels)),
        )
        .map(drop)
    }

    pub(crate) fn is_invited(&self, name: &Name) -> Result<bool> {
        self.exists("SELECT 1 FROM invitations WHERE name = ?", [name.as_str()])
    }

    /// Finds the invitation of a join token and deletes it, so that a token works only once.
    pub(crate) fn take_invitation(&self, secret: &Secret) -> Result<Option<Invitation>> {
        let sql = "SELECT * FROM invitations WHERE digest = ? AND expires_at > ?";
        let found = self.row(sql, (digest_of(secret), Timestamp::now().as_second()), |row| {
            Ok(Invitation {
                name: parsed(row, "name")?,
                roles: json(row, "duties")?,
                labels: json(row, "labels")?,
                expires_at: time(row, "expires_at")?,
            })
        })?;
        self.write_uncached("DELETE FROM invitations WHERE digest = ?", [digest_of(secret)]).map(|_| found)
    }
}

fn read(row: &Row<'_>) -> Result<MachineRow> {
    let member = Member {
        name: parsed(row, "name")?,
        id: parsed(row, "id")?,
        roles: json(row, "duties")?,
        control: json(row, "control")?,
        tunnel: json(row, "tunnel")?,
    };
    Ok(MachineRow { member, labels: json(row, "labels")?, is_draining: row.get("draining")? })
}
