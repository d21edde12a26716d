//! Routes for a sandbox's preview tokens and ports.

use axum::Json;
use axum::extract::{Path, State};
use http::StatusCode;
use porthole_api::model::{Applied, Link, ListedPort, Named, NewToken, PortChange, Preview, Token};
use porthole_config::Port;

use crate::error::{Error, Result};
use crate::http::extract::{Body, Shared, Subject};
use crate::http::responses::created;
use crate::leader::Leader;
use crate::ops::previews;
use crate::rights::Caller;

/// Create a preview token, and a link that carries the token.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/tokens", tag = "previews", params(("name" = String, Path)),
    request_body = NewToken, responses((status = 201, body = Link), Error))]
pub(crate) async fn create_token(
    State(leader): Shared,
    Subject(name): Subject,
    Body(new): Body<NewToken>,
) -> Result<(StatusCode, Json<Link>)> {
    previews::create_token(&leader.queue, &leader.installation.settings.edge, name, new).await.map(created)
}

/// List a sandbox's valid tokens.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/tokens", tag = "previews", params(("name" = String, Path)),
    responses((status = 200, body = Vec<Token>), Error))]
pub(crate) async fn list_tokens(State(leader): Shared, Subject(name): Subject) -> Result<Json<Vec<Token>>> {
    previews::tokens(&leader.queue, name).await.map(Json)
}

/// Revoke every token of a sandbox, and close the tokens' connections.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/tokens", tag = "previews", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn revoke_tokens(State(leader): Shared, Subject(name): Subject) -> Result<Applied<Named>> {
    previews::revoke_tokens(&leader.queue, &leader.installation.settings.edge, name).await
}

/// Revoke one token, and close its connections.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/tokens/{id}", tag = "previews",
    params(("name" = String, Path), ("id" = String, Path)), responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn revoke_token(
    State(leader): Shared,
    Subject(name): Subject,
    Path((_, id)): Path<(String, String)>,
) -> Result<Applied<Named>> {
    previews::revoke_token(&leader.queue, name, id).await
}

/// List the ports on which the guest listens, and the ports with settings other than the default. Does not wake the
/// sandbox: a sleeping guest is shown as it was when it fell asleep.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/ports", tag = "previews", params(("name" = String, Path)),
    responses((status = 200, body = Vec<ListedPort>), Error))]
pub(crate) async fn list_ports(
    State(leader): Shared,
    Subject(name): Subject,
) -> Result<Json<Vec<ListedPort>>> {
    previews::ports(&leader.hosts, &leader.installation.settings.edge, name).await.map(Json)
}

/// Show a port's URL and settings.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/ports/{port}", tag = "previews",
    params(("name" = String, Path), ("port" = Port, Path)), responses((status = 200, body = Preview), Error))]
pub(crate) async fn get_port(
    State(leader): Shared,
    Subject(name): Subject,
    Path((_, port)): Path<(String, String)>,
) -> Result<Json<Preview>> {
    previews::port(&leader.queue, &leader.installation.settings.edge, name, &port).await.map(Json)
}

/// Change a port's preview settings.
#[utoipa::path(patch, path = "/v1/sandboxes/{name}/ports/{port}", tag = "previews",
    params(("name" = String, Path), ("port" = Port, Path)), request_body = PortChange,
    responses((status = "2XX", body = Applied<Preview>), Error))]
pub(crate) async fn change_port(
    State(leader): Shared,
    caller: Caller,
    Subject(name): Subject,
    Path((_, port)): Path<(String, String)>,
    Body(change): Body<PortChange>,
) -> Result<Applied<Preview>> {
    let Leader { plugins, renewals, installation, .. } = &*leader;
    previews::change_port(
        plugins,
        renewals,
        &installation.settings.edge,
        &caller.key,
        name,
        port.parse()?,
        change,
    )
    .await
}
