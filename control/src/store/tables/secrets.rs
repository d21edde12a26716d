//! Secrets, whose values are encrypted at rest.

use jiff::Timestamp;
use porthole_config::secret_source::Source;
use porthole_config::{HostPattern, Name, ScopedName, Secret};
use porthole_wire::plugins::StoredSecret;

use crate::random;
use crate::store::error::{Error, Result};
use crate::store::sql::row::{Json, Row, json, name_columns, parsed, scoped_name, time};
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
        let ([tenant, secret_name], encrypted) =
            (name_columns(name), self.key.encrypt(&context(name), value)?);
        let generation = i64::from_ne_bytes(random::bytes());
        self.write_cached(
            sql,
            (tenant, secret_name, encrypted, Timestamp::now().as_second(), generation, source.map(Json)),
        )
        .map(drop)
    }

    pub(crate) fn pin_secret(&self, name: &ScopedName, hosts: &[HostPattern]) -> Result<()> {
        let [tenant, secret_name] = name_columns(name);
        let exists = self.write_cached(
            "UPDATE secrets SET pins = ? WHERE tenant = ? AND name = ?",
            (Json(hosts), tenant, secret_name),
        )?;
        exists.then_some(()).ok_or_else(|| Error::missing("secret", &name.name))
    }

    /// Stores the value that a plugin has rotated a secret to, unless the secret has been set again meanwhile.
    pub(crate) fn rotate_secret(
        &self,
        StoredSecret { name, value, generation, .. }: &StoredSecret,
    ) -> Result<()> {
        let sql = "UPDATE secrets SET sealed_value = ?, updated_at = ? WHERE tenant = ? AND name = ? AND generation = ?";
        let ([tenant, secret_name], encrypted) =
            (name_columns(name), self.key.encrypt(&context(name), value)?);
        self.write_cached(sql, (encrypted, Timestamp::now().as_second(), tenant, secret_name, *generation))
            .map(drop)
    }

    pub(crate) fn delete_secret(&self, name: &ScopedName) -> Result<()> {
        let existed =
            self.write_cached("DELETE FROM secrets WHERE tenant = ? AND name = ?", name_columns(name))?;
        existed.then_some(()).ok_or_else(|| Error::missing("secret", &name.name))
    }

    pub(crate) fn secrets(&self, tenant: &Name) -> Result<Vec<SecretRow>> {
        self.rows("SELECT * FROM secrets WHERE tenant = ? ORDER BY name", [tenant.as_str()], read)
    }

    pub(crate) fn secret_info(&self, name: &ScopedName) -> Result<Option<SecretRow>> {
        self.row("SELECT * FROM secrets WHERE tenant = ? AND name = ?", name_columns(name), read)
    }

    pub(crate) fn secrets_with_sources(&self) -> Result<Vec<ScopedName>> {
        self.rows("SELECT tenant, name FROM secrets WHERE source IS NOT NULL", (), |row| {
            Ok(scoped_name(row)?)
        })
    }

    /// A secret with its decrypted value, for a role that runs plugins.
    pub(crate) fn secret(&self, name: &ScopedName) -> Result<Option<StoredSecret>> {
        if let Some(secret) = self.state.creation_cache.borrow().secret(name) {
            return Ok(Some(secret));
        }
        let sql = "SELECT * FROM secrets WHERE tenant = ? AND name = ?";
        let found = self.row(sql, name_columns(name), |row| self.read_with_value(row))?;
        Ok(found.inspect(|secret| self.state.creation_cache.borrow_mut().insert_secret(secret)))
    }

    fn read_with_value(&self, row: &Row<'_>) -> Result<StoredSecret> {
        let (name, SecretRow { hosts, source, .. }) = (scoped_name(row)?, read(row)?);
        let value = self.key.decrypt(&context(&name), row.get("sealed_value")?)?;
        Ok(StoredSecret {
            name,
            value,
            generation: row.get("generation")?,
            pins: hosts,
            has_source: source.is_some(),
        })
    }
}

fn read(row: &Row<'_>) -> Result<SecretRow> {
    let source = row.get::<Option<_>>("source")?.map(|Json(source)| source);
    Ok(SecretRow {
        name: parsed(row, "name")?,
        updated_at: time(row, "updated_at")?,
        hosts: json(row, "pins")?,
        source,
    })
}

fn context(name: &ScopedName) -> String {
    format!("secrets/{}/{}", name.tenant, name.name)
}
