//! Routes for leases, which keep a sandbox in use while it shows no other sign of that.

use axum::Json;
use axum::extract::{Path, State};
use porthole_api::model::{Named, NewLease};
use porthole_config::Name;
use porthole_config::lifecycle::Lease;
use porthole_wire::host::Request;

use super::Shared;
use super::extract::{Body, Subject};
use super::sandboxes::made;
use crate::error::{Error, Result};
use crate::placement;

/// Take or renew a lease, waking the sandbox for it.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/leases/{lease}", tag = "sandboxes",
    params(("name" = String, Path), ("lease" = String, Path)), request_body = NewLease,
    responses((status = 200, body = Lease), Error))]
pub(super) async fn take_lease(
    State(service): Shared,
    Subject(sandbox): Subject,
    Path((_, name)): Path<(String, String)>,
    Body(new): Body<NewLease>,
) -> Result<Json<Lease>> {
    let (row, name) = (made(&service, sandbox).await?, name.parse::<Name>()?);
    let expires_at = Lease::expiry(new.ttl)?;
    placement::ask(&service, &row, Request::Lease { name: name.clone(), expires_at: Some(expires_at) })
        .await?;
    Ok(Json(Lease { name, by_guest: false, expires_at }))
}

/// Give a lease up. Repeating it is harmless.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/leases/{lease}", tag = "sandboxes",
    params(("name" = String, Path), ("lease" = String, Path)), responses((status = 200, body = Named), Error))]
pub(super) async fn end_lease(
    State(service): Shared,
    Subject(sandbox): Subject,
    Path((_, name)): Path<(String, String)>,
) -> Result<Json<Named>> {
    let (row, name) = (made(&service, sandbox).await?, name.parse::<Name>()?);
    if row.host.is_some() {
        placement::ask(&service, &row, Request::Lease { name: name.clone(), expires_at: None }).await?;
    }
    Ok(Json(Named { name }))
}
