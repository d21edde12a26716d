//! What has been spent of each token budget, as the gateways' shares.

use jiff::Timestamp;
use porthole_config::{Name, SandboxId};
use porthole_wire::token_budgets::Share;

use crate::error::Result;
use crate::store::transaction::Tx;

impl Tx<'_> {
    /// A share only grows, so a late or repeated report changes nothing.
    pub(crate) fn put_token_share(
        &self,
        Share { owner, budget, id, expires_at, tokens }: &Share,
    ) -> Result<()> {
        let now = Timestamp::now().as_millisecond();
        self.write("DELETE FROM token_shares WHERE owner = ? AND expires_at <= ?", (owner, now))?;
        let sql =
            "INSERT INTO token_shares (owner, id, budget, expires_at, tokens) VALUES (?1, ?2, ?3, ?4, ?5)
                   ON CONFLICT (owner, id) DO UPDATE SET tokens = ?5 WHERE token_shares.tokens < ?5";
        self.write(
            sql,
            (owner, *id, budget, expires_at.as_millisecond(), i64::try_from(*tokens).unwrap_or(i64::MAX)),
        )
    }

    pub(crate) fn token_shares(&self, owner: &SandboxId) -> Result<Vec<Share>> {
        self.rows("SELECT * FROM token_shares WHERE owner = ?", [owner], |row| {
            Ok(Share {
                owner: owner.clone(),
                budget: row.get("budget")?,
                id: row.get("id")?,
                expires_at: Timestamp::from_millisecond(row.get("expires_at")?)
                    .map_err(anyhow::Error::new)?,
                tokens: row.get::<i64>("tokens")?.unsigned_abs(),
            })
        })
    }

    /// The tenant and hosts of the sandboxes that share this owner's budgets. Empty if they have all been deleted.
    pub(crate) fn places_sharing_budgets(&self, owner: &SandboxId) -> Result<Vec<(Name, Option<Name>)>> {
        let sql = "SELECT tenant, host FROM sandboxes WHERE id = ?1 UNION SELECT tenant, host FROM sandboxes WHERE budget_owner = ?1";
        self.rows(sql, [owner], |row| Ok((row.parsed("tenant")?, row.optional("host")?)))
    }

    pub(super) fn delete_unused_token_shares(&self, owner: &SandboxId) -> Result<()> {
        let sql =
            "DELETE FROM token_shares WHERE owner = ?1 AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = ?1)
                   AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE budget_owner = ?1)";
        self.send(sql, [owner])
    }
}
