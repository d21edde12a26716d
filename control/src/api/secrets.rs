//! Routes for secrets. Values go in and never come out.

use axum::Json;
use axum::extract::State;
use porthole_api::model::{Applied, Named, Resealed, SecretChange, SecretInfo};
use porthole_config::{HostPattern, ScopedName};
use porthole_wire::watch::{MasterKey, StandbyChange};

use super::Shared;
use super::extract::{Body, Caller, Subject, Tenant};
use super::rights::Right;
use crate::error::{Error, Result};
use crate::feeds::unconfirmed;
use crate::sources::{self, MAX_SECRET_BYTES};
use crate::{cluster, seal};

/// List secrets, without their values.
#[utoipa::path(get, path = "/v1/secrets", tag = "secrets", responses((status = 200, body = Vec<SecretInfo>), Error))]
pub(super) async fn list_secrets(
    State(service): Shared,
    caller: Caller,
    Tenant(tenant): Tenant,
) -> Result<Json<Vec<SecretInfo>>> {
    let scope = tenant.clone();
    let mut secrets = service.transact(move |tx| tx.secrets(&scope)).await?;
    for secret in &mut secrets {
        secret.failure =
            service.followed.failure(&ScopedName { tenant: tenant.clone(), name: secret.name.clone() });
        // Both tell of the host, and a command may hold a credential of its own.
        if !Right::Operate.is_held_by(&caller.key) {
            secret.source = None;
            secret.failure = secret.failure.take().map(|_| "its source has failed".into());
        }
    }
    Ok(Json(secrets))
}

/// Create, replace or pin a secret. The next request obeys. A source must give a value at once.
#[utoipa::path(put, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = String, Path)),
    request_body = SecretChange, responses((status = "2XX", body = Applied<Named>), Error))]
pub(super) async fn set_secret(
    State(service): Shared,
    caller: Caller,
    Subject(name): Subject,
    Body(change): Body<SecretChange>,
) -> Result<Applied<Named>> {
    let SecretChange { value, source, hosts } = change;
    if source.is_some() {
        Right::Operate.require(&caller.key, "a secret from a file or a command")?;
    } else if value.is_none() && hosts.is_some() {
        // Or whoever writes policies could send a pinned secret anywhere.
        Right::Administer.require(&caller.key, "changing a secret's hosts without its value")?;
    }
    let value = match (value, &source) {
        (None, Some(source)) => {
            Some(sources::read(source).await.map_err(|error| Error::Invalid(format!("{error:#}")))?)
        }
        (value, None) if value.is_some() || hosts.is_some() => value,
        _ => return Err(Error::Invalid("give either a value or a source".into())),
    };
    if let Some(length) = value
        .as_ref()
        .map(|value| value.expose().len())
        .filter(|length| !(1..=MAX_SECRET_BYTES).contains(length))
    {
        return Err(Error::Invalid(format!(
            "a secret has 1 to {MAX_SECRET_BYTES} bytes, and this has {length}"
        )));
    } else if hosts.iter().flatten().any(|host| *host == HostPattern::Any) {
        return Err(Error::Invalid("to pin a secret to \"*\" would be no pin: name the hosts".into()));
    }
    let (secret, is_new) = (name.clone(), value.is_some());
    let set = service.change(move |tx, news| {
        value.map(|value| tx.put_secret(&name, &value, source.as_ref())).transpose()?;
        hosts.map(|hosts| tx.pin_secret(&name, &hosts)).transpose()?;
        news.secret(tx, &name).map(|()| Named { name: name.name })
    });
    let set = set.await?;
    if is_new {
        service.secret_locks.reset(&secret);
    }
    sources::follow(&service, secret, is_new);
    Ok(set)
}

/// Delete a secret. Requests that need it fail from now on.
#[utoipa::path(delete, path = "/v1/secrets/{name}", tag = "secrets", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(super) async fn delete_secret(State(service): Shared, Subject(name): Subject) -> Result<Applied<Named>> {
    let deleted = service.change(move |tx, news| {
        tx.delete_secret(&name)?;
        news.secret(tx, &name).map(|()| Named { name: name.name })
    });
    deleted.await
}

/// Replace the master key, and seal everything in the store with the new one.
#[utoipa::path(post, path = "/v1/master-key", tag = "secrets", responses((status = 200, body = Resealed), Error))]
pub(super) async fn rotate_master_key(State(service): Shared) -> Result<Json<Resealed>> {
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let (_alone, key) = (TURN.lock().await, seal::MasterKey::generate());
    // A deputy that lacked it could not take over.
    if let Some(silent) =
        unconfirmed(service.feeds.tell_all(&[StandbyChange::NextMasterKey(MasterKey(key.into()))]))
            .await
            .first()
    {
        return Err(Error::Conflict(format!(
            "every control needs the new key, and the {silent} is away: start it, or remove it"
        )));
    }
    let resealed = service.with_store(move |service, store| {
        let values = store.reseal(&key)?;
        if service.is_cluster() {
            service.feeds.tell_all(&[cluster::keys(service, store)?]);
        }
        Ok(Resealed { values })
    });
    resealed.await.map(Json)
}
