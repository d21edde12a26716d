//! Routes for the requests that wait for approval, and for grants. A call that names no tenant covers all tenants.

use axum::Json;
use axum::extract::Extension;
use axum::response::{IntoResponse, Response};
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use porthole_api::model::{
    Applied, Approval, ApprovalQuery, Approve, Decided, Grant, RuleQuery, SuggestedRule,
};
use porthole_config::ScopedName;

use crate::error::{Error, Result};
use crate::http::extract::{Body, Call, Id, Parameters};
use crate::http::responses::Reply;
use crate::ops::approvals::{decisions, grants, views};
use crate::ops::rule_suggestions;
use crate::store::AuditNote;

/// List the requests that wait for approval, oldest first.
#[utoipa::path(get, path = "/v1/approvals", tag = "approvals", params(ApprovalQuery),
    responses((status = 200, body = Vec<Approval>), Error))]
pub(crate) async fn list_approvals(
    call: Call,
    Parameters(query): Parameters<ApprovalQuery>,
) -> Json<Vec<Approval>> {
    Json(views::list(&call.leader, &call.key, call.scope.as_ref(), query))
}

/// Show one request that waits for approval.
#[utoipa::path(get, path = "/v1/approvals/{id}", tag = "approvals", params(("id" = String, Path)),
    responses((status = 200, body = Approval), Error))]
pub(crate) async fn get_approval(call: Call, Id(id): Id) -> Reply<Approval> {
    let held = call.leader.held_requests.get(call.scope.as_ref(), &id)?;
    Ok(Json(views::describe_for(&call.key, &held)))
}

/// Get the whole body of a waiting request, decompressed and with secrets masked.
#[utoipa::path(get, path = "/v1/approvals/{id}/body", tag = "approvals", params(("id" = String, Path)),
    responses((status = 200, body = String, content_type = "application/octet-stream"), Error))]
pub(crate) async fn read_approval_body(call: Call, Id(id): Id) -> Result<Response> {
    let held = call.leader.held_requests.get(call.scope.as_ref(), &id)?;
    let headers = [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, views::body(&call.leader, &held).await?).into_response())
}

/// Suggest the rule that would allow a waiting request.
#[utoipa::path(get, path = "/v1/approvals/{id}/rule", tag = "approvals", params(("id" = String, Path), RuleQuery),
    responses((status = 200, body = SuggestedRule), Error))]
pub(crate) async fn get_approval_rule(
    call: Call,
    Id(id): Id,
    Parameters(query): Parameters<RuleQuery>,
) -> Reply<SuggestedRule> {
    let held = call.leader.held_requests.get(call.scope.as_ref(), &id)?;
    rule_suggestions::for_held(&call.leader, call.key, &held, query.whole_host).await.map(Json)
}

/// Let a waiting request pass: once, for a while, or by adding a rule.
#[utoipa::path(post, path = "/v1/approvals/{id}/approve", tag = "approvals", params(("id" = String, Path)),
    request_body = Approve, responses((status = "2XX", body = Applied<Decided>), Error))]
pub(crate) async fn approve(call: Call, Id(id): Id, Body(how): Body<Approve>) -> Result<Response> {
    let held = call.leader.held_requests.get(call.scope.as_ref(), &id)?;
    decisions::approve(&call.leader, call.key, &held, how).await.map(audited)
}

/// Refuse a waiting request, and any identical requests that wait with it.
#[utoipa::path(post, path = "/v1/approvals/{id}/reject", tag = "approvals", params(("id" = String, Path)),
    responses((status = "2XX", body = Applied<Decided>), Error))]
pub(crate) async fn reject(call: Call, Id(id): Id) -> Result<Response> {
    let held = call.leader.held_requests.get(call.scope.as_ref(), &id)?;
    decisions::reject(&call.leader, call.key, &held).await.map(audited)
}

/// List what has been approved for a while.
#[utoipa::path(get, path = "/v1/grants", tag = "approvals", responses((status = 200, body = Vec<Grant>), Error))]
pub(crate) async fn list_grants(call: Call) -> Reply<Vec<Grant>> {
    grants::list(&call.leader.queue, call.scope).await.map(Json)
}

/// Revoke a grant, and close the connections that are open under it.
#[utoipa::path(delete, path = "/v1/grants/{id}", tag = "approvals", params(("id" = String, Path)),
    responses((status = "2XX", body = Applied<Decided>), Error))]
pub(crate) async fn revoke_grant(call: Call, Id(id): Id) -> Result<Response> {
    grants::revoke(&call.leader.queue, call.scope, id).await.map(audited)
}

fn audited(decided: Applied<Decided>) -> Response {
    let Decided { tenant, sandbox, summary, .. } = &decided.result;
    let note = AuditNote {
        sandbox: ScopedName { tenant: tenant.clone(), name: sandbox.clone() },
        detail: summary.clone(),
    };
    (Extension(note), decided).into_response()
}
