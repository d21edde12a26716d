//! Stored policies, ready to judge. A large one takes long to read, so they are kept between transactions,
//! and with them what else nearly every call reads.

use std::collections::HashMap;
use std::sync::Arc;

use porthole_api::model::Key;
use porthole_config::document::Document;
use porthole_config::policy::{Evaluator, Openings, Policy};
use porthole_config::{Name, ScopedName};

use super::{SandboxRow, Tx};
use crate::error::{Error, Result};

#[derive(Default)]
pub(super) struct Linked {
    policies: HashMap<ScopedName, Arc<Policy>>,
    /// By the sandbox's policy, and whether it is in quarantine.
    openings: HashMap<(Option<ScopedName>, bool), Arc<Openings>>,
    /// `None` until it has been read.
    pub(super) ceiling: Option<Option<ScopedName>>,
    /// The live ones that have been presented, by their digests.
    pub(super) api_keys: HashMap<Vec<u8>, Key>,
    /// Whether they rest on a change that has not been committed.
    pub(super) is_tentative: bool,
}

impl Tx<'_> {
    /// Joins a document to the tenant's policies that it includes.
    pub(crate) fn link(&self, tenant: &Name, document: &Document) -> Result<Policy> {
        let mut failure = None;
        let linked = Policy::compile(document, |name| {
            let found = self.find_revision(&ScopedName { tenant: tenant.clone(), name: name.clone() }, None);
            Some(found.map_err(|error| failure = Some(error)).ok()??.1)
        });
        failure.map_or(Ok(linked?), Err)
    }

    pub(crate) fn linked(&self, name: &ScopedName) -> Result<Arc<Policy>> {
        if let Some(policy) = self.linked.borrow().policies.get(name) {
            return Ok(Arc::clone(policy));
        }
        let policy = Arc::new(self.link(&name.tenant, &self.revision(name, None)?.1)?);
        self.linked.borrow_mut().policies.insert(name.clone(), Arc::clone(&policy));
        Ok(policy)
    }

    /// It need not be readable.
    pub(super) fn require_policy(&self, name: &ScopedName) -> Result<()> {
        let is_known = self.linked.borrow().policies.contains_key(name);
        if is_known { Ok(()) } else { self.revisions(name).map(drop) }
    }

    /// Where the policy or the ceiling cannot be read, it denies everything.
    pub(crate) fn evaluator(&self, policy: Option<&ScopedName>, is_quarantined: bool) -> Result<Evaluator> {
        let link = |name: Option<&ScopedName>| name.map(|name| self.linked(name)).transpose();
        match link(policy).and_then(|policy| Ok((policy, link(self.ceiling()?.as_ref())?))) {
            Ok((policy, ceiling)) => {
                Ok(Evaluator { policy, ceiling, is_quarantined, ..Evaluator::default() })
            }
            Err(Error::Invalid(_)) => Ok(Evaluator::default()),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn evaluator_of(&self, row: &SandboxRow) -> Result<Evaluator> {
        self.evaluator(row.policy_name().as_ref(), row.is_quarantined)
    }

    pub(crate) fn openings_of(&self, row: &SandboxRow) -> Result<Arc<Openings>> {
        let evaluator = self.evaluator_of(row)?;
        let mut linked = self.linked.borrow_mut();
        let openings = linked.openings.entry((row.policy_name(), row.is_quarantined));
        Ok(Arc::clone(openings.or_insert_with(|| Arc::new(evaluator.openings()))))
    }

    /// For when these policies, or the ceiling, have changed.
    pub(super) fn unlink(&self, policies: &[ScopedName]) {
        let mut linked = self.linked.borrow_mut();
        linked.policies.retain(|name, _| !policies.contains(name));
        linked.openings.clear();
        linked.ceiling = None;
        linked.is_tentative = true;
    }
}
