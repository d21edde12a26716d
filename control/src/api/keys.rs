//! Routes for API keys, tenants and the audit.

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use porthole_api::model::{Applied, AuditEntry, AuditQuery, IssuedKey, Key, NewKey, TenantUsage};

use super::Shared;
use super::extract::{Body, Caller, Id, Parameters};
use super::rights::Right;
use crate::error::{Error, Result};
use crate::first_key;
use crate::log::catch_up;
use crate::store::{FIRST_KEY, new_api_key};

const PAGE_OF_AUDIT: u32 = 100;
const MAX_PAGE_OF_AUDIT: u32 = 1000;

/// Show the key that is calling.
#[utoipa::path(get, path = "/v1/key", tag = "access", responses((status = 200, body = Key), Error))]
pub(super) async fn get_own_key(caller: Caller) -> Json<Key> {
    Json(caller.key)
}

/// List the keys that have not been revoked.
#[utoipa::path(get, path = "/v1/keys", tag = "access", responses((status = 200, body = Vec<Key>), Error))]
pub(super) async fn list_api_keys(State(service): Shared, caller: Caller) -> Result<Json<Vec<Key>>> {
    service.transact(move |tx| tx.api_keys(caller.tenant.as_ref())).await.map(Json)
}

/// Make a key.
#[utoipa::path(post, path = "/v1/keys", tag = "access", request_body = NewKey,
    responses((status = 201, body = IssuedKey), Error))]
pub(super) async fn create_api_key(
    State(service): Shared,
    caller: Caller,
    Body(new): Body<NewKey>,
) -> Result<(StatusCode, Json<IssuedKey>)> {
    let issued = IssuedKey {
        about: crate::store::new_key(new.name, new.role, new.tenant.or(caller.tenant)),
        key: new_api_key(),
    };
    if issued.about.tenant != caller.key.tenant {
        Right::Operate.require(&caller.key, "a key for another tenant")?;
    }
    let added = service.transact(move |tx| tx.add_api_key(&issued.about, &issued.key).map(|()| issued));
    Ok((StatusCode::CREATED, Json(added.await?)))
}

/// Revoke a key, by its id or its name, and end the streams that it has open.
#[utoipa::path(delete, path = "/v1/keys/{id}", tag = "access", params(("id" = String, Path)),
    responses((status = "2XX", body = Applied<Key>), Error))]
pub(super) async fn revoke_api_key(
    State(service): Shared,
    caller: Caller,
    Id(id): Id,
) -> Result<Applied<Key>> {
    let is_cluster = service.is_cluster();
    let revoked = service.change(move |tx, news| {
        let mut keys = tx.api_keys(caller.tenant.as_ref())?;
        keys.retain(|key| key.id == id || key.name.as_str() == id);
        match &keys[..] {
            [] => Err(Error::NotFound("there is no key with that id or name".into())),
            [key] if key.id == FIRST_KEY && is_cluster => Ok(key.clone()),
            [key] if key.id == FIRST_KEY => Err(Error::Conflict(
                "this key is the file control/api-key in the state folder: delete that, and reload".into(),
            )),
            [key] => {
                tx.revoke_api_key(&key.id)?;
                news.api_keys = Some(tx.api_key_fingerprints()?);
                Ok(key.clone())
            }
            _ => Err(Error::Conflict("keys of several tenants have that name: give its id".into())),
        }
    });
    let mut revoked = revoked.await?;
    if revoked.result.id == FIRST_KEY {
        revoked.unconfirmed = first_key::replace(&service).await?;
    }
    Ok(revoked)
}

/// List tenants, with what each uses. A key that is confined sees its own.
#[utoipa::path(get, path = "/v1/tenants", tag = "access", responses((status = 200, body = Vec<TenantUsage>), Error))]
pub(super) async fn list_tenants(State(service): Shared, caller: Caller) -> Result<Json<Vec<TenantUsage>>> {
    catch_up(&service).await;
    let mut traffic = service.log.read(|log| log.traffic_of_tenants()).await?;
    let usage = service.transact(move |tx| {
        let tenants = caller.key.tenant.map_or_else(|| tx.tenants(), |own| Ok(vec![own]))?;
        let usage = |name| {
            let sandboxes = tx.census(Some(&name))?.values().sum();
            Ok(TenantUsage { sandboxes, traffic: traffic.remove(&name).unwrap_or_default(), name })
        };
        tenants.into_iter().map(usage).collect()
    });
    usage.await.map(Json)
}

/// List the changes of the last 90 days, each with its key, the newest first.
#[utoipa::path(get, path = "/v1/audit", tag = "access", params(AuditQuery),
    responses((status = 200, body = Vec<AuditEntry>), Error))]
pub(super) async fn read_audit(
    State(service): Shared,
    caller: Caller,
    Parameters(AuditQuery { before, limit }): Parameters<AuditQuery>,
) -> Result<Json<Vec<AuditEntry>>> {
    let limit = limit.unwrap_or(PAGE_OF_AUDIT);
    if !(1..=MAX_PAGE_OF_AUDIT).contains(&limit) {
        return Err(Error::Invalid(format!("`limit` takes 1 to {MAX_PAGE_OF_AUDIT}, not {limit}")));
    }
    service.transact(move |tx| tx.audit(caller.tenant.as_ref(), before, limit)).await.map(Json)
}
