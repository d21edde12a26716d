//! Routes for egress policies.

use axum::Json;
use axum::extract::State;
use porthole_config::ScopedName;
use porthole_config::document::Document;
use porthole_config::policy::Policy as Evaluator;
use porthole_wire::watch::GatewayChange;

use super::Shared;
use super::extract::{Body, Subject, Tenant};
use crate::error::{Error, Result};
use crate::model::{Applied, Named, Policy, PolicyFile};
use crate::store::Tx;
use crate::vet_policy;

/// Create or replace a policy. Connections that it no longer allows are cut.
#[utoipa::path(post, path = "/v1/policies", tag = "policies", request_body = PolicyFile,
    responses((status = "2XX", body = Applied<Policy>), Error))]
pub(super) async fn apply_policy(
    State(service): Shared,
    Tenant(tenant): Tenant,
    Body(file): Body<PolicyFile>,
) -> Result<Applied<Policy>> {
    let document = Document {
        file: porthole_guest::printable(file.file.as_deref().unwrap_or("policy")),
        text: file.text,
    };
    let policy = vet_policy(&document, &service.plugins).await?;
    let name = ScopedName { tenant, name: policy.name().clone() };
    let applied = service.change(move |tx, news| {
        tx.put_policy(&name, &document)?;
        news.gateway.push(GatewayChange::Policy { name: name.clone(), document: document.clone() });
        for row in tx.sandboxes_under(&name)? {
            news.govern(&row, Some(&policy));
        }
        show(tx, name, document)
    });
    applied.await
}

/// List policies.
#[utoipa::path(get, path = "/v1/policies", tag = "policies", responses((status = 200, body = Vec<Policy>), Error))]
pub(super) async fn list_policies(
    State(service): Shared,
    Tenant(tenant): Tenant,
) -> Result<Json<Vec<Policy>>> {
    let listed = service.transact(move |tx| {
        tx.policies(&tenant)?.into_iter().map(|(name, document)| show(tx, name, document)).collect()
    });
    listed.await.map(Json)
}

/// Show a policy as it was written.
#[utoipa::path(get, path = "/v1/policies/{name}", tag = "policies", params(("name" = String, Path)),
    responses((status = 200, body = Policy), Error))]
pub(super) async fn get_policy(State(service): Shared, Subject(name): Subject) -> Result<Json<Policy>> {
    service.transact(move |tx| show(tx, name.clone(), tx.policy(&name)?)).await.map(Json)
}

/// Delete a policy that no sandbox is under.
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

fn show(tx: &Tx<'_>, name: ScopedName, document: Document) -> Result<Policy> {
    let stored = tx.secrets(&name.tenant)?;
    let mut warnings = Vec::new();
    for (line, injection) in Evaluator::parse(&document)?.injections() {
        for secret in
            injection.secrets.values().filter(|secret| !stored.iter().any(|stored| stored.name == **secret))
        {
            let message = format!(
                "the secret `{secret}` is not set, so these requests fail: porthole secret set {secret}"
            );
            warnings.push(document.fault(line, &message).to_string());
        }
    }
    Ok(Policy { name: name.name, file: document.file, text: document.text, warnings })
}
