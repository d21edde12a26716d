//! Routes for egress policies, their revisions and the ceiling.

use axum::Json;
use axum::extract::State;
use porthole_api::model::{
    Applied, Ceiling, DryRun, ExplainRequest, Explanation, Learned, Named, NewDryRun, NewRules, Policy,
    PolicyFile, Revision, Rollback,
};

use crate::error::{Error, Result};
use crate::http::extract::{Body, Number, Shared, Subject, Tenant};
use crate::ops::{policies, policy_analysis};
use crate::rights::Caller;

/// Create or replace a policy. Connections that the policy no longer allows are closed.
#[utoipa::path(post, path = "/v1/policies", tag = "policies", request_body = PolicyFile,
    responses((status = "2XX", body = Applied<Policy>), Error))]
pub(crate) async fn apply_policy(
    State(leader): Shared,
    caller: Caller,
    Tenant(tenant): Tenant,
    Body(file): Body<PolicyFile>,
) -> Result<Applied<Policy>> {
    policies::apply(&leader.plugins, caller.key, tenant, file).await
}

/// Append rules to a policy, as a new revision.
#[utoipa::path(post, path = "/v1/policies/{name}/rules", tag = "policies", params(("name" = String, Path)),
    request_body = NewRules, responses((status = "2XX", body = Applied<Policy>), Error))]
pub(crate) async fn add_rules(
    State(leader): Shared,
    caller: Caller,
    Subject(name): Subject,
    Body(new): Body<NewRules>,
) -> Result<Applied<Policy>> {
    policies::add_rules(&leader.plugins, caller.key, name, new).await
}

/// Apply an earlier revision again, as a new revision.
#[utoipa::path(post, path = "/v1/policies/{name}/rollback", tag = "policies", params(("name" = String, Path)),
    request_body = Rollback, responses((status = "2XX", body = Applied<Policy>), Error))]
pub(crate) async fn roll_back(
    State(leader): Shared,
    caller: Caller,
    Subject(name): Subject,
    Body(to): Body<Rollback>,
) -> Result<Applied<Policy>> {
    policies::roll_back(&leader.plugins, caller.key, name, to).await
}

/// List policies.
#[utoipa::path(get, path = "/v1/policies", tag = "policies", responses((status = 200, body = Vec<Policy>), Error))]
pub(crate) async fn list_policies(
    State(leader): Shared,
    Tenant(tenant): Tenant,
) -> Result<Json<Vec<Policy>>> {
    policies::list(&leader.queue, tenant).await.map(Json)
}

/// Show a policy as it was written.
#[utoipa::path(get, path = "/v1/policies/{name}", tag = "policies", params(("name" = String, Path)),
    responses((status = 200, body = Policy), Error))]
pub(crate) async fn get_policy(State(leader): Shared, Subject(name): Subject) -> Result<Json<Policy>> {
    policies::get(&leader.queue, name).await.map(Json)
}

/// List the retained revisions of a policy.
#[utoipa::path(get, path = "/v1/policies/{name}/revisions", tag = "policies", params(("name" = String, Path)),
    responses((status = 200, body = Vec<Revision>), Error))]
pub(crate) async fn list_revisions(
    State(leader): Shared,
    Subject(name): Subject,
) -> Result<Json<Vec<Revision>>> {
    policies::revisions(&leader.queue, name).await.map(Json)
}

/// Show one revision as it was written.
#[utoipa::path(get, path = "/v1/policies/{name}/revisions/{number}", tag = "policies",
    params(("name" = String, Path), ("number" = u32, Path)), responses((status = 200, body = PolicyFile), Error))]
pub(crate) async fn get_revision(
    State(leader): Shared,
    Subject(name): Subject,
    Number(number): Number<u32>,
) -> Result<Json<PolicyFile>> {
    policies::revision(&leader.queue, name, number).await.map(Json)
}

/// Delete an unused policy, with its revisions.
#[utoipa::path(delete, path = "/v1/policies/{name}", tag = "policies", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn delete_policy(State(leader): Shared, Subject(name): Subject) -> Result<Applied<Named>> {
    policies::delete(&leader.queue, name).await
}

/// Show the ceiling: the policy that all traffic of all sandboxes must also pass.
#[utoipa::path(get, path = "/v1/ceiling", tag = "policies", responses((status = 200, body = Ceiling), Error))]
pub(crate) async fn get_ceiling(State(leader): Shared) -> Result<Json<Ceiling>> {
    policies::ceiling(&leader.queue).await.map(Json)
}

/// Set or remove the ceiling. Connections that the ceiling forbids are closed.
#[utoipa::path(put, path = "/v1/ceiling", tag = "policies", request_body = Ceiling,
    responses((status = "2XX", body = Applied<Ceiling>), Error))]
pub(crate) async fn set_ceiling(
    State(leader): Shared,
    Tenant(tenant): Tenant,
    Body(ceiling): Body<Ceiling>,
) -> Result<Applied<Ceiling>> {
    policies::set_ceiling(&leader.queue, tenant, ceiling).await
}

/// Explain the verdict that a sandbox's request would get, and which rule decides. The host name is resolved, but no
/// request is sent.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/explain", tag = "policies", params(("name" = String, Path)),
    request_body = ExplainRequest, responses((status = 200, body = Explanation), Error))]
pub(crate) async fn explain(
    State(leader): Shared,
    Subject(name): Subject,
    Body(question): Body<ExplainRequest>,
) -> Result<Json<Explanation>> {
    policy_analysis::explain(&leader.hosts, &leader.resolver, &leader.installation.settings, name, question)
        .await
        .map(Json)
}

/// Generate a policy that allows what a sandbox has tried to reach.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/learned-policy", tag = "policies", params(("name" = String, Path)),
    responses((status = 200, body = Learned), Error))]
pub(crate) async fn learn(State(leader): Shared, Subject(name): Subject) -> Result<Json<Learned>> {
    policy_analysis::learn(&leader.collector, name).await.map(Json)
}

/// List the recorded traffic that passed, and that a new version of a policy would deny. Changes nothing.
#[utoipa::path(post, path = "/v1/policy-dry-runs", tag = "policies", request_body = NewDryRun,
    responses((status = 200, body = DryRun), Error))]
pub(crate) async fn dry_run(
    State(leader): Shared,
    Tenant(tenant): Tenant,
    Body(new): Body<NewDryRun>,
) -> Result<Json<DryRun>> {
    policy_analysis::dry_run(&leader.plugins, &leader.collector, &leader.installation.settings, tenant, new)
        .await
        .map(Json)
}
