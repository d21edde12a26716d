//! Which sandboxes are cold, and which are loaded in the roles' memory. No query here scans all cold sandboxes.

use jiff::Timestamp;
use porthole_config::{SandboxId, ScopedName};

use crate::error::Result;
use crate::store::rows::{SandboxRow, read_sandbox};
use crate::store::transaction::Tx;

const MAX_DUE_PER_QUERY: u32 = 1000;

impl Tx<'_> {
    /// `due` is when a timer of the sandbox next expires, so that the sandbox must be loaded.
    pub(crate) fn mark_cold(&self, id: &SandboxId, due: Option<Timestamp>) -> Result<()> {
        let sql = "UPDATE sandboxes SET is_shelved = 1, due_at = ?,
                   settled_state = coalesce(unindexed_state, settled_state), unindexed_state = NULL WHERE id = ?";
        self.write_cached(sql, (due.map(Timestamp::as_second), id)).map(drop)
    }

    pub(crate) fn mark_loaded(&self, id: &SandboxId) -> Result<()> {
        self.write_cached("UPDATE sandboxes SET is_shelved = 0, due_at = NULL WHERE id = ?", [id]).map(drop)
    }

    pub(crate) fn due_sandboxes(&self, now: Timestamp) -> Result<Vec<SandboxRow>> {
        let sql = "SELECT * FROM sandboxes WHERE due_at <= ? LIMIT ?";
        self.rows(sql, (now.as_second(), MAX_DUE_PER_QUERY), read_sandbox)
    }

    pub(crate) fn sandbox_with_label(&self, label: &str) -> Result<Option<SandboxRow>> {
        self.row("SELECT * FROM sandboxes WHERE label = ?", [label], read_sandbox)
    }

    pub(crate) fn loaded_sandboxes(&self) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE is_shelved = 0 ORDER BY id", (), read_sandbox)
    }

    pub(crate) fn loaded_sandboxes_under(&self, policy: &ScopedName) -> Result<Vec<SandboxRow>> {
        let sql = "SELECT * FROM sandboxes WHERE tenant = ? AND policy = ? AND is_shelved = 0";
        self.rows(sql, policy, read_sandbox)
    }

    pub(crate) fn sandboxes_with_domains(&self) -> Result<Vec<SandboxRow>> {
        self.rows("SELECT * FROM sandboxes WHERE id IN (SELECT sandbox FROM domains)", (), read_sandbox)
    }
}
