//! Secrets, whose values are encrypted at rest.

use jiff::Timestamp;
use porthole_config::secret_source::Source;
use porthole_config::{HostPattern, Name, ScopedName, Secret};
use porthole_wire::plugins::StoredSecret;

use crate::error::{Error, Result};
use crate::random;
use crate::store::sql::row::{Json, Row};
use crate::store::transaction::Tx;

/// A secret without its value.
pub(crate) struct SecretRow {
    pub(crate) name: Name,
    pub(crate) updated_at: Timestamp,
    pub(crate) hosts: Vec<HostPattern>,
    pub(crate) source: Option<Source>,
}

impl Tx<'_> {
    /// Sets a secret's value and source. The secret's pins stay.
    pub(crate) fn put_secret(
        &self,
        name: &ScopedName,
        value: &Secret,
        source: Option<&Source>,
    ) -> Result<()> {
        let sql = "INSERT INTO secrets (tenant, name, sealed_value, updated_at, generation, source, pins) VALUES (?1, ?2, ?3, ?4, ?5, ?6, '[]')
                   ON CONFLICT (tenant, name) DO UPDATE SET sealed_value = ?3, updated_at = ?4, generation = ?5, source = ?6";
        let encrypted = self.key.encrypt(&context(name), value)?;
        let generation = i64::from_ne_bytes(random::bytes());
        let values = (name, encrypted, Timestamp::now().as_second(), generation, source.map(Json));
        self.write_cached(sql, values).map(drop)
    }

    pub(crate) fn pin_secret(&self, name: &ScopedName, hosts: &[HostPattern]) -> Result<()> {
        let sql = "UPDATE secrets SET pins = ? WHERE tenant = ? AND name = ?";
        let exists = self.write_cached(sql, (Json(hosts), name))?;
        exists.then_some(()).ok_or_else(|| Error::missing("secret", &name.name))
    }

    /// Stores the value that a plugin has rotated a secret to, unless the secret has been set again meanwhile.
    pub(crate) fn rotate_secret(&self, secret: &StoredSecret) -> Result<()> {
        let StoredSecret { name, value, generation, .. } = secret;
        let sql = "UPDATE secrets SET sealed_value = ?, updated_at = ? WHERE tenant = ? AND name = ? AND generation = ?";
        let encrypted = self.key.encrypt(&context(name), value)?;
        self.write_cached(sql, (encrypted, Timestamp::now().as_second(), name, *generation)).map(drop)
    }

    pub(crate) fn delete_secret(&self, name: &ScopedName) -> Result<()> {
        let existed = self.write_cached("DELETE FROM secrets WHERE tenant = ? AND name = ?", name)?;
        existed.then_some(()).ok_or_else(|| Error::missing("secret", &name.name))
    }

    pub(crate) fn secrets(&self, tenant: &Name) -> Result<Vec<SecretRow>> {
        self.rows("SELECT * FROM secrets WHERE tenant = ? ORDER BY name", [tenant], read)
    }

    pub(crate) fn secret_info(&self, name: &ScopedName) -> Result<Option<SecretRow>> {
        self.row("SELECT * FROM secrets WHERE tenant = ? AND name = ?", name, read)
    }

    pub(crate) fn secrets_with_sources(&self) -> Result<Vec<ScopedName>> {
        self.rows("SELECT tenant, name FROM secrets WHERE source IS NOT NULL", (), |row| row.scoped_name())
    }

    /// A secret with its decrypted value, for a role that runs plugins.
    pub(crate) fn secret(&self, name: &ScopedName) -> Result<Option<StoredSecret>> {
        if let Some(secret) = self.state.creation_cache.borrow().secret(name) {
            return Ok(Some(secret));
        }
        let sql = "SELECT * FROM secrets WHERE tenant = ? AND name = ?";
        let found = self.row(sql, name, |row| self.read_with_value(row))?;
        Ok(found.inspect(|secret| self.state.creation_cache.borrow_mut().insert_secret(secret)))
    }

    fn read_with_value(&self, row: &Row<'_>) -> Result<StoredSecret> {
        let (name, SecretRow { hosts, source, .. }) = (row.scoped_name()?, read(row)?);
        let value = self.key.decrypt(&context(&name), row.get("sealed_value")?)?;
        let generation = row.get("generation")?;
        Ok(StoredSecret { name, value, generation, pins: hosts, has_source: source.is_some() })
    }
}

fn read(row: &Row<'_>) -> Result<SecretRow> {
    let (hosts, source) = (row.json("pins")?, row.optional_json("source")?);
    Ok(SecretRow { name: row.parsed("name")?, updated_at: row.time("updated_at")?, hosts, source })
}

fn context(name: &ScopedName) -> String {
    format!("secrets/{}/{}", name.tenant, name.name)
}
