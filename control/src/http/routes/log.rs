//! Routes for the egress log and for traffic totals.

use std::sync::Arc;

use axum::Json;
use axum::response::Response;
use porthole_api::model::{LogEntry, LogQuery, SuggestedRule, Usage};

use crate::error::{Error, Result};
use crate::http::extract::{Call, Id, Parameters};
use crate::http::responses::{Reply, json_pages};
use crate::ops::{egress_log, rule_suggestions};

/// Search or follow the egress log. The response has one entry on each line, oldest first.
#[utoipa::path(get, path = "/v1/log", tag = "log", params(LogQuery),
    responses((status = 200, body = LogEntry, content_type = "application/x-ndjson"), Error))]
pub(crate) async fn read_log(call: Call, Parameters(query): Parameters<LogQuery>) -> Result<Response> {
    Ok(json_pages(egress_log::read(Arc::clone(&call.leader.collector), call.tenant, query).await?))
}

/// Suggest the narrowest rule that would allow a denied entry, under its sandbox's policy as it is today.
#[utoipa::path(get, path = "/v1/log/{number}/rule", tag = "log", params(("number" = i64, Path, description = "The entry's id")),
    responses((status = 200, body = SuggestedRule), Error))]
pub(crate) async fn get_remedy(call: Call, Id(id): Id<i64>) -> Reply<SuggestedRule> {
    rule_suggestions::for_entry(&call.leader, call.key, call.tenant, id).await.map(Json)
}

/// List the bytes that each sandbox has exchanged with the outside, and its tokens. A deleted sandbox is listed for 90 days.
#[utoipa::path(get, path = "/v1/usage", tag = "log", responses((status = 200, body = Vec<Usage>), Error))]
pub(crate) async fn list_usage(call: Call) -> Reply<Vec<Usage>> {
    egress_log::usage(&call.leader.collector, call.tenant).await.map(Json)
}
