//! Applies, reads and deletes egress policies, and sets the ceiling.

use std::collections::HashSet;
use std::sync::Arc;

use porthole_api::model::{Applied, Ceiling, Named, NewRules, Policy, PolicyFile, Revision, Rollback};
use porthole_config::document::Document;
use porthole_config::policy::Policy as Rules;
use porthole_config::{Name, ScopedName};
use porthole_wire::watch::GatewayChange;

use crate::auth::rights::Right;
use crate::error::{Error, Result};
use crate::local_addresses;
use crate::plugin_loader::PluginLoader;
use crate::store::{ApiKeyRow, RevisionRow, Tx};
use crate::write_queue::WriteQueue;

pub(crate) async fn apply(
    plugins: &PluginLoader,
    key: ApiKeyRow,
    tenant: Name,
    file: PolicyFile,
) -> Result<Applied<Policy>> {
    add_revision(plugins, key, tenant, document(file), None).await
}

pub(crate) async fn add_rules(
    plugins: &PluginLoader,
    key: ApiKeyRow,
    name: ScopedName,
    new: NewRules,
) -> Result<Applied<Policy>> {
    if !new.text.trim_start().starts_with("[[") {
        return Err(Error::Invalid("the text must begin with a table such as [[allow]]".into()));
    }
    let tenant = name.tenant.clone();
    let found = plugins.queue.read(move |tx| Ok((tx.revision(&name, None)?, tx.compiled_policy(&name).ok())));
    let ((current, Document { file, mut text }), compiled) = found.await?;
    if !compiled.is_some_and(|policy| policy.has_rules(&new.text)) {
        text = porthole_config::policy::with_rules(&text, &new.text);
    }
    add_revision(plugins, key, tenant, Document { file, text }, Some(current.revision)).await
}

pub(crate) async fn roll_back(
    plugins: &PluginLoader,
    key: ApiKeyRow,
    name: ScopedName,
    to: Rollback,
) -> Result<Applied<Policy>> {
    let tenant = name.tenant.clone();
    let earlier = plugins.queue.read(move |tx| match (to.revision, tx.revision(&name, None)?.0.revision) {
        (None, 1) => Err(Error::Conflict(format!("the policy `{}` has no earlier revision", name.name))),
        (wanted, current) => tx.revision(&name, wanted.or(Some(current - 1))),
    });
    add_revision(plugins, key, tenant, earlier.await?.1, None).await
}

pub(crate) async fn list(queue: &Arc<WriteQueue>, tenant: Name) -> Result<Vec<Policy>> {
    let list = move |tx: &Tx<'_>| tx.policies(Some(&tenant))?.iter().map(|name| describe(tx, name)).collect();
    queue.read(list).await
}

pub(crate) async fn get(queue: &Arc<WriteQueue>, name: ScopedName) -> Result<Policy> {
    queue.read(move |tx| describe(tx, &name)).await
}

pub(crate) async fn revisions(queue: &Arc<WriteQueue>, name: ScopedName) -> Result<Vec<Revision>> {
    Ok(queue.read(move |tx| tx.revisions(&name)).await?.into_iter().map(Revision::from).collect())
}

pub(crate) async fn revision(queue: &Arc<WriteQueue>, name: ScopedName, number: u32) -> Result<PolicyFile> {
    let (_, document) = queue.read(move |tx| tx.revision(&name, Some(number))).await?;
    Ok(PolicyFile { text: document.text, file: Some(document.file) })
}

pub(crate) async fn delete(queue: &Arc<WriteQueue>, name: ScopedName) -> Result<Applied<Named>> {
    // No sandbox uses the policy, so no gateway has it.
    let deleted = queue.apply(move |tx, _| tx.delete_policy(&name).map(|()| Named { name: name.name }));
    deleted.await
}

pub(crate) async fn ceiling(queue: &Arc<WriteQueue>) -> Result<Ceiling> {
    Ok(Ceiling { policy: queue.read(|tx| tx.ceiling()).await?.map(|ceiling| ceiling.name) })
}

pub(crate) async fn set_ceiling(
    queue: &Arc<WriteQueue>,
    tenant: Name,
    ceiling: Ceiling,
) -> Result<Applied<Ceiling>> {
    let set = queue.apply(move |tx, changes| {
        let name = ceiling.policy.clone().map(|name| ScopedName { tenant, name });
        tx.set_ceiling(name.as_ref())?;
        changes.gateway.push(GatewayChange::Ceiling(name));
        tx.loaded_sandboxes()?.iter().try_for_each(|row| changes.update_sandbox(tx, row))?;
        Ok(ceiling)
    });
    set.await
}

pub(crate) fn document(PolicyFile { text, file }: PolicyFile) -> Document {
    Document { file: porthole_wire::helper::printable(file.as_deref().unwrap_or("policy")), text }
}

