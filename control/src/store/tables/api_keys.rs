//! API keys. Only a key's SHA-256 digest is stored.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use porthole_config::key_role::KeyRole;
use porthole_config::{Name, Secret};

use crate::error::{Error, Result};
use crate::random;
use crate::store::rows::{ApiKeyRow, KeyDigest, KnownKey};
use crate::store::sql::row::{Json, Row};
use crate::store::transaction::Tx;

/// The id and name of the first API key, which is a file in the state folder.
pub(crate) const FIRST_KEY: &str = "first";

impl Tx<'_> {
    /// Also creates the key's tenant, if the tenant is new.
    pub(crate) fn add_api_key(&self, key: &ApiKeyRow, secret: &Secret) -> Result<()> {
        let ApiKeyRow { id, name, role, tenant, created_at, expires_at } = key;
        self.state.has_changed_api_keys.set(true);
        tenant.iter().try_for_each(|tenant| self.add_tenant(tenant))?;
        let sql = "INSERT INTO api_keys (id, name, role, tenant, digest, created_at, expires_at) VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
        let row = (
            id,
            name,
            Json(role),
            tenant.as_ref(),
            digest_of(secret),
            created_at.as_second(),
            expires_at.map(Timestamp::as_second),
        );
        self.write_changed(sql, row)?.then_some(()).ok_or_else(|| Error::taken("key", name))
    }

    pub(crate) fn put_first_key(&self, secret: &Secret) -> Result<()> {
        if self.api_key(secret)?.is_some_and(|key| key.id == FIRST_KEY) {
            return Ok(());
        }
        self.write("DELETE FROM api_keys WHERE id = ?", [FIRST_KEY])?;
        let key = ApiKeyRow::new(FIRST_KEY.parse()?, KeyRole::Admin, None);
        self.add_api_key(&ApiKeyRow { id: FIRST_KEY.into(), ..key }, secret)
    }

    pub(crate) fn api_key(&self, secret: &Secret) -> Result<Option<ApiKeyRow>> {
        let found =
            self.row("SELECT * FROM api_keys WHERE digest = ? AND revoked = 0", [digest_of(secret)], read)?;
        Ok(found.filter(|key| !key.has_expired()))
    }

    /// `None` if there is no such key, or it has been revoked.
    pub(crate) fn digest_of_api_key(&self, id: &str) -> Result<Option<KeyDigest>> {
        let sql = "SELECT digest FROM api_keys WHERE id = ? AND revoked = 0";
        self.row(sql, [id], |row| row.get("digest").map(KeyDigest))
    }

    /// For work that must not be finished once its caller has lost access, as by the deletion of its tenant.
    pub(crate) fn require_unrevoked(&self, key: &ApiKeyRow) -> Result<()> {
        self.digest_of_api_key(&key.id)?.map(drop).ok_or(Error::Unauthorized)
    }

    /// The valid keys that are confined to `tenant`, or all valid keys.
    pub(crate) fn api_keys(&self, tenant: Option<&Name>) -> Result<Vec<ApiKeyRow>> {
        let sql = "SELECT * FROM api_keys WHERE revoked = 0 AND (tenant = ?1 OR ?1 IS NULL) ORDER BY tenant NULLS FIRST, name";
        self.rows(sql, [tenant], read)
    }

    /// Leaves out a key that cannot be read, which is then refused.
    pub(in crate::store) fn known_api_keys(&self) -> Result<HashMap<KeyDigest, KnownKey>> {
        let all = self.rows("SELECT * FROM api_keys WHERE revoked = 0", (), |row| {
            let key = read(row).inspect_err(|error| tracing::error!(%error, "cannot read an API key"));
            Ok(key.ok().zip(Some(KeyDigest(row.get("digest")?))))
        })?;
        let with_rate = |(row, digest): (ApiKeyRow, _)| {
            let quota = row.tenant.as_ref().map(|tenant| self.quota(tenant)).transpose()?.unwrap_or_default();
            Ok((digest, KnownKey { row, calls_per_second: quota.calls_per_second }))
        };
        all.into_iter().flatten().map(with_rate).collect()
    }

    pub(crate) fn api_key_fingerprints(&self) -> Result<BTreeSet<String>> {
        let sql = "SELECT digest FROM api_keys WHERE revoked = 0";
        self.rows(sql, (), |row| Ok(KeyDigest(row.get("digest")?).fingerprint())).map(BTreeSet::from_iter)
    }

    /// The row stays, so that restoring a backup cannot make the key valid again.
    pub(crate) fn revoke_api_key(&self, id: &str) -> Result<()> {
        self.state.has_changed_api_keys.set(true);
        self.write("UPDATE api_keys SET revoked = 1 WHERE id = ?", [id])
    }
}

pub(crate) fn new_api_key() -> Secret {
    Secret::new(format!("porthole_{}", random::text::<48>()))
}

pub(super) fn digest_of(secret: &Secret) -> Vec<u8> {
    KeyDigest::of(secret).0
}

fn read(row: &Row<'_>) -> Result<ApiKeyRow> {
    Ok(ApiKeyRow {
        id: row.get("id")?,
        name: row.parsed("name")?,
        role: row.json("role")?,
        tenant: row.optional("tenant")?,
        created_at: row.time("created_at")?,
        expires_at: row.get::<Option<i64>>("expires_at")?.map(|_| row.time("expires_at")).transpose()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{name, queue};

    #[tokio::test]
    async fn a_key_with_an_unreadable_expiry_is_an_error_and_not_valid_for_ever() {
        let (queue, _folder) = queue(false);
        let looked_up = queue.transact(|tx| {
            let secret = Secret::new("secret".into());
            tx.add_api_key(&ApiKeyRow::new(name("visitor"), KeyRole::Admin, None), &secret)?;
            tx.write("UPDATE api_keys SET expires_at = ?", [i64::MIN])?;
            Ok(tx.api_key(&secret).is_err())
        });
        assert!(looked_up.await.unwrap());
        assert!(queue.api_key(&KeyDigest::of(&Secret::new("secret".into()))).await.unwrap().is_none());
    }
}
