//! Routes that change a sandbox's state, leases and host, and list its events.

use std::sync::Arc;

use axum::Json;
use axum::response::Response;
use porthole_api::model::{
    Applied, Event, EventQuery, Move, Named, NewLease, Sandbox, Selected, Selection, StateChange,
};
use porthole_config::lifecycle::Lease;

use crate::error::{Error, Result};
use crate::http::extract::{Body, Call, Id, NamedCall, Parameters};
use crate::http::responses::{Reply, json_pages};
use crate::ops::sandboxes::lifecycle;
use crate::ops::{events, quarantine};

/// Pause, hibernate, resume, stop or start a sandbox. Responds when the sandbox is in that state. Safe to repeat.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/state", tag = "sandboxes", params(("name" = String, Path)),
    request_body = StateChange, responses((status = 200, body = Sandbox), Error))]
pub(crate) async fn set_state(call: NamedCall, Body(change): Body<StateChange>) -> Reply<Sandbox> {
    lifecycle::set_state(&call.leader, call.name, change).await.map(Json)
}

/// Take or renew a lease, and wake the sandbox if it sleeps.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/leases/{lease}", tag = "sandboxes",
    params(("name" = String, Path), ("lease" = String, Path)), request_body = NewLease,
    responses((status = 200, body = Lease), Error))]
pub(crate) async fn take_lease(call: NamedCall, Id(lease): Id, Body(new): Body<NewLease>) -> Reply<Lease> {
    lifecycle::take_lease(&call.leader, call.name, &lease, new).await.map(Json)
}

/// Release a lease. Safe to repeat.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/leases/{lease}", tag = "sandboxes",
    params(("name" = String, Path), ("lease" = String, Path)), responses((status = 200, body = Named), Error))]
pub(crate) async fn end_lease(call: NamedCall, Id(lease): Id) -> Reply<Named> {
    lifecycle::end_lease(&call.leader, call.name, &lease).await.map(Json)
}

/// Migrate a VM to another host, or assign an `external` sandbox to another host. Responds when the move is done. If
/// the move fails, the sandbox stays on its host.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/host", tag = "sandboxes", params(("name" = String, Path)),
    request_body = Move, responses((status = 200, body = Sandbox), Error))]
pub(crate) async fn move_sandbox(call: NamedCall, Body(to): Body<Move>) -> Reply<Sandbox> {
    lifecycle::move_to(&call.leader, call.name, to.host).await.map(Json)
}

/// Hibernate a VM, and move it to the archive. A later request wakes the VM on any host.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/archive", tag = "sandboxes", params(("name" = String, Path)),
    responses((status = 200, body = Sandbox), Error))]
pub(crate) async fn archive_sandbox(call: NamedCall) -> Reply<Sandbox> {
    lifecycle::archive(&call.leader, call.name).await.map(Json)
}

/// Block all traffic to and from the selected sandboxes. A sandbox in quarantine is never woken, and cannot be
/// stopped or deleted.
#[utoipa::path(post, path = "/v1/quarantine", tag = "sandboxes", request_body = Selection,
    responses((status = "2XX", body = Applied<Selected>), Error))]
pub(crate) async fn quarantine(call: Call, Body(selection): Body<Selection>) -> Result<Applied<Selected>> {
    quarantine::set(&call.leader.queue, call.tenant, selection, true).await
}

/// Release the selected sandboxes from quarantine.
#[utoipa::path(post, path = "/v1/release", tag = "sandboxes", request_body = Selection,
    responses((status = "2XX", body = Applied<Selected>), Error))]
pub(crate) async fn release(call: Call, Body(selection): Body<Selection>) -> Result<Applied<Selected>> {
    quarantine::set(&call.leader.queue, call.tenant, selection, false).await
}

/// Read or follow lifecycle events. The response has one event on each line, oldest first.
#[utoipa::path(get, path = "/v1/events", tag = "sandboxes", params(EventQuery),
    responses((status = 200, body = Event, content_type = "application/x-ndjson"), Error))]
pub(crate) async fn read_events(call: Call, Parameters(query): Parameters<EventQuery>) -> Result<Response> {
    Ok(json_pages(events::read(Arc::clone(&call.leader.queue), call.tenant, query).await?))
}
