//! Routes about the installation as a whole.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use porthole_api::model::{
    Applied, CertificateStatus, HookSecret, RoleStatus, RootCertificate, RootQuery, SigningKey, SystemStatus,
};
use porthole_wire::Role;
use porthole_wire::watch::EdgeChange;

use super::Shared;
use super::extract::Parameters;
use crate::error::{Error, Result};
use crate::feeds::unconfirmed;
use crate::store::Purpose;
use crate::{acme, roots, views};

/// Which roles are running and up to date.
#[utoipa::path(get, path = "/v1/status", tag = "system", responses((status = 200, body = SystemStatus), Error))]
pub(super) async fn get_status(State(service): Shared) -> Json<SystemStatus> {
    let host = service.is_cluster().then(|| service.own_name());
    let mut roles = Vec::from_iter(service.feeds.all().iter().map(|feed| feed.status()));
    roles.push(RoleStatus { role: Role::Control, host, pid: Some(std::process::id()), ready: true });
    roles.sort_by_key(|status| (status.host.clone(), status.role));
    Json(SystemStatus {
        ready: roles.iter().all(|role| role.ready),
        roles,
        edge_address: crate::addresses::reachable(service.settings.edge.https.0),
    })
}

/// The local roots: that of previews, and then the API's if that has TLS.
#[utoipa::path(get, path = "/v1/ca", tag = "system", params(RootQuery),
    responses((status = 200, body = RootCertificate), Error))]
pub(super) async fn get_root_certificate(
    State(service): Shared,
    Parameters(query): Parameters<RootQuery>,
) -> Result<Json<RootCertificate>> {
    let shared = Arc::clone(&service);
    service.transact(move |tx| roots::to_trust(tx, &shared.settings, query.domain.as_ref())).await.map(Json)
}

/// Replace the keys of all local roots. Clients must then trust the new roots, and should drop the former ones.
#[utoipa::path(post, path = "/v1/ca", tag = "system", responses((status = "2XX", body = Applied<RootCertificate>), Error))]
pub(super) async fn rotate_root_certificate(State(service): Shared) -> Result<Applied<RootCertificate>> {
    let shared = Arc::clone(&service);
    let replaced = service.change(move |tx, news| {
        tx.replace_authority(Purpose::Previews)?;
        tx.replace_authority(Purpose::Api)?;
        news.edge.push(EdgeChange::Authority(roots::for_previews(tx, &shared.settings)?.into()));
        roots::to_trust(tx, &shared.settings, None)
    });
    let mut replaced = replaced.await?;
    replaced.unconfirmed.extend(unconfirmed(roots::install(&service).await?).await);
    Ok(replaced)
}

/// The secret with which calls of hooks' URLs are signed.
#[utoipa::path(get, path = "/v1/hook-secret", tag = "system", responses((status = 200, body = HookSecret), Error))]
pub(super) async fn get_hook_secret(State(service): Shared) -> Result<Json<HookSecret>> {
    Ok(Json(HookSecret {
        secret: service.transact(|tx| tx.authority(Purpose::Hooks)).await?.key.expose().into(),
    }))
}

/// The certificates that are got by ACME.
#[utoipa::path(get, path = "/v1/certificates", tag = "system",
    responses((status = 200, body = Vec<CertificateStatus>), Error))]
pub(super) async fn list_certificates(State(service): Shared) -> Result<Json<Vec<CertificateStatus>>> {
    acme::statuses(&service).await.map(Json)
}

/// The keys by which preview tokens are verified.
#[utoipa::path(get, path = "/v1/signing-keys", tag = "system", responses((status = 200, body = Vec<SigningKey>), Error))]
pub(super) async fn list_signing_keys(State(service): Shared) -> Result<Json<Vec<SigningKey>>> {
    let keys = service.transact(|tx| tx.signing_keys()).await?;
    Ok(Json(
        keys.iter()
            .map(|(signer, current)| SigningKey { id: signer.public_key().id.clone(), current: *current })
            .collect(),
    ))
}

/// Sign with a new key. Live links keep working.
#[utoipa::path(post, path = "/v1/signing-keys", tag = "system",
    responses((status = "2XX", body = Applied<SigningKey>), Error))]
pub(super) async fn rotate_signing_key(State(service): Shared) -> Result<Applied<SigningKey>> {
    // In two steps, so that the edge knows the key before any token bears it.
    let added = service.change(|tx, news| {
        let id = tx.add_signing_key()?;
        news.edge.push(views::token_keys(tx)?);
        Ok(id)
    });
    let id = added.await?.result;
    let switched = service.change(|tx, news| {
        tx.sign_with(&id)?;
        news.edge.push(views::token_keys(tx)?);
        Ok(SigningKey { id, current: true })
    });
    switched.await
}
