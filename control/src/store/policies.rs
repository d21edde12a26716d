//! Policies, kept as they were written so that messages can name their lines.

use porthole_config::document::Document;
use porthole_config::{Name, ScopedName};
use rusqlite::Row;

use super::Tx;
use super::columns::{key, scoped_name};
use crate::error::{Error, Result};

impl Tx<'_> {
    pub(crate) fn put_policy(&self, name: &ScopedName, document: &Document) -> Result<()> {
        let sql = "INSERT INTO policies (tenant, name, file, text) VALUES (?1, ?2, ?3, ?4)
                   ON CONFLICT (tenant, name) DO UPDATE SET file = ?3, text = ?4";
        self.write(sql, (name.tenant.as_str(), name.name.as_str(), &document.file, &document.text)).map(drop)
    }

    pub(crate) fn policy(&self, name: &ScopedName) -> Result<Document> {
        let found = self.row("SELECT * FROM policies WHERE tenant = ? AND name = ?", key(name), read)?;
        found.map(|(_, document)| document).ok_or_else(|| Error::missing("policy", &name.name))
    }

    pub(crate) fn policies(&self, tenant: &Name) -> Result<Vec<(ScopedName, Document)>> {
        self.rows("SELECT * FROM policies WHERE tenant = ? ORDER BY name", [tenant.as_str()], read)
    }

    pub(crate) fn all_policies(&self) -> Result<Vec<(ScopedName, Document)>> {
        self.rows("SELECT * FROM policies", [], read)
    }

    pub(crate) fn delete_policy(&self, name: &ScopedName) -> Result<()> {
        if let Some(user) = self.sandboxes_under(name)?.first() {
            return Err(Error::Conflict(format!(
                "the sandbox `{}` is under the policy `{}`",
                user.name.name, name.name
            )));
        }
        let existed = self.write("DELETE FROM policies WHERE tenant = ? AND name = ?", key(name))?;
        existed.then_some(()).ok_or_else(|| Error::missing("policy", &name.name))
    }
}

fn read(row: &Row<'_>) -> Result<(ScopedName, Document)> {
    Ok((scoped_name(row)?, Document { file: row.get("file")?, text: row.get("text")? }))
}
