//! Routes that create, read, change and delete sandboxes and snapshots.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Query;
use axum::response::IntoResponse;
use http::header::LINK;
use porthole_api::model::{
    Applied, Forks, MAX_SANDBOXES_PER_PAGE, Named, NewForks, NewSandbox, NewSnapshot, Sandbox, SandboxChange,
    Snapshot,
};
use porthole_config::link::SlotInfo;
use porthole_config::sandbox::RefusedChange;

use crate::error::{Error, Result};
use crate::http::extract::{Body, Call, NamedCall};
use crate::http::responses::{Created, Reply, created};
use crate::ops::monitoring;
use crate::ops::sandboxes::create::{self, Creation};
use crate::ops::sandboxes::{describe, lifecycle, settings, snapshots};
use crate::store::Search;

/// Create a sandbox and start it. Repeating the same request returns 200 and the same sandbox.
#[utoipa::path(post, path = "/v1/sandboxes", tag = "sandboxes", request_body = NewSandbox,
    responses((status = "2XX", body = Applied<Sandbox>), Error))]
pub(crate) async fn create_sandbox(call: Call, Body(new): Body<NewSandbox>) -> Result<Creation<Sandbox>> {
    create::create(&call.leader, &call.key, call.tenant, new, create::unchanged).await
}

/// Fork a VM: create children with its current memory and disk. Repeating the same request returns 200 and the same
/// children.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/forks", tag = "sandboxes", params(("name" = String, Path)),
    request_body = NewForks, responses((status = "2XX", body = Applied<Forks>), Error))]
pub(crate) async fn fork(call: NamedCall, Body(new): Body<NewForks>) -> Result<Creation<Forks>> {
    create::fork(&call.leader, call.name, new, create::unchanged).await
}

/// List sandboxes, sorted by name. If there may be more, the `Link` header names the next page.
#[utoipa::path(get, path = "/v1/sandboxes", tag = "sandboxes",
    params(
        ("label" = Option<Vec<String>>, Query, description = "KEY=VALUE; a sandbox must have every label"),
        ("state" = Option<porthole_config::lifecycle::State>, Query),
        ("search" = Option<String>, Query, description = "Part of the name"),
        ("after" = Option<String>, Query, description = "The last name of the previous page"),
        ("limit" = Option<u32>, Query, description = "From 1 to 1000, which is the default"),
    ),
    responses((status = 200, body = Vec<Sandbox>), Error))]
pub(crate) async fn list_sandboxes(
    call: Call,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<impl IntoResponse> {
    let search = parse_search(&query)?;
    let limit = search.limit;
    let page = describe::list(&call.leader, call.tenant, search).await?;
    let next = page.last().filter(|_| Some(page.len() as u32) == limit).map(|last| {
        let others = query.into_iter().filter(|(parameter, _)| parameter != "after");
        let query = Vec::from_iter(others.chain([("after".into(), last.name.to_string())]));
        let query = serde_urlencoded::to_string(query).unwrap_or_default();
        [(LINK, format!("</v1/sandboxes?{query}>; rel=\"next\""))]
    });
    Ok((next, Json(page)))
}

/// Show a sandbox.
#[utoipa::path(get, path = "/v1/sandboxes/{name}", tag = "sandboxes", params(("name" = String, Path)),
    responses((status = 200, body = Sandbox), Error))]
pub(crate) async fn get_sandbox(call: NamedCall) -> Reply<Sandbox> {
    describe::get(&call.leader, call.name).await.map(Json)
}

/// Change a sandbox's policy, labels, environment variables, secrets, resources or timers.
#[utoipa::path(patch, path = "/v1/sandboxes/{name}", tag = "sandboxes", params(("name" = String, Path)),
    request_body = SandboxChange, responses((status = "2XX", body = Applied<Sandbox>), Error))]
pub(crate) async fn change_sandbox(
    call: NamedCall,
    Body(change): Body<SandboxChange>,
) -> Result<Applied<Sandbox>> {
    settings::change(&call.leader, &call.key, call.name, change).await
}

