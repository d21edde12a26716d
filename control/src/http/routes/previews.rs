//! Routes for a sandbox's preview tokens and ports.

use axum::Json;
use porthole_api::model::{
    Applied, DomainProof, Link, ListedPort, Named, NewToken, PortChange, Preview, Token,
};
use porthole_config::Port;
use porthole_config::preview::RecentRequest;

use crate::error::{Error, Result};
use crate::http::extract::{Body, Call, Id, NamedCall};
use crate::http::responses::{Created, Reply, created};
use crate::ops::{domain_proofs, previews};

/// Create a preview token, and a link that carries the token.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/tokens", tag = "previews", params(("name" = String, Path)),
    request_body = NewToken, responses((status = 201, body = Link), Error))]
pub(crate) async fn create_token(call: NamedCall, Body(new): Body<NewToken>) -> Result<Created<Link>> {
    previews::create_token(&call.leader, call.name, new).await.map(created)
}

/// List a sandbox's valid tokens.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/tokens", tag = "previews", params(("name" = String, Path)),
    responses((status = 200, body = Vec<Token>), Error))]
pub(crate) async fn list_tokens(call: NamedCall) -> Reply<Vec<Token>> {
    previews::tokens(&call.leader.queue, call.name).await.map(Json)
}

/// Revoke every token of a sandbox, and close the tokens' connections.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/tokens", tag = "previews", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn revoke_tokens(call: NamedCall) -> Result<Applied<Named>> {
    previews::revoke_tokens(&call.leader, call.name).await
}

/// Revoke one token, and close its connections.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/tokens/{id}", tag = "previews",
    params(("name" = String, Path), ("id" = String, Path)), responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn revoke_token(call: NamedCall, Id(id): Id) -> Result<Applied<Named>> {
    previews::revoke_token(&call.leader.queue, call.name, id).await
}

/// List the ports on which the guest listens, and the ports with settings other than the default. Does not wake the
/// sandbox: a sleeping guest is shown as it was when it fell asleep.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/ports", tag = "previews", params(("name" = String, Path)),
    responses((status = 200, body = Vec<ListedPort>), Error))]
pub(crate) async fn list_ports(call: NamedCall) -> Reply<Vec<ListedPort>> {
    previews::ports(&call.leader.hosts, &call.leader.settings().edge, call.name).await.map(Json)
}

/// Show a port's URL and settings.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/ports/{port}", tag = "previews",
    params(("name" = String, Path), ("port" = Port, Path)), responses((status = 200, body = Preview), Error))]
pub(crate) async fn get_port(call: NamedCall, Id(port): Id) -> Reply<Preview> {
    previews::port(&call.leader, call.name, &port).await.map(Json)
}

/// Change a port's preview settings.
#[utoipa::path(patch, path = "/v1/sandboxes/{name}/ports/{port}", tag = "previews",
    params(("name" = String, Path), ("port" = Port, Path)), request_body = PortChange,
    responses((status = "2XX", body = Applied<Preview>), Error))]
pub(crate) async fn change_port(
    call: NamedCall,
    Id(port): Id,
    Body(change): Body<PortChange>,
) -> Result<Applied<Preview>> {
    previews::change_port(&call.leader, &call.key, call.name, port.parse()?, change).await
}

/// List the last 200 requests to a sandbox's previews, oldest first. The edges keep them in memory.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/requests", tag = "previews", params(("name" = String, Path)),
    responses((status = 200, body = Vec<RecentRequest>), Error))]
pub(crate) async fn list_requests(call: NamedCall) -> Reply<Vec<RecentRequest>> {
    previews::requests(&call.leader, call.name).await.map(Json)
}

/// Get the DNS record that must exist before the tenant can add this custom domain.
#[utoipa::path(get, path = "/v1/domains/{domain}/proof", tag = "previews", params(("domain" = String, Path)),
    responses((status = 200, body = DomainProof), Error))]
pub(crate) async fn get_domain_proof(call: Call, Id(domain): Id) -> Reply<DomainProof> {
    domain_proofs::record_for(&call.leader, call.tenant, &domain.parse()?).await.map(Json)
}
