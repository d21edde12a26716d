//! Routes for secrets. Values go in and never come out.

use axum::Json;
use axum::extract::State;
use porthole_wire::watch::GatewayChange;

use super::Shared;
use super::extract::{Body, Subject, Tenant};
use crate::error::{Error, Result};
use crate::model::{Applied, Named, SecretInfo, SecretValue};

const MAX_SECRET_BYTES: usize = 64 * 1024;

/// List the names of secrets.
#[utoipa::path(get, path = "/v1/secrets", tag = "secrets", responses((status = 200, body = Vec<SecretInfo>), Error))]
pub(super) async fn list_secrets(
    State(service): Shared,
    Tenant(tenant): Tenant,
) -> Result<Json<Vec<SecretInfo>>> {
    service.transact(move |tx| tx.secrets(&tenant)).await.map(Json)
}

/// Create or replace a secret. The next request uses the new value.
#[utoipa::path(put, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = String, Path)),
    request_body = SecretValue, responses((status = "2XX", body = Applied<Named>), Error))]
pub(super) async fn set_secret(
    State(service): Shared,
    Subject(name): Subject,
    Body(SecretValue { value }): Body<SecretValue>,
) -> Result<Applied<Named>> {
    if !(1..=MAX_SECRET_BYTES).contains(&value.expose().len()) {
        return Err(Error::Invalid(format!(
            "a secret has 1 to {MAX_SECRET_BYTES} bytes, and this has {}",
            value.expose().len()
        )));
    }
    let set = service.change(move |tx, news| {
        tx.put_secret(&name, &value)?;
        news.gateway.push(GatewayChange::Secret { name: name.clone(), value });
        Ok(Named { name: name.name })
    });
    set.await
}

/// Delete a secret. Requests that need it fail from now on.
#[utoipa::path(delete, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(super) async fn delete_secret(State(service): Shared, Subject(name): Subject) -> Result<Applied<Named>> {
    let deleted = service.change(move |tx, news| {
        tx.delete_secret(&name)?;
        news.gateway.push(GatewayChange::SecretDeleted(name.clone()));
        Ok(Named { name: name.name })
    });
    deleted.await
}