/// Compiles a policy, and has each plugin validate its settings. The plugins run outside the write queue.
pub(crate) async fn validate(
    plugins: &PluginLoader,
    tenant: Name,
    document: Document,
) -> Result<(ScopedName, Rules)> {
    let scope = tenant.clone();
    let policy = plugins.queue.read(move |tx| tx.compile_policy(&scope, &document)).await?;
    policy.errors().next().map_or(Ok(()), Err)?;
    for injection in policy.injections() {
        let Some(setup) = injection.setup.clone() else { continue };
        let plugin = match plugins.load_stored(tenant.clone(), setup).await {
            Err(Error::Invalid(message)) => Err(message),
            plugin => Ok(plugin?),
        };
        porthole_plugin_host::validate_injection(&policy, injection, plugin).await?;
    }
    Ok((ScopedName { tenant, name: policy.name().clone() }, policy))
}

pub(crate) fn warnings(tx: &Tx<'_>, name: &ScopedName) -> Result<Vec<String>> {
    let policy = tx.compiled_policy(name)?;
    let mut warnings = policy.warnings();
    for injection in policy.injections() {
        for secret in &injection.secrets {
            let problem = match tx.secret_info(&name.sibling(secret))? {
                Some(stored) => {
                    injection.hosts.iter().find_map(|host| injection.pin_violation(host, &stored.hosts))
                }
                None => Some(format!(
                    "is not set, so these requests fail unless the sandbox binds it: porthole secret set {secret}"
                )),
            };
            let problem = problem.map(|problem| format!("the secret `{secret}` {problem}"));
            warnings.extend(problem.map(|problem| injection.location.diagnostic(problem)));
        }
    }
    // A service stands for several injections, which share its line.
    warnings.dedup();
    Ok(warnings.iter().map(ToString::to_string).collect())
}

/// `basis` is the revision that the document was derived from. If set, that revision must still be the current one.
async fn add_revision(
    plugins: &PluginLoader,
    key: ApiKeyRow,
    tenant: Name,
    document: Document,
    basis: Option<u32>,
) -> Result<Applied<Policy>> {
    let (name, policy) = validate(plugins, tenant, document).await?;
    let applied = plugins.queue.apply(move |tx, changes| {
        if basis.is_some() && basis != Some(tx.revision(&name, None)?.0.revision) {
            return Err(Error::Conflict("the policy has just been changed; try again".into()));
        }
        let (affected, permission) = put(tx, &key, &name, &policy)?;
        permission?;
        affected.iter().try_for_each(|name| tx.compiled_policy(name).map(drop))?;
        let governed = match tx.ceiling()? {
            Some(ceiling) if affected.contains(&ceiling) => tx.loaded_sandboxes()?,
            _ => {
                let rows = affected.iter().map(|name| tx.loaded_sandboxes_under(name));
                rows.collect::<Result<Vec<_>>>()?.concat()
            }
        };
        governed.iter().try_for_each(|row| changes.update_sandbox(tx, row))?;
        changes.policies = affected;
        describe(tx, &name)
    });
    applied.await
}

/// Stores a revision. Returns the policies that it changes, and whether `key` may make that change.
pub(crate) fn put(
    tx: &Tx<'_>,
    key: &ApiKeyRow,
    name: &ScopedName,
    policy: &Rules,
) -> Result<(Vec<ScopedName>, Result<()>)> {
    if Right::Operate.is_held_by(key) {
        return Ok((tx.put_policy(name, &policy.sources().document)?, Ok(())));
    }
    let approved = tx.valid_policies(&tx.policies(Some(&name.tenant))?);
    let affected = tx.put_policy(name, &policy.sources().document)?;
    let permission = match tx.ceiling()? {
        Some(ceiling) if affected.contains(&ceiling) => {
            Right::Operate.require(key, "a change of the ceiling")
        }
        _ => tx
            .valid_policies(&affected)
            .iter()
            .try_for_each(|policy| authorise_private_rules(key, policy, &approved)),
    };
    Ok((affected, permission))
}

/// Only the operator may add or widen a rule for private addresses. Any other key may reuse such a rule from an
/// `approved` policy of its tenant, in a policy that is at least as strict.
fn authorise_private_rules(key: &ApiKeyRow, policy: &Rules, approved: &[Arc<Rules>]) -> Result<()> {
    let own_addresses = local_addresses::all();
    let mut wanted = policy.private_rules(&own_addresses);
    for other in approved {
        if !wanted.is_empty() && policy.is_as_strict_as(other) {
            let rules = other.private_rules(&own_addresses);
            let known: HashSet<String> = rules.into_iter().map(|(_, rule)| rule).collect();
            wanted.retain(|(_, rule)| !known.contains(rule));
        }
    }
    let Some((location, _)) = wanted.first() else { return Ok(()) };
    let action = format!("{location}: adding or widening a rule for addresses that are not public");
    Right::Operate.require(key, &action)
}

fn describe(tx: &Tx<'_>, name: &ScopedName) -> Result<Policy> {
    let (revision, document) = tx.revision(name, None)?;
    let (mode, warnings) = (tx.compiled_policy(name)?.mode(), warnings(tx, name)?);
    Ok(Policy { name: name.name.clone(), mode, revision: revision.into(), text: document.text, warnings })
}

impl From<RevisionRow> for Revision {
    fn from(RevisionRow { revision, file, created_at }: RevisionRow) -> Self {
        Self { revision, file, created_at }
    }
}
