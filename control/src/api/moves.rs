//! Routes that take a sandbox to another host, or to the archive.

use axum::Json;
use axum::extract::State;
use porthole_api::model::{Move, Sandbox};
use porthole_config::lifecycle::Goal;
use porthole_wire::host::Request;

use super::Shared;
use super::extract::{Body, Subject};
use super::presentation::current;
use super::sandboxes::made;
use crate::error::{Error, Result};
use crate::migration::{self, Destination};
use crate::placement;

/// Carry a VM to another host, or bind an `external` sandbox to one. Answers when it is done; a move that fails leaves
/// it where it was.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/host", tag = "sandboxes", params(("name" = String, Path)),
    request_body = Move, responses((status = 200, body = Sandbox), Error))]
pub(super) async fn move_sandbox(
    State(service): Shared,
    Subject(name): Subject,
    Body(Move { host }): Body<Move>,
) -> Result<Json<Sandbox>> {
    migration::send(&service, made(&service, name.clone()).await?, Destination::Host(host)).await?;
    current(&service, name).await.map(Json)
}

/// Hibernate a VM, and put it in the archive. A request then wakes it on any host.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/archive", tag = "sandboxes", params(("name" = String, Path)),
    responses((status = 200, body = Sandbox), Error))]
pub(super) async fn archive_sandbox(State(service): Shared, Subject(name): Subject) -> Result<Json<Sandbox>> {
    let row = made(&service, name.clone()).await?;
    if row.host.is_some() && row.spec.driver.runs_vm() && !row.is_quarantined {
        placement::ask(&service, &row, Request::Reach(Goal::Hibernated)).await?;
    }
    migration::send(&service, row, Destination::Archive).await?;
    current(&service, name).await.map(Json)
}
