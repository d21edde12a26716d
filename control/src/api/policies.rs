//! Routes for egress policies, their revisions and the ceiling.

use std::collections::HashSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use porthole_api::model::{Applied, Ceiling, Key, Named, NewRules, Policy, PolicyFile, Revision, Rollback};
use porthole_config::document::Document;
use porthole_config::policy::Policy as Rules;
use porthole_config::{Name, ScopedName};
use porthole_wire::watch::GatewayChange;

use super::Shared;
use super::extract::{Body, Caller, Number, Subject, Tenant};
use super::rights::Right;
use crate::error::{Error, Result};
use crate::service::Service;
use crate::store::Tx;
use crate::views;

/// Create or replace a policy. Connections that it no longer allows are cut.
#[utoipa::path(post, path = "/v1/policies", tag = "policies", request_body = PolicyFile,
    responses((status = "2XX", body = Applied<Policy>), Error))]
pub(super) async fn apply_policy(
    State(service): Shared,
    caller: Caller,
    Tenant(tenant): Tenant,
    Body(file): Body<PolicyFile>,
) -> Result<Applied<Policy>> {
    apply(&service, caller.key, tenant, document(file), None).await
}

/// Add rules at the end of a policy, as a new revision.
#[utoipa::path(post, path = "/v1/policies/{name}/rules", tag = "policies", params(("name" = String, Path)),
    request_body = NewRules, responses((status = "2XX", body = Applied<Policy>), Error))]
pub(super) async fn add_rules(
    State(service): Shared,
    caller: Caller,
    Subject(name): Subject,
    Body(new): Body<NewRules>,
) -> Result<Applied<Policy>> {
    if !new.text.trim_start().starts_with("[[") {
        return Err(Error::Invalid("the text must begin with a table such as [[allow]]".into()));
    }
    let tenant = name.tenant.clone();
    let (current, Document { file, text }) = service.transact(move |tx| tx.revision(&name, None)).await?;
    let text = format!("{}\n\n{}\n", text.trim_end(), new.text.trim());
    apply(&service, caller.key, tenant, Document { file, text }, Some(current.revision)).await
}

/// Apply an earlier revision again, as a new one.
#[utoipa::path(post, path = "/v1/policies/{name}/rollback", tag = "policies", params(("name" = String, Path)),
    request_body = Rollback, responses((status = "2XX", body = Applied<Policy>), Error))]
pub(super) async fn roll_back(
    State(service): Shared,
    caller: Caller,
    Subject(name): Subject,
    Body(to): Body<Rollback>,
) -> Result<Applied<Policy>> {
    let tenant = name.tenant.clone();
    let earlier = service.transact(move |tx| match (to.revision, tx.revision(&name, None)?.0.revision) {
        (None, 1) => Err(Error::Conflict(format!("the policy `{}` has no earlier revision", name.name))),
        (wanted, current) => tx.revision(&name, wanted.or(Some(current - 1))),
    });
    apply(&service, caller.key, tenant, earlier.await?.1, None).await
}

/// List policies.
#[utoipa::path(get, path = "/v1/policies", tag = "policies", responses((status = 200, body = Vec<Policy>), Error))]
pub(super) async fn list_policies(
    State(service): Shared,
    Tenant(tenant): Tenant,
) -> Result<Json<Vec<Policy>>> {
    service
        .transact(move |tx| tx.policies(Some(&tenant))?.iter().map(|name| show(tx, name)).collect())
        .await
        .map(Json)
}

/// Show a policy as it was written.
#[utoipa::path(get, path = "/v1/policies/{name}", tag = "policies", params(("name" = String, Path)),
    responses((status = 200, body = Policy), Error))]
pub(super) async fn get_policy(State(service): Shared, Subject(name): Subject) -> Result<Json<Policy>> {
    service.transact(move |tx| show(tx, &name)).await.map(Json)
}

/// List the revisions of a policy that are kept.
#[utoipa::path(get, path = "/v1/policies/{name}/revisions", tag = "policies", params(("name" = String, Path)),
    responses((status = 200, body = Vec<Revision>), Error))]
pub(super) async fn list_revisions(
    State(service): Shared,
    Subject(name): Subject,
) -> Result<Json<Vec<Revision>>> {
    service.transact(move |tx| tx.revisions(&name)).await.map(Json)
}

/// Show one revision as it was written.
#[utoipa::path(get, path = "/v1/policies/{name}/revisions/{number}", tag = "policies",
    params(("name" = String, Path), ("number" = u32, Path)), responses((status = 200, body = PolicyFile), Error))]
pub(super) async fn get_revision(
    State(service): Shared,
    Subject(name): Subject,
    Number(number): Number<u32>,
) -> Result<Json<PolicyFile>> {
    let (_, document) = service.transact(move |tx| tx.revision(&name, Some(number))).await?;
    Ok(Json(PolicyFile { text: document.text, file: Some(document.file) }))
}

/// Delete a policy that nothing uses, with its revisions.
#[utoipa::path(delete, path = "/v1/policies/{name}", tag = "policies", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(super) async fn delete_policy(State(service): Shared, Subject(name): Subject) -> Result<Applied<Named>> {
    let deleted = service.change(move |tx, news| {
        tx.delete_policy(&name)?;
        news.gateway.push(GatewayChange::PolicyDeleted(name.clone()));
        Ok(Named { name: name.name })
    });
    deleted.await
}

/// Show the policy that every connection of every sandbox must also pass.
#[utoipa::path(get, path = "/v1/ceiling", tag = "policies", responses((status = 200, body = Ceiling), Error))]
pub(super) async fn get_ceiling(State(service): Shared) -> Result<Json<Ceiling>> {
    Ok(Json(Ceiling { policy: service.transact(|tx| tx.ceiling()).await?.map(|ceiling| ceiling.name) }))
}

