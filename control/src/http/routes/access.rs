//! Routes for API keys, tenants and the audit log.

use axum::Json;
use porthole_api::model::{
    Applied, AuditEntry, AuditQuery, IssuedKey, Key, Named, NewKey, QuotaChange, TenantUsage,
};
use porthole_config::quota::Quota;

use crate::error::{Error, Result};
use crate::http::extract::{Body, Call, Id, NamedCall, Parameters};
use crate::http::responses::{Created, Reply, created};
use crate::ops::{api_keys, tenants};

/// Show the API key that makes this call.
#[utoipa::path(get, path = "/v1/key", tag = "access", responses((status = 200, body = Key), Error))]
pub(crate) async fn get_own_key(call: Call) -> Json<Key> {
    Json(call.key.into())
}

/// List the API keys that have not been revoked.
#[utoipa::path(get, path = "/v1/keys", tag = "access", responses((status = 200, body = Vec<Key>), Error))]
pub(crate) async fn list_api_keys(call: Call) -> Reply<Vec<Key>> {
    api_keys::list(&call.leader.queue, call.scope).await.map(Json)
}

/// Create an API key.
#[utoipa::path(post, path = "/v1/keys", tag = "access", request_body = NewKey,
    responses((status = 201, body = IssuedKey), Error))]
pub(crate) async fn create_api_key(call: Call, Body(new): Body<NewKey>) -> Result<Created<IssuedKey>> {
    api_keys::create(&call.leader.queue, call.key, call.scope, new).await.map(created)
}

/// Revoke an API key by its id or name, and close the key's open streams.
#[utoipa::path(delete, path = "/v1/keys/{id}", tag = "access", params(("id" = String, Path)),
    responses((status = "2XX", body = Applied<Key>), Error))]
pub(crate) async fn revoke_api_key(call: Call, Id(id): Id) -> Result<Applied<Key>> {
    api_keys::revoke(&call.leader, call.scope, id).await
}

/// List tenants with their usage. A key that is confined to a tenant sees only that tenant.
#[utoipa::path(get, path = "/v1/tenants", tag = "access", responses((status = 200, body = Vec<TenantUsage>), Error))]
pub(crate) async fn list_tenants(call: Call) -> Reply<Vec<TenantUsage>> {
    tenants::list(&call.leader.collector, call.key.tenant).await.map(Json)
}

/// Change a tenant's quota, and create the tenant if it is new. What the tenant already has stays.
#[utoipa::path(patch, path = "/v1/tenants/{name}/quota", tag = "access", params(("name" = String, Path)),
    request_body = QuotaChange, responses((status = 200, body = Quota), Error))]
pub(crate) async fn change_quota(call: NamedCall, Body(change): Body<QuotaChange>) -> Reply<Quota> {
    tenants::change_quota(&call.leader.queue, call.name.name, change).await.map(Json)
}

/// Delete a tenant with its keys, sandboxes, snapshots, images, policies, plugins, secrets, events and egress log.
#[utoipa::path(delete, path = "/v1/tenants/{name}", tag = "access", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn delete_tenant(call: NamedCall) -> Result<Applied<Named>> {
    tenants::delete(&call.leader, call.name.name).await
}

/// List the changes of the last 90 days, newest first, with the key that made each change.
#[utoipa::path(get, path = "/v1/audit", tag = "access", params(AuditQuery),
    responses((status = 200, body = Vec<AuditEntry>), Error))]
pub(crate) async fn read_audit(
    call: Call,
    Parameters(query): Parameters<AuditQuery>,
) -> Reply<Vec<AuditEntry>> {
    api_keys::audit(&call.leader.queue, call.scope, query).await.map(Json)
}