/// Delete a sandbox, with its disk, URLs and tokens.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}", tag = "sandboxes", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn delete_sandbox(call: NamedCall) -> Result<Applied<Named>> {
    lifecycle::delete(&call.leader, call.name).await
}

/// Show what a platform needs in order to start the guest of an `external` sandbox.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/slot", tag = "sandboxes", params(("name" = String, Path)),
    responses((status = 200, body = SlotInfo), Error))]
pub(crate) async fn get_slot(call: NamedCall) -> Reply<SlotInfo> {
    describe::slot(&call.leader, call.name).await.map(Json)
}

/// List what the guest has been kept from doing in its protected mounts, or a VM in any mount, since it last started.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/refused-changes", tag = "sandboxes", params(("name" = String, Path)),
    responses((status = 200, body = Vec<RefusedChange>), Error))]
pub(crate) async fn list_refused_changes(call: NamedCall) -> Reply<Vec<RefusedChange>> {
    describe::refused_changes(&call.leader, call.name).await.map(Json)
}

/// Count sandboxes by state. A sandbox in a transition counts for the state that it is leaving.
#[utoipa::path(get, path = "/v1/census", operation_id = "get_census", tag = "sandboxes", responses((status = 200, body = BTreeMap<String, u32>), Error))]
pub(crate) async fn count_by_state(call: Call) -> Reply<BTreeMap<String, u32>> {
    monitoring::count_sandboxes(&call.leader.queue, Some(call.tenant)).await.map(Json)
}

/// List snapshots.
#[utoipa::path(get, path = "/v1/snapshots", tag = "snapshots", responses((status = 200, body = Vec<Snapshot>), Error))]
pub(crate) async fn list_snapshots(call: Call) -> Reply<Vec<Snapshot>> {
    snapshots::list(&call.leader.queue, call.tenant).await.map(Json)
}

/// Take a snapshot of a VM's memory and disk. The VM keeps running.
#[utoipa::path(post, path = "/v1/snapshots", tag = "snapshots", request_body = NewSnapshot,
    responses((status = 201, body = Snapshot), Error))]
pub(crate) async fn create_snapshot(call: Call, Body(new): Body<NewSnapshot>) -> Result<Created<Snapshot>> {
    snapshots::create(&call.leader, call.tenant, new).await.map(created)
}

/// Delete a snapshot. Sandboxes that were created from the snapshot are not affected.
#[utoipa::path(delete, path = "/v1/snapshots/{name}", tag = "snapshots", params(("name" = String, Path)),
    responses((status = "2XX", body = Applied<Named>), Error))]
pub(crate) async fn delete_snapshot(call: NamedCall) -> Result<Applied<Named>> {
    snapshots::delete(&call.leader.hosts, call.name).await
}

fn parse_search(query: &[(String, String)]) -> Result<Search> {
    let mut search = Search { limit: Some(MAX_SANDBOXES_PER_PAGE), ..Search::default() };
    for (parameter, value) in query {
        let wrong = |expected: &str| Error::Invalid(format!("`{parameter}` takes {expected}, not {value:?}"));
        match parameter.as_str() {
            "label" => {
                let (key, value) = value.split_once('=').ok_or(wrong("KEY=VALUE"))?;
                search.labels.push((key.into(), value.into()));
            }
            "state" => {
                let state = serde_json::from_value(value.as_str().into());
                search.state = Some(state.map_err(|_| wrong("a state such as paused"))?);
            }
            "search" => search.name_contains = value.to_lowercase(),
            "after" => search.after = Some(value.parse()?),
            "limit" => {
                let limit = value.parse().ok().filter(|limit| (1..=MAX_SANDBOXES_PER_PAGE).contains(limit));
                search.limit = Some(limit.ok_or(wrong(&format!("1 to {MAX_SANDBOXES_PER_PAGE}")))?);
            }
            _ => {
                return Err(Error::Invalid(
                    "the parameters are label=KEY=VALUE, state, search, after and limit".into(),
                ));
            }
        }
    }
    Ok(search)
}