/// Set or remove the ceiling. Connections that it forbids are cut.
#[utoipa::path(put, path = "/v1/ceiling", tag = "policies", request_body = Ceiling,
    responses((status = "2XX", body = Applied<Ceiling>), Error))]
pub(super) async fn set_ceiling(
    State(service): Shared,
    Tenant(tenant): Tenant,
    Body(ceiling): Body<Ceiling>,
) -> Result<Applied<Ceiling>> {
    let set = service.change(move |tx, news| {
        let name = ceiling.policy.clone().map(|name| ScopedName { tenant, name });
        tx.set_ceiling(name.as_ref())?;
        news.gateway.push(GatewayChange::Ceiling(name));
        tx.sandboxes_in_use()?.iter().try_for_each(|row| news.govern(tx, row))?;
        Ok(ceiling)
    });
    set.await
}

pub(super) fn document(PolicyFile { text, file }: PolicyFile) -> Document {
    Document { file: porthole_wire::helper::printable(file.as_deref().unwrap_or("policy")), text }
}

/// Reads a policy and checks its plugins' settings, which cannot be done while holding the store.
pub(super) async fn vet(
    service: &Arc<Service>,
    tenant: Name,
    document: Document,
) -> Result<(ScopedName, Rules)> {
    let scope = tenant.clone();
    let policy = service.transact(move |tx| tx.link(&scope, &document)).await?;
    policy.errors().next().map_or(Ok(()), Err)?;
    for injection in policy.injections() {
        let plugin = match service.plugin(tenant.clone(), injection.setup.clone()).await {
            Err(Error::Invalid(message)) => Err(message),
            plugin => Ok(plugin?),
        };
        porthole_plugin_host::validate_injection(&policy, injection, plugin).await?;
    }
    Ok((ScopedName { tenant, name: policy.name().clone() }, policy))
}

pub(super) fn warnings(tx: &Tx<'_>, name: &ScopedName) -> Result<Vec<String>> {
    let policy = tx.linked(name)?;
    let mut warnings = policy.warnings();
    for injection in policy.injections() {
        for secret in injection.setup.secrets.values() {
            let flaw = match tx.secret_info(&name.sibling(secret))? {
                Some(stored) => {
                    injection.hosts.iter().find_map(|host| injection.pin_violation(host, &stored.hosts))
                }
                None => Some(format!(
                    "is not set, so these requests fail unless the sandbox binds it: porthole secret set {secret}"
                )),
            };
            warnings.extend(
                flaw.map(|flaw| injection.location.diagnostic(format!("the secret `{secret}` {flaw}"))),
            );
        }
    }
    Ok(warnings.iter().map(ToString::to_string).collect())
}

/// `basis` is the revision that the document was made from, which must still be the current one.
async fn apply(
    service: &Arc<Service>,
    key: Key,
    tenant: Name,
    document: Document,
    basis: Option<u32>,
) -> Result<Applied<Policy>> {
    let (name, policy) = vet(service, tenant, document).await?;
    let applied = service.change(move |tx, news| {
        if basis.is_some() && basis != Some(tx.revision(&name, None)?.0.revision) {
            return Err(Error::Conflict("the policy has just been changed; try again".into()));
        }
        let approved = (!Right::Operate.is_held_by(&key))
            .then(|| tx.policies(Some(&name.tenant)).map(|all| linked(tx, &all)))
            .transpose()?;
        let affected = tx.put_policy(&name, &policy.sources().document)?;
        if let Some(approved) = approved {
            linked(tx, &affected).iter().try_for_each(|policy| check_reach(&key, policy, &approved))?;
        }
        news.gateway.extend(views::policies(tx, &affected)?);
        let governed = match tx.ceiling()? {
            Some(ceiling) if affected.contains(&ceiling) => {
                Right::Operate.require(&key, "a change of the ceiling")?;
                tx.sandboxes_in_use()?
            }
            _ => affected
                .iter()
                .map(|name| tx.sandboxes_in_use_under(name))
                .collect::<Result<Vec<_>>>()?
                .concat(),
        };
        governed.iter().try_for_each(|row| news.govern(tx, row))?;
        show(tx, &name)
    });
    applied.await
}

/// Those that can be read. The others let nothing through.
fn linked(tx: &Tx<'_>, names: &[ScopedName]) -> Vec<Arc<Rules>> {
    names.iter().filter_map(|name| tx.linked(name).ok()).collect()
}

/// Any key that may write a policy may use the private rules that its tenant has, within the bounds that they have.
fn check_reach(key: &Key, policy: &Rules, approved: &[Arc<Rules>]) -> Result<()> {
    let own = crate::addresses::own();
    let mut wanted = policy.private_rules(&own);
    for other in approved {
        if !wanted.is_empty() && policy.is_as_strict_as(other) {
            let known =
                HashSet::<String>::from_iter(other.private_rules(&own).into_iter().map(|(_, rule)| rule));
            wanted.retain(|(_, rule)| !known.contains(rule));
        }
    }
    wanted.first().map_or(Ok(()), |(place, _)| {
        Right::Operate
            .require(key, &format!("{place}: adding or widening a rule for addresses that are not public"))
    })
}

fn show(tx: &Tx<'_>, name: &ScopedName) -> Result<Policy> {
    let (revision, document) = tx.revision(name, None)?;
    let mode = tx.linked(name)?.mode();
    Ok(Policy { name: name.name.clone(), mode, revision, text: document.text, warnings: warnings(tx, name)? })
}
