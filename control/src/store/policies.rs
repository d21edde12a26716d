//! Policies and their revisions, kept as they were written so that messages can name their lines.

use jiff::Timestamp;
use porthole_api::model::Revision;
use porthole_config::document::Document;
use porthole_config::policy::preset;
use porthole_config::{Name, ScopedName};

use super::Tx;
use super::columns::{key, scoped_name, time};
use super::database::Row;
use crate::error::{Error, Result};

const REVISIONS_KEPT: u32 = 100;

impl Tx<'_> {
    /// Adds a revision, unless nothing has changed. Returns the policies that this has a part in.
    pub(crate) fn put_policy(&self, name: &ScopedName, document: &Document) -> Result<Vec<ScopedName>> {
        let mut affected = self.policies_including(name)?;
        affected.insert(0, name.clone());
        let latest = self.find_revision(name, None)?;
        if latest.as_ref().is_none_or(|(_, latest)| latest != document) {
            let ([tenant, own], revision) = (key(name), latest.map_or(1, |(latest, _)| latest.revision + 1));
            self.write(
                "INSERT INTO policies (tenant, name) VALUES (?, ?) ON CONFLICT DO NOTHING",
                key(name),
            )?;
            self.write(
                "INSERT INTO policy_revisions (tenant, name, revision, created_at, file, text) VALUES (?, ?, ?, ?, ?, ?)",
                (tenant, own, revision, Timestamp::now().as_second(), &document.file, &document.text),
            )?;
            self.write(
                "DELETE FROM policy_revisions WHERE tenant = ? AND name = ? AND revision <= ?",
                (tenant, own, revision.saturating_sub(REVISIONS_KEPT)),
            )?;
            self.unlink(&affected);
        }
        Ok(affected)
    }

    /// The one in force, unless another is named.
    pub(crate) fn revision(&self, name: &ScopedName, number: Option<u32>) -> Result<(Revision, Document)> {
        self.find_revision(name, number)?.ok_or_else(|| match number {
            Some(number) => {
                Error::NotFound(format!("no revision {number} of a policy named `{}` is kept", name.name))
            }
            None => missing(&name.name),
        })
    }

    pub(super) fn find_revision(
        &self,
        name: &ScopedName,
        number: Option<u32>,
    ) -> Result<Option<(Revision, Document)>> {
        let sql =
            "SELECT * FROM policy_revisions WHERE tenant = ?1 AND name = ?2 AND (revision = ?3 OR ?3 IS NULL)
                   ORDER BY revision DESC LIMIT 1";
        self.row(sql, (name.tenant.as_str(), name.name.as_str(), number), |row| {
            Ok((read_revision(row)?, Document { file: row.get("file")?, text: row.get("text")? }))
        })
    }

    pub(crate) fn revisions(&self, name: &ScopedName) -> Result<Vec<Revision>> {
        let sql = "SELECT revision, created_at, file FROM policy_revisions WHERE tenant = ? AND name = ? ORDER BY revision";
        let revisions = self.rows(sql, key(name), read_revision)?;
        Some(revisions).filter(|revisions| !revisions.is_empty()).ok_or_else(|| missing(&name.name))
    }

    /// Of every tenant, unless one is named.
    pub(crate) fn policies(&self, tenant: Option<&Name>) -> Result<Vec<ScopedName>> {
        let sql = "SELECT * FROM policies WHERE (tenant = ?1 OR ?1 IS NULL) ORDER BY name";
        self.rows(sql, [tenant.map(Name::as_str)], |row| Ok(scoped_name(row)?))
    }

    pub(crate) fn delete_policy(&self, name: &ScopedName) -> Result<()> {
        self.revision(name, None)?;
        let conflict = |what: String| Err(Error::Conflict(format!("{what} the policy `{}`", name.name)));
        if let Some(user) = self.any_sandbox_under(name)? {
            return conflict(format!("the sandbox `{}` is under", user.name.name));
        } else if let Some(user) = self.policies_including(name)?.first() {
            return conflict(format!("the policy `{}` includes", user.name));
        } else if self.ceiling()?.as_ref() == Some(name) {
            return conflict("the ceiling is".into());
        }
        self.unlink(std::slice::from_ref(name));
        self.write("DELETE FROM policies WHERE tenant = ? AND name = ?", key(name)).map(drop)
    }

    pub(crate) fn ceiling(&self) -> Result<Option<ScopedName>> {
        if let Some(known) = &self.linked.borrow().ceiling {
            return Ok(known.clone());
        }
        let ceiling = self.row("SELECT * FROM ceiling", (), |row| Ok(scoped_name(row)?))?;
        Ok(self.linked.borrow_mut().ceiling.insert(ceiling).clone())
    }

    pub(crate) fn set_ceiling(&self, policy: Option<&ScopedName>) -> Result<()> {
        self.write("DELETE FROM ceiling", ())?;
        if let Some(policy) = policy {
            self.linked(policy)?;
            self.write("INSERT INTO ceiling (tenant, name) VALUES (?, ?)", key(policy))?;
        }
        self.unlink(&[]);
        Ok(())
    }

    fn policies_including(&self, name: &ScopedName) -> Result<Vec<ScopedName>> {
        let includes = |other: &ScopedName| {
            other != name && self.linked(other).is_ok_and(|policy| policy.includes(&name.name))
        };
        Ok(self.policies(Some(&name.tenant))?.into_iter().filter(includes).collect())
    }
}

fn read_revision(row: &Row<'_>) -> Result<Revision> {
    Ok(Revision {
        revision: row.get("revision")?,
        file: row.get("file")?,
        created_at: time(row, "created_at")?,
    })
}

fn missing(name: &Name) -> Error {
    match preset(name) {
        Some(_) => Error::NotFound(format!(
            "`{name}` is a preset and no policy: apply a policy that says include = [\"{name}\"]"
        )),
        None => Error::missing("policy", name),
    }
}
