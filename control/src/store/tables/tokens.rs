//! The preview tokens that have been issued, recorded so that a single token can be revoked.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use porthole_config::{Port, SandboxId};

use crate::store::error::{Error, Result};
use crate::store::sql::row::{Json, json, ordinal, time};
use crate::store::transaction::Tx;

pub(crate) struct TokenRow {
    pub(crate) id: String,
    pub(crate) ports: Vec<Port>,
    pub(crate) expires_at: Timestamp,
}

impl Tx<'_> {
    pub(crate) fn add_token(&self, sandbox: &SandboxId, signing_key: &str, token: &TokenRow) -> Result<()> {
        self.delete_expired_tokens()?;
        let row = (
            &token.id,
            sandbox.as_str(),
            signing_key,
            Json(&token.ports),
            token.expires_at.as_second(),
            ordinal(),
        );
        self.write_uncached(
            "INSERT INTO tokens (id, sandbox, signing_key, ports, expires_at, ordinal) VALUES (?, ?, ?, ?, ?, ?)",
            row,
        )
        .map(drop)
    }

    pub(crate) fn live_tokens(&self, sandbox: &SandboxId) -> Result<Vec<TokenRow>> {
        let sql =
            "SELECT * FROM tokens WHERE sandbox = ? AND revoked = 0 AND expires_at >= ? ORDER BY ordinal";
        self.rows(sql, (sandbox.as_str(), Timestamp::now().as_second()), |row| {
            Ok(TokenRow {
                id: row.get("id")?,
                ports: json(row, "ports")?,
                expires_at: time(row, "expires_at")?,
            })
        })
    }

    pub(crate) fn revoke_token(&self, sandbox: &SandboxId, id: &str) -> Result<()> {
        let existed = self.write_uncached(
            "UPDATE tokens SET revoked = 1 WHERE sandbox = ? AND id = ?",
            [sandbox.as_str(), id],
        )?;
        existed
            .then_some(())
            .ok_or_else(|| Error::NotFound("the sandbox has no live token with that id".into()))
    }

    pub(crate) fn revoked_tokens(
        &self,
        sandboxes: &[SandboxId],
    ) -> Result<HashMap<SandboxId, BTreeSet<String>>> {
        self.texts_by_sandbox(
            "SELECT sandbox, id AS text FROM tokens WHERE revoked = 1 AND sandbox",
            sandboxes,
        )
    }

    /// Deletes a sandbox's token rows. The caller raises the sandbox's token generation, which revokes the tokens.
    pub(crate) fn delete_tokens(&self, sandbox: &SandboxId) -> Result<()> {
        self.write_uncached("DELETE FROM tokens WHERE sandbox = ?", [sandbox.as_str()]).map(drop)
    }

    pub(super) fn delete_expired_tokens(&self) -> Result<()> {
        self.write_uncached("DELETE FROM tokens WHERE expires_at < ?", [Timestamp::now().as_second()])
            .map(drop)
    }
}
