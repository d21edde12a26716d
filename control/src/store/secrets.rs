//! Secrets, sealed at rest.

use jiff::Timestamp;
use porthole_config::{Name, ScopedName, Secret};

use super::Tx;
use super::columns::{checked, key, scoped_name, time};
use crate::error::{Error, Result};
use crate::model::SecretInfo;

impl Tx<'_> {
    pub(crate) fn put_secret(&self, name: &ScopedName, value: &Secret) -> Result<()> {
        let row = (
            name.tenant.as_str(),
            name.name.as_str(),
            self.key.seal(&place(name), value)?,
            Timestamp::now().as_second(),
        );
        self.write(
            "INSERT OR REPLACE INTO secrets (tenant, name, sealed_value, updated_at) VALUES (?, ?, ?, ?)",
            row,
        )
        .map(drop)
    }

    pub(crate) fn delete_secret(&self, name: &ScopedName) -> Result<()> {
        let existed = self.write("DELETE FROM secrets WHERE tenant = ? AND name = ?", key(name))?;
        existed.then_some(()).ok_or_else(|| Error::missing("secret", &name.name))
    }

    pub(crate) fn secrets(&self, tenant: &Name) -> Result<Vec<SecretInfo>> {
        self.rows(
            "SELECT name, updated_at FROM secrets WHERE tenant = ? ORDER BY name",
            [tenant.as_str()],
            |row| Ok(SecretInfo { name: checked(row, "name")?, updated_at: time(row, "updated_at")? }),
        )
    }

    /// With their values, for the gateway alone.
    pub(crate) fn all_secrets(&self) -> Result<Vec<(ScopedName, Secret)>> {
        self.rows("SELECT * FROM secrets", [], |row| {
            let name = scoped_name(row)?;
            let value = self.key.open(&place(&name), row.get("sealed_value")?)?;
            Ok((name, value))
        })
    }
}

fn place(name: &ScopedName) -> String {
    format!("secrets/{}/{}", name.tenant, name.name)
}
