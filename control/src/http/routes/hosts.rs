//! Routes for the machines of a cluster.

use axum::Json;
use porthole_api::model::{
    Applied, Drained, JoinToken, Machine, MachineChange, Named, NewMachine, RemovalQuery,
};

use crate::error::{Error, Result};
use crate::http::extract::{Body, Call, NamedCall, Parameters};
use crate::http::responses::{Created, Reply, created};
use crate::ops::machines;

/// List the machines, whichever roles they run.
#[utoipa::path(get, path = "/v1/hosts", tag = "hosts", responses((status = 200, body = Vec<Machine>), Error))]
pub(crate) async fn list_hosts(call: Call) -> Reply<Vec<Machine>> {
    machines::list(&call.leader.hosts).await.map(Json)
}

/// Create a one-time join token, for a new machine or for a machine whose certificates have expired.
#[utoipa::path(post, path = "/v1/hosts", tag = "hosts", request_body = NewMachine, responses((status = 201, body = JoinToken), Error))]
pub(crate) async fn invite_host(call: Call, Body(new): Body<NewMachine>) -> Result<Created<JoinToken>> {
    machines::invite(&call.leader, new).await.map(created)
}

/// Change a machine's labels, or whether the machine is given new sandboxes.
#[utoipa::path(patch, path = "/v1/hosts/{name}", tag = "hosts", params(("name" = String, Path)),
    request_body = MachineChange, responses((status = 200, body = Machine), Error))]
pub(crate) async fn change_host(call: NamedCall, Body(change): Body<MachineChange>) -> Reply<Machine> {
    machines::change(&call.leader.hosts, call.name.name, change).await.map(Json)
}

/// Stop giving a host sandboxes, and move its sandboxes to other hosts, except `external` sandboxes. Responds when
/// every move has been tried.
#[utoipa::path(post, path = "/v1/hosts/{name}/drain", tag = "hosts", params(("name" = String, Path)),
    responses((status = 200, body = Drained), Error))]
pub(crate) async fn drain_host(call: NamedCall) -> Reply<Drained> {
    machines::drain(&call.leader, call.name.name).await.map(Json)
}

/// Remove a machine permanently, or withdraw its invitation. With `force`, the machine's sandboxes keep their ids,
/// URLs and tokens, and next start on another host with new disks. The machine must then be off, or be connected so
/// that it learns of its removal.
#[utoipa::path(delete, path = "/v1/hosts/{name}", tag = "hosts", params(("name" = String, Path), RemovalQuery),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn remove_host(
    call: NamedCall,
    Parameters(query): Parameters<RemovalQuery>,
) -> Result<Applied<Named>> {
    machines::remove(&call.leader.queue, call.name.name, query.force).await
}
