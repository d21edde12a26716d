//! The record of preview tokens, by which one can be revoked alone.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use porthole_api::model::Token;
use porthole_config::SandboxId;

use super::Tx;
use super::columns::{Json, json, ordinal, time};
use crate::error::{Error, Result};

impl Tx<'_> {
    pub(crate) fn add_token(&self, sandbox: &SandboxId, signing_key: &str, token: &Token) -> Result<()> {
        self.forget_expired_tokens()?;
        let row = (
            &token.id,
            sandbox.as_str(),
            signing_key,
            Json(&token.ports),
            token.expires_at.as_second(),
            ordinal(),
        );
        self.write(
            "INSERT INTO tokens (id, sandbox, signing_key, ports, expires_at, ordinal) VALUES (?, ?, ?, ?, ?, ?)",
            row,
        )
        .map(drop)
    }

    pub(crate) fn live_tokens(&self, sandbox: &SandboxId) -> Result<Vec<Token>> {
        let sql =
            "SELECT * FROM tokens WHERE sandbox = ? AND revoked = 0 AND expires_at >= ? ORDER BY ordinal";
        self.rows(sql, (sandbox.as_str(), Timestamp::now().as_second()), |row| {
            Ok(Token { id: row.get("id")?, ports: json(row, "ports")?, expires_at: time(row, "expires_at")? })
        })
    }

    pub(crate) fn revoke_token(&self, sandbox: &SandboxId, id: &str) -> Result<()> {
        let existed =
            self.write("UPDATE tokens SET revoked = 1 WHERE sandbox = ? AND id = ?", [sandbox.as_str(), id])?;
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

    /// For when the sandbox's token generation moves on, which ends them all.
    pub(crate) fn forget_tokens(&self, sandbox: &SandboxId) -> Result<()> {
        self.write("DELETE FROM tokens WHERE sandbox = ?", [sandbox.as_str()]).map(drop)
    }

    pub(super) fn forget_expired_tokens(&self) -> Result<()> {
        self.write("DELETE FROM tokens WHERE expires_at < ?", [Timestamp::now().as_second()]).map(drop)
    }
}
