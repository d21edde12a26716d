//! Routes for the machines of a cluster.

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use porthole_api::model::{
    Applied, Drained, JoinToken, Machine, MachineChange, Named, NewMachine, RemovalQuery,
};

use crate::error::{Error, Result};
use crate::http::extract::{Body, Parameters, Shared, Subject};
use crate::http::responses::created;
use crate::ops::machines;

/// List the machines, whichever roles they run.
#[utoipa::path(get, path = "/v1/hosts", tag = "hosts", responses((status = 200, body = Vec<Machine>), Error))]
pub(crate) async fn list_hosts(State(leader): Shared) -> Result<Json<Vec<Machine>>> {
    machines::list(&leader.hosts).await.map(Json)
}

/// Create a one-time join token, for a new machine or for a machine whose certificates have expired.
#[utoipa::path(post, path = "/v1/hosts", tag = "hosts", request_body = NewMachine, responses((status = 201, body = JoinToken), Error))]
pub(crate) async fn invite_host(
    State(leader): Shared,
    Body(new): Body<NewMachine>,
) -> Result<(StatusCode, Json<JoinToken>)> {
    machines::invite(&leader.queue, leader.membership.as_deref(), new).await.map(created)
}

/// Change a machine's labels, or whether the machine is given new sandboxes.
#[utoipa::path(patch, path = "/v1/hosts/{name}", tag = "hosts", params(("name" = String, Path)),
    request_body = MachineChange, responses((status = 200, body = Machine), Error))]
pub(crate) async fn change_host(
    State(leader): Shared,
    Subject(name): Subject,
    Body(change): Body<MachineChange>,
) -> Result<Json<Machine>> {
    machines::change(&leader.hosts, name.name, change).await.map(Json)
}

/// Stop giving a host sandboxes, and move its sandboxes to other hosts, except `external` sandboxes. Responds when
/// every move has been tried.
#[utoipa::path(post, path = "/v1/hosts/{name}/drain", tag = "hosts", params(("name" = String, Path)),
    responses((status = 200, body = Drained), Error))]
pub(crate) async fn drain_host(State(leader): Shared, Subject(name): Subject) -> Result<Json<Drained>> {
    machines::drain(&leader.hosts, name.name).await.map(Json)
}

/// Remove a machine permanently, or withdraw its invitation. With `force`, the machine's sandboxes keep their ids,
/// URLs and tokens, and next start on another host with new disks. The machine must then be off, or be connected so
/// that it learns of its removal.
#[utoipa::path(delete, path = "/v1/hosts/{name}", tag = "hosts", params(("name" = String, Path), RemovalQuery),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn remove_host(
    State(leader): Shared,
    Subject(name): Subject,
    Parameters(query): Parameters<RemovalQuery>,
) -> Result<Applied<Named>> {
    machines::remove(&leader.queue, name.name, query.force).await
}
