//! The preview tokens that have been issued, recorded so that a single token can be revoked.

use jiff::Timestamp;
use porthole_config::{Port, SandboxId};

use crate::error::{Error, Result};
use crate::store::sql::row::{Json, ordinal};
use crate::store::transaction::{TextsBySandbox, Tx};

pub(crate) struct TokenRow {
    pub(crate) id: String,
    /// Empty for a token for all ports.
    pub(crate) ports: Vec<Port>,
    pub(crate) expires_at: Timestamp,
    pub(crate) signing_key: String,
}

impl Tx<'_> {
    pub(crate) fn add_token(&self, sandbox: &SandboxId, token: &TokenRow) -> Result<()> {
        self.delete_expired_tokens()?;
        let TokenRow { id, ports, expires_at, signing_key } = token;
        let sql = "INSERT INTO tokens (id, sandbox, signing_key, ports, expires_at, ordinal) VALUES (?, ?, ?, ?, ?, ?)";
        self.write(sql, (id, sandbox, signing_key, Json(ports), expires_at.as_second(), ordinal()))
    }

    pub(crate) fn live_tokens(&self, sandbox: &SandboxId) -> Result<Vec<TokenRow>> {
        let sql =
            "SELECT * FROM tokens WHERE sandbox = ? AND revoked = 0 AND expires_at >= ? ORDER BY ordinal";
        self.rows(sql, (sandbox, Timestamp::now().as_second()), |row| {
            Ok(TokenRow {
                id: row.get("id")?,
                ports: row.json("ports")?,
                expires_at: row.time("expires_at")?,
                signing_key: row.get("signing_key")?,
            })
        })
    }

    pub(crate) fn revoke_token(&self, sandbox: &SandboxId, id: &str) -> Result<()> {
        let sql = "UPDATE tokens SET revoked = 1 WHERE sandbox = ? AND id = ?";
        let missing = || Error::NotFound("the sandbox has no live token with that id".into());
        self.write_changed(sql, (sandbox, id))?.then_some(()).ok_or_else(missing)
    }

    pub(crate) fn revoked_tokens(&self, sandboxes: &[SandboxId]) -> Result<TextsBySandbox> {
        let sql = "SELECT sandbox, id AS text FROM tokens WHERE revoked = 1 AND sandbox";
        self.texts_by_sandbox(sql, sandboxes)
    }

    /// Deletes a sandbox's token rows. The caller raises the sandbox's token generation, which revokes the tokens.
    pub(crate) fn delete_tokens(&self, sandbox: &SandboxId) -> Result<()> {
        self.write("DELETE FROM tokens WHERE sandbox = ?", [sandbox])
    }

    pub(super) fn delete_expired_tokens(&self) -> Result<()> {
        self.write("DELETE FROM tokens WHERE expires_at < ?", [Timestamp::now().as_second()])
    }
}
