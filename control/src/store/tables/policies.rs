//! Policies, their revisions and the ceiling. A policy is stored as it was written, so that messages can name its
//! lines.

use std::sync::Arc;

use jiff::Timestamp;
use porthole_config::document::Document;
use porthole_config::policy::{Evaluator, Openings, Policy, preset};
use porthole_config::{Name, ScopedName};

use crate::error::{Error, Result};
use crate::store::rows::SandboxRow;
use crate::store::sql::row::Row;
use crate::store::transaction::Tx;

const MAX_REVISIONS: u32 = 100;

pub(crate) struct RevisionRow {
    pub(crate) revision: u32,
    pub(crate) file: String,
    pub(crate) created_at: Timestamp,
}

impl Tx<'_> {
    /// Adds a revision, unless the document is unchanged. Returns the policy, and the policies that include it.
    pub(crate) fn put_policy(&self, name: &ScopedName, document: &Document) -> Result<Vec<ScopedName>> {
        let mut affected = self.policies_including(name)?;
        affected.insert(0, name.clone());
        let latest = self.find_revision(name, None)?;
        if latest.as_ref().is_none_or(|(_, latest)| latest != document) {
            let revision = latest.map_or(1, |(latest, _)| latest.revision + 1);
            self.write("INSERT INTO policies (tenant, name) VALUES (?, ?) ON CONFLICT DO NOTHING", name)?;
            let sql = "INSERT INTO policy_revisions (tenant, name, revision, created_at, file, text) VALUES (?, ?, ?, ?, ?, ?)";
            self.write(sql, (name, revision, Timestamp::now().as_second(), &document.file, &document.text))?;
            let sql = "DELETE FROM policy_revisions WHERE tenant = ? AND name = ? AND revision <= ?";
            self.write(sql, (name, revision.saturating_sub(MAX_REVISIONS)))?;
            self.invalidate_policies(&affected);
        }
        Ok(affected)
    }

    /// The revision with this number, or else the current revision.
    pub(crate) fn revision(&self, name: &ScopedName, number: Option<u32>) -> Result<(RevisionRow, Document)> {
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
    ) -> Result<Option<(RevisionRow, Document)>> {
        let sql =
            "SELECT * FROM policy_revisions WHERE tenant = ?1 AND name = ?2 AND (revision = ?3 OR ?3 IS NULL)
                   ORDER BY revision DESC LIMIT 1";
        self.row(sql, (name, number), |row| {
            Ok((read_revision(row)?, Document { file: row.get("file")?, text: row.get("text")? }))
        })
    }

    pub(crate) fn revisions(&self, name: &ScopedName) -> Result<Vec<RevisionRow>> {
        let sql = "SELECT revision, created_at, file FROM policy_revisions WHERE tenant = ? AND name = ? ORDER BY revision";
        let revisions = self.rows(sql, name, read_revision)?;
        Some(revisions).filter(|revisions| !revisions.is_empty()).ok_or_else(|| missing(&name.name))
    }

    /// The policies of `tenant`, or of all tenants.
    pub(crate) fn policies(&self, tenant: Option<&Name>) -> Result<Vec<ScopedName>> {
        let sql = "SELECT * FROM policies WHERE (tenant = ?1 OR ?1 IS NULL) ORDER BY name";
        self.rows(sql, [tenant], |row| row.scoped_name())
    }

    pub(crate) fn delete_policy(&self, name: &ScopedName) -> Result<()> {
        self.revision(name, None)?;
        let conflict = |what: String| Err(Error::Conflict(format!("{what} the policy `{}`", name.name)));
        let sql = "SELECT name FROM sandboxes WHERE tenant = ? AND policy = ? LIMIT 1";
        if let Some(sandbox) = self.row(sql, name, |row| row.get::<String>("name"))? {
            return conflict(format!("the sandbox `{sandbox}` is under"));
        } else if let Some(user) = self.policies_including(name)?.first() {
            return conflict(format!("the policy `{}` includes", user.name));
        } else if self.ceiling()?.as_ref() == Some(name) {
            return conflict("the ceiling is".into());
        }
        self.invalidate_policies(std::slice::from_ref(name));
        self.write("DELETE FROM policies WHERE tenant = ? AND name = ?", name)
    }

    pub(crate) fn ceiling(&self) -> Result<Option<ScopedName>> {
        if let Some(known) = &self.cache.borrow().ceiling {
            return Ok(known.clone());
        }
        let ceiling = self.row("SELECT * FROM ceiling", (), |row| row.scoped_name())?;
        Ok(self.cache.borrow_mut().ceiling.insert(ceiling).clone())
    }

    pub(crate) fn set_ceiling(&self, policy: Option<&ScopedName>) -> Result<()> {
        self.write("DELETE FROM ceiling", ())?;
        if let Some(policy) = policy {
            self.compiled_policy(policy)?;
            self.write("INSERT INTO ceiling (tenant, name) VALUES (?, ?)", policy)?;
        }
        self.invalidate_policies(&[]);
        Ok(())
    }

    /// Compiles a document, and resolves its includes among the tenant's policies.
    pub(crate) fn compile_policy(&self, tenant: &Name, document: &Document) -> Result<Policy> {
        let mut failure = None;
        let policy = Policy::compile(document, |name| {
            let found = self.find_revision(&ScopedName { tenant: tenant.clone(), name: name.clone() }, None);
            Some(found.map_err(|error| failure = Some(error)).ok()??.1)
        });
        failure.map_or(Ok(policy?), Err)
    }

    /// The current revision of a policy, compiled.
    pub(crate) fn compiled_policy(&self, name: &ScopedName) -> Result<Arc<Policy>> {
        if let Some(policy) = self.cache.borrow().policies.get(name) {
            return Ok(Arc::clone(policy));
        }
        let policy = Arc::new(self.compile_policy(&name.tenant, &self.revision(name, None)?.1)?);
        self.cache.borrow_mut().policies.insert(name.clone(), Arc::clone(&policy));
        Ok(policy)
    }

    /// Compiles these policies, and skips the policies that do not compile, which allow nothing.
    pub(crate) fn valid_policies(&self, names: &[ScopedName]) -> Vec<Arc<Policy>> {
        names.iter().filter_map(|name| self.compiled_policy(name).ok()).collect()
    }

    /// Fails unless the policy exists. The policy need not be valid.
    pub(super) fn require_policy(&self, name: &ScopedName) -> Result<()> {
        let is_known = self.cache.borrow().policies.contains_key(name);
        if is_known { Ok(()) } else { self.revisions(name).map(drop) }
    }

    /// If the policy or the ceiling is not valid, the evaluator denies everything.
    pub(crate) fn evaluator(&self, policy: Option<&ScopedName>, is_quarantined: bool) -> Result<Evaluator> {
        let link = |name: Option<&ScopedName>| name.map(|name| self.compiled_policy(name)).transpose();
        match link(policy).and_then(|policy| Ok((policy, link(self.ceiling()?.as_ref())?))) {
            Ok((policy, ceiling)) => {
                Ok(Evaluator { policy, ceiling, is_quarantined, ..Evaluator::default() })
            }
            Err(Error::Invalid(error)) => {
                tracing::error!(%error, "a stored policy cannot be read; its sandboxes reach nothing");
                Ok(Evaluator::default())
            }
            Err(error) => Err(error),
        }
    }

    pub(crate) fn evaluator_of(&self, row: &SandboxRow) -> Result<Evaluator> {
        let evaluator = self.evaluator(row.policy_name().as_ref(), row.is_quarantined)?;
        Ok(Evaluator { restriction: row.settings.restriction.clone(), ..evaluator })
    }

    pub(crate) fn openings_of(&self, row: &SandboxRow) -> Result<Arc<Openings>> {
        let evaluator = self.evaluator_of(row)?;
        let mut cache = self.cache.borrow_mut();
        let openings = cache.openings.entry((row.policy_name(), row.is_quarantined));
        Ok(Arc::clone(openings.or_insert_with(|| Arc::new(evaluator.openings()))))
    }

    /// Drops these policies, and the ceiling, from the cache.
    pub(super) fn invalidate_policies(&self, policies: &[ScopedName]) {
        let mut cache = self.cache.borrow_mut();
        cache.policies.retain(|name, _| !policies.contains(name));
        cache.openings.clear();
        cache.ceiling = None;
        cache.has_uncommitted_changes = true;
    }

    fn policies_including(&self, name: &ScopedName) -> Result<Vec<ScopedName>> {
        let includes = |other: &ScopedName| {
            other != name && self.compiled_policy(other).is_ok_and(|policy| policy.includes(&name.name))
        };
        Ok(self.policies(Some(&name.tenant))?.into_iter().filter(includes).collect())
    }
}

fn read_revision(row: &Row<'_>) -> Result<RevisionRow> {
    let created_at = row.time("created_at")?;
    Ok(RevisionRow { revision: row.get("revision")?, file: row.get("file")?, created_at })
}

fn missing(name: &Name) -> Error {
    match preset(name) {
        Some(_) => Error::NotFound(format!(
            "`{name}` is a preset, not a policy: apply a policy that says include = [\"{name}\"]"
        )),
        None => Error::missing("policy", name),
    }
}
