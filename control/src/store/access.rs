//! Tenants and API keys. Of a key, only the digest is kept.

use std::collections::BTreeSet;

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use porthole_api::model::{Key, KeyRole};
use porthole_config::{Name, Secret};

use super::Tx;
use super::columns::{Checked, Json, checked, json, time};
use super::database::Row;
use crate::error::{Error, Result};
use crate::random;

/// The id and name of the key in the state folder.
pub(crate) const FIRST_KEY: &str = "first";

impl Tx<'_> {
    pub(crate) fn tenants(&self) -> Result<Vec<Name>> {
        self.rows("SELECT name FROM tenants ORDER BY name", (), |row| Ok(checked(row, "name")?))
    }

    pub(crate) fn require_tenant(&self, name: &Name) -> Result<()> {
        let found = self.row("SELECT 1 FROM tenants WHERE name = ?", [name.as_str()], |_| Ok(()))?;
        found.ok_or_else(|| Error::missing("tenant", name))
    }

    /// Makes its tenant too, if that is new.
    pub(crate) fn add_api_key(&self, key: &Key, secret: &Secret) -> Result<()> {
        let tenant = key.tenant.as_ref().map(Name::as_str);
        tenant
            .map(|tenant| {
                self.write("INSERT INTO tenants (name) VALUES (?) ON CONFLICT DO NOTHING", [tenant])
            })
            .transpose()?;
        let sql = "INSERT INTO api_keys (id, name, role, tenant, digest, created_at) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
        let row = (
            &key.id,
            key.name.as_str(),
            Json(key.role),
            tenant,
            digest_of(secret),
            key.created_at.as_second(),
        );
        self.write(sql, row)?.then_some(()).ok_or_else(|| Error::taken("key", &key.name))
    }

    pub(crate) fn put_first_key(&self, secret: &Secret) -> Result<()> {
        if self.api_key(secret)?.is_some_and(|key| key.id == FIRST_KEY) {
            return Ok(());
        }
        self.linked.borrow_mut().api_keys.clear();
        self.write("DELETE FROM api_keys WHERE id = ?", [FIRST_KEY])?;
        let key = Key { id: FIRST_KEY.into(), ..new_key(FIRST_KEY.parse()?, KeyRole::Admin, None) };
        self.add_api_key(&key, secret)
    }

    pub(crate) fn api_key(&self, secret: &Secret) -> Result<Option<Key>> {
        let digest = digest_of(secret);
        if let Some(known) = self.linked.borrow().api_keys.get(&digest) {
            return Ok(Some(known.clone()));
        }
        let found =
            self.row("SELECT * FROM api_keys WHERE digest = ? AND revoked = 0", [&digest[..]], read)?;
        self.linked.borrow_mut().api_keys.extend(found.clone().map(|key| (digest, key)));
        Ok(found)
    }

    /// All, or those that are confined to one tenant.
    pub(crate) fn api_keys(&self, tenant: Option<&Name>) -> Result<Vec<Key>> {
        let sql = "SELECT * FROM api_keys WHERE revoked = 0 AND (tenant = ?1 OR ?1 IS NULL) ORDER BY tenant NULLS FIRST, name";
        self.rows(sql, [tenant.map(Name::as_str)], read)
    }

    pub(crate) fn api_key_fingerprints(&self) -> Result<BTreeSet<String>> {
        let sql = "SELECT digest FROM api_keys WHERE revoked = 0";
        self.rows(sql, (), |row| Ok(random::spell(&row.get::<Vec<u8>>("digest")?))).map(BTreeSet::from_iter)
    }

    /// Its row stays, so that no backup can bring it back.
    pub(crate) fn revoke_api_key(&self, id: &str) -> Result<()> {
        self.linked.borrow_mut().api_keys.clear();
        self.write("UPDATE api_keys SET revoked = 1 WHERE id = ?", [id]).map(drop)
    }
}

pub(crate) fn new_key(name: Name, role: KeyRole, tenant: Option<Name>) -> Key {
    let created_at = Timestamp::now().round(jiff::Unit::Second).expect("the present can be rounded");
    Key { id: random::text::<12>(), name, role, tenant, created_at }
}

pub(crate) fn new_api_key() -> Secret {
    Secret::new(format!("porthole_{}", random::text::<48>()))
}

/// Unlike its id, it tells the first key from the one that has replaced it.
pub(crate) fn key_fingerprint(secret: &Secret) -> String {
    random::spell(&digest_of(secret))
}

pub(super) fn digest_of(secret: &Secret) -> Vec<u8> {
    digest(&SHA256, secret.expose().as_bytes()).as_ref().into()
}

fn read(row: &Row<'_>) -> Result<Key> {
    Ok(Key {
        id: row.get("id")?,
        name: checked(row, "name")?,
        role: json(row, "role")?,
        tenant: row.get::<Option<_>>("tenant")?.map(|Checked(name)| name),
        created_at: time(row, "created_at")?,
    })
}
