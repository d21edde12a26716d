//! Routes for the keys of the edge's SSH server.

use axum::Json;
use porthole_api::model::{Applied, Named, NewSshKey, SshKey};

use crate::error::{Error, Result};
use crate::http::extract::{Body, Call, Id, NamedCall};
use crate::http::responses::Reply;
use crate::ops::ssh;

/// Show the SSH server's host key, for `known_hosts`.
#[utoipa::path(get, path = "/v1/ssh-host-key", tag = "ssh", responses((status = 200, body = SshKey), Error))]
pub(crate) async fn get_host_key(call: Call) -> Reply<SshKey> {
    ssh::host_key(&call.leader.queue).await.map(Json)
}

/// List the SSH keys that may log in to a sandbox.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/ssh-keys", tag = "ssh", params(("name" = String, Path)),
    responses((status = 200, body = Vec<SshKey>), Error))]
pub(crate) async fn list_keys(call: NamedCall) -> Reply<Vec<SshKey>> {
    ssh::keys(&call.leader.queue, call.name).await.map(Json)
}

/// Allow an SSH key to log in. The user name is the sandbox's name or id.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/ssh-keys", tag = "ssh", params(("name" = String, Path)),
    request_body = NewSshKey, responses((status = "2XX", body = Applied<SshKey>), Error))]
pub(crate) async fn add_key(call: NamedCall, Body(new): Body<NewSshKey>) -> Result<Applied<SshKey>> {
    ssh::add_key(&call.leader.queue, call.name, new).await
}

/// Remove an SSH key, and close its connections.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/ssh-keys/{fingerprint}", tag = "ssh",
    params(("name" = String, Path), ("fingerprint" = String, Path)), responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn remove_key(call: NamedCall, Id(fingerprint): Id) -> Result<Applied<Named>> {
    ssh::remove_key(&call.leader.queue, call.name, fingerprint).await
}
