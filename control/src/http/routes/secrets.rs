//! Routes for secrets. No route returns a secret's value.

use axum::Json;
use porthole_api::model::{Applied, Named, Reencrypted, SecretChange, SecretInfo};

use crate::error::{Error, Result};
use crate::http::extract::{Body, Call, NamedCall};
use crate::http::responses::Reply;
use crate::ops::secrets;

/// List secrets, without their values.
#[utoipa::path(get, path = "/v1/secrets", tag = "secrets", responses((status = 200, body = Vec<SecretInfo>), Error))]
pub(crate) async fn list_secrets(call: Call) -> Reply<Vec<SecretInfo>> {
    secrets::list(&call.leader.secret_sources, &call.key, call.tenant).await.map(Json)
}

/// Create, replace or pin a secret. The change applies to the next request. A source is read at once, and must give a
/// value.
#[utoipa::path(put, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = String, Path)),
    request_body = SecretChange, responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn set_secret(call: NamedCall, Body(change): Body<SecretChange>) -> Result<Applied<Named>> {
    secrets::set(&call.leader, &call.key, call.name, change).await
}

/// Delete a secret. Later requests that need the secret fail.
#[utoipa::path(delete, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn delete_secret(call: NamedCall) -> Result<Applied<Named>> {
    secrets::delete(&call.leader.queue, call.name).await
}

/// Rotate the master key, and encrypt every stored secret and key with the new master key.
#[utoipa::path(post, path = "/v1/master-key", tag = "secrets", responses((status = 200, body = Reencrypted), Error))]
pub(crate) async fn rotate_master_key(call: Call) -> Reply<Reencrypted> {
    secrets::rotate_master_key(&call.leader.queue, &call.leader.installation).await.map(Json)
}
