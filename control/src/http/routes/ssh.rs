//! Routes for the SSH gateway's keys.

use axum::Json;
use axum::extract::{Path, State};
use porthole_api::model::{Applied, Named, NewSshKey, SshKey};

use crate::error::{Error, Result};
use crate::http::extract::{Body, Shared, Subject};
use crate::ops::ssh;

/// Show the SSH gateway's host key, for `known_hosts`.
#[utoipa::path(get, path = "/v1/ssh-host-key", tag = "ssh", responses((status = 200, body = SshKey), Error))]
pub(crate) async fn get_host_key(State(leader): Shared) -> Result<Json<SshKey>> {
    ssh::host_key(&leader.queue).await.map(Json)
}

/// List the SSH keys that may log in to a sandbox.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/ssh-keys", tag = "ssh", params(("name" = String, Path)),
    responses((status = 200, body = Vec<SshKey>), Error))]
pub(crate) async fn list_keys(State(leader): Shared, Subject(name): Subject) -> Result<Json<Vec<SshKey>>> {
    ssh::keys(&leader.queue, name).await.map(Json)
}

/// Allow an SSH key to log in. The user name is the sandbox's name or id.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/ssh-keys", tag = "ssh", params(("name" = String, Path)),
    request_body = NewSshKey, responses((status = "2XX", body = Applied<SshKey>), Error))]
pub(crate) async fn add_key(
    State(leader): Shared,
    Subject(name): Subject,
    Body(new): Body<NewSshKey>,
) -> Result<Applied<SshKey>> {
    ssh::add_key(&leader.queue, name, new).await
}

/// Remove an SSH key, and close its connections.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/ssh-keys/{fingerprint}", tag = "ssh",
    params(("name" = String, Path), ("fingerprint" = String, Path)), responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn remove_key(
    State(leader): Shared,
    Subject(name): Subject,
    Path((_, fingerprint)): Path<(String, String)>,
) -> Result<Applied<Named>> {
    ssh::remove_key(&leader.queue, name, fingerprint).await
}
