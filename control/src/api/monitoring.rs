//! Routes for whoever watches over the installation.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::response::IntoResponse;
use futures_util::future::join_all;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use porthole_api::model::Interval;
use porthole_runtime::metrics;
use tokio::time::timeout;

use super::Shared;
use super::extract::Tenant;
use crate::error::{Error, Result};

const STORE_TIMEOUT: Duration = Duration::from_secs(10);
const STATES: [&str; 6] = ["running", "paused", "hibernated", "archived", "stopped", "failed"];

/// Needs no key. A cluster is ready while some of its machines are not.
pub(super) async fn is_ready(State(service): Shared) -> (StatusCode, &'static str) {
    let feeds = if service.is_cluster() { Vec::new() } else { service.feeds.all() };
    let are_ready = !join_all(feeds.iter().map(|feed| feed.is_soon_ready())).await.contains(&false);
    match are_ready && matches!(timeout(STORE_TIMEOUT, service.transact(|_| Ok(()))).await, Ok(Ok(()))) {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    }
}

/// The meters of all roles, in Prometheus's text format.
#[utoipa::path(get, path = "/metrics", tag = "system", responses((status = 200, body = String), Error))]
pub(super) async fn get_metrics(State(service): Shared) -> Result<impl IntoResponse> {
    let census = service.transact(|tx| tx.census(None)).await?;
    let sandboxes = STATES.map(|state| {
        (format!("{{state=\"{state}\"}}"), census.get(state).map_or(0, |count| (*count).into()))
    });
    let mut roles = Vec::from_iter(service.feeds.all().iter().map(|feed| {
        let host = String::from_iter(feed.post.host.iter().map(|host| format!(",host=\"{host}\"")));
        (format!("{{role=\"{}\"{host}}}", feed.post.role), feed.is_ready().into())
    }));
    roles.extend(
        service.is_cluster().then(|| (format!("{{role=\"control\",host=\"{}\"}}", service.own_name()), 1)),
    );
    let text = [
        metrics::exposition(),
        gauge("porthole_sandboxes", "Sandboxes on record.", &sandboxes),
        gauge("porthole_role_ready", "Whether a role is running and up to date.", &roles),
        gauge(
            "porthole_disk_free_bytes",
            "On the disk of the state folder.",
            &[(String::new(), service.space.free_bytes())],
        ),
    ];
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text.concat()))
}

/// What has happened in the last hour, or since control started, oldest first.
#[utoipa::path(get, path = "/v1/stats", tag = "system", responses((status = 200, body = Vec<Interval>), Error))]
pub(super) async fn get_stats(State(service): Shared) -> Json<Vec<Interval>> {
    Json(service.history.intervals())
}

/// Count sandboxes by state. One that is between two counts for the state that it is leaving.
#[utoipa::path(get, path = "/v1/census", tag = "sandboxes", responses((status = 200, body = BTreeMap<String, u32>), Error))]
pub(super) async fn get_census(
    State(service): Shared,
    Tenant(tenant): Tenant,
) -> Result<Json<BTreeMap<String, u32>>> {
    service.transact(move |tx| tx.census(Some(&tenant))).await.map(Json)
}

fn gauge(name: &str, help: &str, series: &[(String, u64)]) -> String {
    let lines = series.iter().map(|(labels, value)| format!("{name}{labels} {value}\n"));
    format!("# HELP {name} {help}\n# TYPE {name} gauge\n{}", String::from_iter(lines))
}
