//! Which sandboxes are on the shelf, and which are in use. No query here reads the whole shelf.

use jiff::Timestamp;
use porthole_config::{SandboxId, ScopedName};

use super::columns::key;
use super::sandboxes::read;
use super::{SandboxRow, Tx};
use crate::error::Result;

const DUE_AT_ONCE: u32 = 1000;

impl Tx<'_> {
    pub(crate) fn shelve(&self, id: &SandboxId, due: Option<Timestamp>) -> Result<()> {
        let sql = "UPDATE sandboxes SET is_shelved = 1, due_at = ? WHERE id = ?";
        self.write(sql, (due.map(Timestamp::as_second), id.as_str())).map(drop)
    }

    pub(crate) fn unshelve(&self, id: &SandboxId) -> Result<()> {
        self.write("UPDATE sandboxes SET is_shelved = 0, due_at = NULL WHERE id = ?", [id.as_str()]).map(drop)
    }

    pub(crate) fn due_sandboxes(&self, now: Timestamp) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE due_at <= ? LIMIT ?", (now.as_second(), DUE_AT_ONCE), read)
    }

    pub(crate) fn sandbox_with_label(&self, label: &str) -> Result<Option<SandboxRow>> {
        self.row("SELECT * FROM sandboxes WHERE label = ?", [label], read)
    }

    pub(crate) fn sandboxes_in_use(&self) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE is_shelved = 0 ORDER BY id", (), read)
    }

    pub(crate) fn sandboxes_in_use_under(&self, policy: &ScopedName) -> Result<Vec<SandboxRow>> {
        self.rows(
            "SELECT * FROM sandboxes WHERE tenant = ? AND policy = ? AND is_shelved = 0",
            key(policy),
            read,
        )
    }

    pub(crate) fn sandboxes_with_domains(&self) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE id IN (SELECT sandbox FROM domains)", (), read)
    }
}
