//! Secrets, sealed at rest.

use jiff::Timestamp;
use porthole_api::model::{SecretInfo, Source};
use porthole_config::{HostPattern, Name, ScopedName, Secret};
use porthole_wire::plugins::StoredSecret;

use super::Tx;
use super::columns::{Json, checked, json, key, scoped_name, time};
use super::database::Row;
use crate::error::{Error, Result};
use crate::random;

impl Tx<'_> {
    /// Keeps the hosts that it is pinned to.
    pub(crate) fn put_secret(
        &self,
        name: &ScopedName,
        value: &Secret,
        source: Option<&Source>,
    ) -> Result<()> {
        let sql = "INSERT INTO secrets (tenant, name, sealed_value, updated_at, generation, source, pins) VALUES (?1, ?2, ?3, ?4, ?5, ?6, '[]')
                   ON CONFLICT (tenant, name) DO UPDATE SET sealed_value = ?3, updated_at = ?4, generation = ?5, source = ?6";
        let ([tenant, own], sealed) = (key(name), self.key.seal(&place(name), value)?);
        let generation = i64::from_ne_bytes(random::bytes());
        self.write(sql, (tenant, own, sealed, Timestamp::now().as_second(), generation, source.map(Json)))
            .map(drop)
    }

    pub(crate) fn pin_secret(&self, name: &ScopedName, hosts: &[HostPattern]) -> Result<()> {
        let [tenant, own] = key(name);
        let exists = self
            .write("UPDATE secrets SET pins = ? WHERE tenant = ? AND name = ?", (Json(hosts), tenant, own))?;
        exists.then_some(()).ok_or_else(|| Error::missing("secret", &name.name))
    }

    /// Stores what a plugin has made of a secret, unless that has been set anew meanwhile.
    pub(crate) fn rotate_secret(
        &self,
        StoredSecret { name, value, generation, .. }: &StoredSecret,
    ) -> Result<()> {
        let sql = "UPDATE secrets SET sealed_value = ?, updated_at = ? WHERE tenant = ? AND name = ? AND generation = ?";
        let ([tenant, own], sealed) = (key(name), self.key.seal(&place(name), value)?);
        self.write(sql, (sealed, Timestamp::now().as_second(), tenant, own, *generation)).map(drop)
    }

    pub(crate) fn delete_secret(&self, name: &ScopedName) -> Result<()> {
        let existed = self.write("DELETE FROM secrets WHERE tenant = ? AND name = ?", key(name))?;
        existed.then_some(()).ok_or_else(|| Error::missing("secret", &name.name))
    }

    pub(crate) fn secrets(&self, tenant: &Name) -> Result<Vec<SecretInfo>> {
        self.rows("SELECT * FROM secrets WHERE tenant = ? ORDER BY name", [tenant.as_str()], info)
    }

    pub(crate) fn secret_info(&self, name: &ScopedName) -> Result<Option<SecretInfo>> {
        self.row("SELECT * FROM secrets WHERE tenant = ? AND name = ?", key(name), info)
    }

    pub(crate) fn secrets_with_sources(&self) -> Result<Vec<ScopedName>> {
        self.rows("SELECT tenant, name FROM secrets WHERE source IS NOT NULL", (), |row| {
            Ok(scoped_name(row)?)
        })
    }

    /// With its value, for a role that runs plugins.
    pub(crate) fn secret(&self, name: &ScopedName) -> Result<Option<StoredSecret>> {
        if let Some(secret) = self.notes.nursery.borrow().secret(name) {
            return Ok(Some(secret));
        }
        let sql = "SELECT * FROM secrets WHERE tenant = ? AND name = ?";
        let found = self.row(sql, key(name), |row| self.unseal(row))?;
        Ok(found.inspect(|secret| self.notes.nursery.borrow_mut().offer(secret)))
    }

    #[cfg(test)]
    pub(crate) fn all_secrets(&self) -> Result<Vec<StoredSecret>> {
        self.rows("SELECT * FROM secrets", (), |row| self.unseal(row))
    }

    fn unseal(&self, row: &Row<'_>) -> Result<StoredSecret> {
        let (name, SecretInfo { hosts, source, .. }) = (scoped_name(row)?, info(row)?);
        let value = self.key.open(&place(&name), row.get("sealed_value")?)?;
        Ok(StoredSecret {
            name,
            value,
            generation: row.get("generation")?,
            pins: hosts,
            has_source: source.is_some(),
        })
    }
}

fn info(row: &Row<'_>) -> Result<SecretInfo> {
    let source = row.get::<Option<_>>("source")?.map(|Json(source)| source);
    Ok(SecretInfo {
        name: checked(row, "name")?,
        updated_at: time(row, "updated_at")?,
        hosts: json(row, "pins")?,
        source,
        failure: None,
    })
}

fn place(name: &ScopedName) -> String {
    format!("secrets/{}/{}", name.tenant, name.name)
}
