//! Routes for the installation's health, metrics, certificates and signing keys.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use porthole_api::model::{
    Applied, CertificateStatus, HookSecret, Interval, RootCertificate, RootQuery, SigningKey, SystemStatus,
};

use crate::error::{Error, Result};
use crate::http::extract::{Call, Parameters};
use crate::http::responses::Reply;
use crate::leader::Leader;
use crate::ops::{monitoring, signing};

/// Show which roles are running and up to date.
#[utoipa::path(get, path = "/v1/status", tag = "system", responses((status = 200, body = SystemStatus), Error))]
pub(crate) async fn get_status(call: Call) -> Reply<SystemStatus> {
    monitoring::status(&call.leader.queue, call.leader.settings()).await.map(Json)
}

/// Get the metrics of all roles, in Prometheus's text format.
#[utoipa::path(get, path = "/metrics", tag = "system", responses((status = 200, body = String), Error))]
pub(crate) async fn get_metrics(call: Call) -> Result<impl IntoResponse> {
    let text = monitoring::metrics_text(&call.leader).await?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

/// Get activity counts for the last hour, or since control started, oldest first.
#[utoipa::path(get, path = "/v1/stats", tag = "system", responses((status = 200, body = Vec<Interval>), Error))]
pub(crate) async fn get_stats(call: Call) -> Json<Vec<Interval>> {
    Json(call.leader.history.intervals())
}

/// Get the local root certificates: the root for previews, and then the API's root if the API uses TLS.
#[utoipa::path(get, path = "/v1/ca", tag = "system", params(RootQuery),
    responses((status = 200, body = RootCertificate), Error))]
pub(crate) async fn get_root_certificate(
    call: Call,
    Parameters(query): Parameters<RootQuery>,
) -> Reply<RootCertificate> {
    signing::roots(&call.leader.queue, &call.leader.installation, query).await.map(Json)
}

/// Rotate the keys of all local roots. Clients must then trust the new roots, and should remove the old roots.
#[utoipa::path(post, path = "/v1/ca", tag = "system", responses((status = "2XX", body = Applied<RootCertificate>), Error))]
pub(crate) async fn rotate_root_certificate(call: Call) -> Result<Applied<RootCertificate>> {
    signing::rotate_roots(&call.leader.queue, &call.leader.installation).await
}

/// Get the secret that signs calls to hook URLs.
#[utoipa::path(get, path = "/v1/hook-secret", tag = "system", responses((status = 200, body = HookSecret), Error))]
pub(crate) async fn get_hook_secret(call: Call) -> Reply<HookSecret> {
    signing::hook_secret(&call.leader.queue).await.map(Json)
}

/// List the certificates that are obtained by ACME.
#[utoipa::path(get, path = "/v1/certificates", tag = "system",
    responses((status = 200, body = Vec<CertificateStatus>), Error))]
pub(crate) async fn list_certificates(call: Call) -> Reply<Vec<CertificateStatus>> {
    call.leader.renewals.statuses().await.map(Json)
}

/// List the keys that verify preview tokens.
#[utoipa::path(get, path = "/v1/signing-keys", tag = "system", responses((status = 200, body = Vec<SigningKey>), Error))]
pub(crate) async fn list_signing_keys(call: Call) -> Reply<Vec<SigningKey>> {
    signing::token_keys(&call.leader.queue).await.map(Json)
}

/// Sign new tokens with a new key. Existing links keep working.
#[utoipa::path(post, path = "/v1/signing-keys", tag = "system",
    responses((status = "2XX", body = Applied<SigningKey>), Error))]
pub(crate) async fn rotate_signing_key(call: Call) -> Result<Applied<SigningKey>> {
    signing::rotate_token_key(&call.leader.queue).await
}

/// The readiness probe, which needs no key.
pub(crate) async fn is_ready(State(leader): State<Arc<Leader>>) -> (StatusCode, &'static str) {
    match monitoring::is_ready(&leader.queue).await {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    }
}
