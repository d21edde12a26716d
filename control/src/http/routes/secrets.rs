//! Routes for secrets. No route returns a secret's value.

use axum::Json;
use axum::extract::State;
use porthole_api::model::{Applied, Named, Reencrypted, SecretChange, SecretInfo};

use crate::error::{Error, Result};
use crate::http::extract::{Body, Shared, Subject, Tenant};
use crate::ops::secrets;
use crate::rights::Caller;

/// List secrets, without their values.
#[utoipa::path(get, path = "/v1/secrets", tag = "secrets", responses((status = 200, body = Vec<SecretInfo>), Error))]
pub(crate) async fn list_secrets(
    State(leader): Shared,
    caller: Caller,
    Tenant(tenant): Tenant,
) -> Result<Json<Vec<SecretInfo>>> {
    secrets::list(&leader.secret_sources, &caller.key, tenant).await.map(Json)
}

/// Create, replace or pin a secret. The change applies to the next request. A source is read at once, and must give a
/// value.
#[utoipa::path(put, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = String, Path)),
    request_body = SecretChange, responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn set_secret(
    State(leader): Shared,
    caller: Caller,
    Subject(name): Subject,
    Body(change): Body<SecretChange>,
) -> Result<Applied<Named>> {
    secrets::set(&leader.secret_sources, &leader.secret_locks, &caller.key, name, change).await
}

/// Delete a secret. Later requests that need the secret fail.
#[utoipa::path(delete, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn delete_secret(State(leader): Shared, Subject(name): Subject) -> Result<Applied<Named>> {
    secrets::delete(&leader.queue, name).await
}

/// Rotate the master key, and encrypt every stored secret and key with the new master key.
#[utoipa::path(post, path = "/v1/master-key", tag = "secrets", responses((status = 200, body = Reencrypted), Error))]
pub(crate) async fn rotate_master_key(State(leader): Shared) -> Result<Json<Reencrypted>> {
    secrets::rotate_master_key(&leader.queue, &leader.installation).await.map(Json)
}
