//! The positions of the watch streams, from which roles resume under a new leader.

use porthole_config::Name;
use porthole_wire::Role;
use porthole_wire::watch::Position;

use crate::error::Result;
use crate::random;
use crate::store::transaction::Tx;

pub(crate) fn new_position() -> Position {
    Position(i64::from_ne_bytes(random::bytes()))
}

impl Tx<'_> {
    pub(crate) fn position(&self, role: Role, machine: &Name) -> Result<Option<Position>> {
        let sql = "SELECT position FROM positions WHERE role = ? AND machine = ?";
        self.row(sql, (role.name(), machine), |row| row.get("position").map(Position))
    }

    /// Does nothing if the stream has a position.
    pub(crate) fn add_position(&self, role: Role, machine: &Name) -> Result<()> {
        let sql = "INSERT INTO positions (role, machine, position) VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
        self.write(sql, (role.name(), machine, new_position().0))
    }

    /// Advances the role's streams on all machines.
    pub(crate) fn advance_role(&self, role: Role, Position(to): Position) -> Result<()> {
        self.send("UPDATE positions SET position = ? WHERE role = ?", (to, role.name()))
    }

    /// Advances the streams of one or two roles on a machine.
    pub(crate) fn advance_machine(
        &self,
        machine: &Name,
        roles: [Option<Role>; 2],
        Position(to): Position,
    ) -> Result<()> {
        let sql = "UPDATE positions SET position = ? WHERE role IN (?, ?) AND machine = ?";
        self.send(sql, (to, roles.map(|role| role.map(Role::name)), machine))
    }

    /// Forgets all positions if another build has published them, since its messages and shipped plugins may differ.
    pub(crate) fn keep_positions_of(&self, build: Position) -> Result<()> {
        let (role, machine) = (Role::Control, &Name::first_machine());
        if self.position(role, machine)? == Some(build) {
            return Ok(());
        }
        self.write("DELETE FROM positions", ())?;
        self.add_position(role, machine).and_then(|()| self.advance_role(role, build))
    }
}
