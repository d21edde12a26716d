//! Routes for egress policies, their revisions and the ceiling.

use axum::Json;
use porthole_api::model::{
    Applied, Ceiling, DryRun, ExplainRequest, Explanation, Learned, Named, NewDryRun, NewRules, Policy,
    PolicyFile, Revision, Rollback,
};

use crate::error::{Error, Result};
use crate::http::extract::{Body, Call, Id, NamedCall};
use crate::http::responses::Reply;
use crate::ops::{policies, policy_analysis};

/// Create or replace a policy. Connections that the policy no longer allows are closed.
#[utoipa::path(post, path = "/v1/policies", tag = "policies", request_body = PolicyFile,
    responses((status = "2XX", body = Applied<Policy>), Error))]
pub(crate) async fn apply_policy(call: Call, Body(file): Body<PolicyFile>) -> Result<Applied<Policy>> {
    policies::apply(&call.leader.plugins, call.key, call.tenant, file).await
}

/// Append rules to a policy, as a new revision. Changes nothing if the policy has all these rules.
#[utoipa::path(post, path = "/v1/policies/{name}/rules", tag = "policies", params(("name" = String, Path)),
    request_body = NewRules, responses((status = "2XX", body = Applied<Policy>), Error))]
pub(crate) async fn add_rules(call: NamedCall, Body(new): Body<NewRules>) -> Result<Applied<Policy>> {
    policies::add_rules(&call.leader.plugins, call.key, call.name, new).await
}

/// Apply an earlier revision again, as a new revision.
#[utoipa::path(post, path = "/v1/policies/{name}/rollback", tag = "policies", params(("name" = String, Path)),
    request_body = Rollback, responses((status = "2XX", body = Applied<Policy>), Error))]
pub(crate) async fn roll_back(call: NamedCall, Body(to): Body<Rollback>) -> Result<Applied<Policy>> {
    policies::roll_back(&call.leader.plugins, call.key, call.name, to).await
}

/// List policies.
#[utoipa::path(get, path = "/v1/policies", tag = "policies", responses((status = 200, body = Vec<Policy>), Error))]
pub(crate) async fn list_policies(call: Call) -> Reply<Vec<Policy>> {
    policies::list(&call.leader.queue, call.tenant).await.map(Json)
}

/// Show a policy as it was written.
#[utoipa::path(get, path = "/v1/policies/{name}", tag = "policies", params(("name" = String, Path)),
    responses((status = 200, body = Policy), Error))]
pub(crate) async fn get_policy(call: NamedCall) -> Reply<Policy> {
    policies::get(&call.leader.queue, call.name).await.map(Json)
}

/// List the retained revisions of a policy.
#[utoipa::path(get, path = "/v1/policies/{name}/revisions", tag = "policies", params(("name" = String, Path)),
    responses((status = 200, body = Vec<Revision>), Error))]
pub(crate) async fn list_revisions(call: NamedCall) -> Reply<Vec<Revision>> {
    policies::revisions(&call.leader.queue, call.name).await.map(Json)
}

/// Show one revision as it was written.
#[utoipa::path(get, path = "/v1/policies/{name}/revisions/{number}", tag = "policies",
    params(("name" = String, Path), ("number" = u32, Path)), responses((status = 200, body = PolicyFile), Error))]
pub(crate) async fn get_revision(call: NamedCall, Id(number): Id<u32>) -> Reply<PolicyFile> {
    policies::revision(&call.leader.queue, call.name, number).await.map(Json)
}

/// Delete an unused policy, with its revisions.
#[utoipa::path(delete, path = "/v1/policies/{name}", tag = "policies", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn delete_policy(call: NamedCall) -> Result<Applied<Named>> {
    policies::delete(&call.leader.queue, call.name).await
}

/// Show the ceiling: the policy that all traffic of all sandboxes must also pass.
#[utoipa::path(get, path = "/v1/ceiling", tag = "policies", responses((status = 200, body = Ceiling), Error))]
pub(crate) async fn get_ceiling(call: Call) -> Reply<Ceiling> {
    policies::ceiling(&call.leader.queue).await.map(Json)
}

/// Set or remove the ceiling. Connections that the ceiling forbids are closed.
#[utoipa::path(put, path = "/v1/ceiling", tag = "policies", request_body = Ceiling,
    responses((status = "2XX", body = Applied<Ceiling>), Error))]
pub(crate) async fn set_ceiling(call: Call, Body(ceiling): Body<Ceiling>) -> Result<Applied<Ceiling>> {
    policies::set_ceiling(&call.leader.queue, call.tenant, ceiling).await
}

/// Explain the verdict that a sandbox's request would get, and which rule decides. The host name is resolved, but no
/// request is sent.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/explain", tag = "policies", params(("name" = String, Path)),
    request_body = ExplainRequest, responses((status = 200, body = Explanation), Error))]
pub(crate) async fn explain(call: NamedCall, Body(question): Body<ExplainRequest>) -> Reply<Explanation> {
    policy_analysis::explain(&call.leader, call.name, question).await.map(Json)
}

/// Generate a policy that allows what a sandbox has tried to reach.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/learned-policy", tag = "policies", params(("name" = String, Path)),
    responses((status = 200, body = Learned), Error))]
pub(crate) async fn learn(call: NamedCall) -> Reply<Learned> {
    policy_analysis::learn(&call.leader.collector, call.name).await.map(Json)
}

/// List the recorded traffic that passed, and that a new version of a policy would deny. Changes nothing.
#[utoipa::path(post, path = "/v1/policy-dry-runs", tag = "policies", request_body = NewDryRun,
    responses((status = 200, body = DryRun), Error))]
pub(crate) async fn dry_run(call: Call, Body(new): Body<NewDryRun>) -> Reply<DryRun> {
    policy_analysis::dry_run(&call.leader, call.key, call.tenant, new).await.map(Json)
}
