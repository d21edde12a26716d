//! Routes for the egress log and for traffic totals.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use porthole_api::model::{LogEntry, LogQuery, Remedy, Usage};

use crate::error::{Error, Result};
use crate::http::extract::{Number, Parameters, Shared, Tenant};
use crate::http::responses::json_pages;
use crate::ops::egress_log;

/// Search or follow the egress log. The response has one entry on each line, oldest first.
#[utoipa::path(get, path = "/v1/log", tag = "log", params(LogQuery),
    responses((status = 200, body = LogEntry, content_type = "application/x-ndjson"), Error))]
pub(crate) async fn read_log(
    State(leader): Shared,
    Tenant(tenant): Tenant,
    Parameters(query): Parameters<LogQuery>,
) -> Result<Response> {
    Ok(json_pages(egress_log::read(Arc::clone(&leader.collector), tenant, query).await?))
}

/// Suggest the rule that would allow a denied entry.
#[utoipa::path(get, path = "/v1/log/{number}/rule", tag = "log", params(("number" = i64, Path, description = "The entry's id")),
    responses((status = 200, body = Remedy), Error))]
pub(crate) async fn get_remedy(
    State(leader): Shared,
    Tenant(tenant): Tenant,
    Number(id): Number<i64>,
) -> Result<Json<Remedy>> {
    egress_log::suggest_rule(&leader.collector.log, tenant, id).await.map(Json)
}

/// List the bytes that each sandbox has exchanged with the outside. A deleted sandbox is listed for 90 days.
#[utoipa::path(get, path = "/v1/usage", tag = "log", responses((status = 200, body = Vec<Usage>), Error))]
pub(crate) async fn list_usage(State(leader): Shared, Tenant(tenant): Tenant) -> Result<Json<Vec<Usage>>> {
    egress_log::usage(&leader.collector, tenant).await.map(Json)
}
