//! The SSH public keys that may log in to sandboxes.

use porthole_config::SandboxId;

use crate::error::{Error, Result};
use crate::store::sql::row::ordinal;
use crate::store::transaction::{TextsBySandbox, Tx};

pub(crate) struct SshKeyRow {
    pub(crate) fingerprint: String,
    pub(crate) key: String,
}

impl Tx<'_> {
    pub(crate) fn ssh_keys(&self, sandbox: &SandboxId) -> Result<Vec<SshKeyRow>> {
        self.rows("SELECT * FROM ssh_keys WHERE sandbox = ? ORDER BY ordinal", [sandbox], |row| {
            Ok(SshKeyRow { fingerprint: row.get("fingerprint")?, key: row.get("key")? })
        })
    }

    pub(crate) fn ssh_fingerprints(&self, sandboxes: &[SandboxId]) -> Result<TextsBySandbox> {
        self.texts_by_sandbox("SELECT sandbox, fingerprint AS text FROM ssh_keys WHERE sandbox", sandboxes)
    }

    pub(crate) fn add_ssh_key(&self, sandbox: &SandboxId, row: &SshKeyRow) -> Result<()> {
        let sql = "INSERT INTO ssh_keys (sandbox, fingerprint, key, ordinal) VALUES (?, ?, ?, ?)
                   ON CONFLICT (sandbox, fingerprint) DO UPDATE SET key = excluded.key";
        self.write(sql, (sandbox, &row.fingerprint, &row.key, ordinal()))
    }

    pub(crate) fn remove_ssh_key(&self, sandbox: &SandboxId, fingerprint: &str) -> Result<()> {
        let sql = "DELETE FROM ssh_keys WHERE sandbox = ? AND fingerprint = ?";
        let missing = || Error::NotFound("the sandbox has no key with that fingerprint".into());
        self.write_changed(sql, (sandbox, fingerprint))?.then_some(()).ok_or_else(missing)
    }
}
