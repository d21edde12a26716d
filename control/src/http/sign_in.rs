//! The dashboard's sign-in. Control asks the provider itself, so that the edge, which faces the internet, cannot make a key.

use std::sync::Arc;

use anyhow::Context;
use axum::extract::{RawQuery, State};
use axum::http::header::{CACHE_CONTROL, SET_COOKIE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Json, Router, routing};
use porthole_runtime::oidc::Provider;

use crate::leader::Leader;
use crate::ops::dashboard_sessions;

pub(crate) const CALLBACK: &str = "/dashboard/signed-in";
const START: &str = "/dashboard/sign-in";

pub(super) fn routes() -> Router<Arc<Leader>> {
    Router::new()
        .route("/dashboard/sign-in.json", routing::get(offer))
        .route(START, routing::get(async |leader| start(leader).await.unwrap_or_else(show_error)))
        .route(
            CALLBACK,
            routing::get(async |leader, query, headers| {
                finish(leader, query, headers).await.unwrap_or_else(show_error)
            }),
        )
}

/// The address of the sign-in, if there is one. It must begin under the name to which the provider returns.
async fn offer(State(leader): State<Arc<Leader>>) -> Json<Option<String>> {
    let dashboard = leader.settings().edge.oidc.as_ref().and_then(|oidc| oidc.dashboard.as_ref());
    Json(dashboard.map(|dashboard| format!("{}{START}", dashboard.url)))
}

async fn start(State(leader): State<Arc<Leader>>) -> anyhow::Result<Response> {
    let redirect = provider(&leader)?.begin("", false).await?;
    Ok(redirect_with(redirect.cookie, &redirect.location))
}

async fn finish(
    State(leader): State<Arc<Leader>>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
) -> anyhow::Result<Response> {
    let signed_in = provider(&leader)?.finish(&query.unwrap_or_default(), &headers).await?;
    let oidc = leader.settings().edge.oidc.as_ref();
    let (oidc, dashboard) =
        oidc.and_then(|oidc| Some((oidc, oidc.dashboard.as_ref()?))).context("there is no sign-in")?;
    let key = dashboard_sessions::begin(&leader.queue, oidc, dashboard, &signed_in.identity).await?;
    Ok(redirect_with(signed_in.cookie, &format!("/#key={}", key.expose())))
}

fn provider(leader: &Leader) -> anyhow::Result<&Provider> {
    leader.installation.sign_in.as_ref().context("the settings have no [edge.oidc.dashboard]")
}

fn redirect_with(cookie: String, location: &str) -> Response {
    ([(SET_COOKIE, cookie), (CACHE_CONTROL, "no-store".into())], Redirect::to(location)).into_response()
}

fn show_error(error: anyhow::Error) -> Response {
    (
        StatusCode::FORBIDDEN,
        [(X_CONTENT_TYPE_OPTIONS, "nosniff")],
        format!("The sign-in failed: {error:#}.\n"),
    )
        .into_response()
}
