//! Snapshots. E2B's id of a snapshot is its name in Porthole, and also serves as a template.

use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::{Extension, Json};
use http::StatusCode;
use porthole_api::model::{NewSnapshot, Snapshot};
use porthole_config::ScopedName;
use serde::Deserialize;
use serde_json::json;

use super::call::Call;
use super::describe::{MAX_PAGE, NEXT_TOKEN};
use super::model;
use super::templates::{self, porthole_name};
use crate::error::{Error, Result};
use crate::http::AuditSubjects;
use crate::http::extract::{Id, OptionalBody, Parameters};
use crate::ops::sandboxes::snapshots;
use crate::random;

pub(super) async fn create(
    call: Call,
    Id(id): Id,
    OptionalBody(new): OptionalBody<model::NewSnapshot>,
) -> Result<Response> {
    if new.memory == Some(false) {
        return Err(Error::Invalid(
            "a snapshot always has the sandbox's memory; for files alone, build an image".into(),
        ));
    }
    let given = new.name.unwrap_or_else(|| format!("e2b-{}", random::text::<12>()));
    let new = NewSnapshot { name: porthole_name(&given), sandbox: call.sandbox(&id).await?.row.name.name };
    let (tenant, name) = (call.tenant.clone(), new.name.clone());
    if call.e2b.leader.queue.read(move |tx| templates::is_taken(tx, &tenant, &name)).await? {
        return Err(Error::taken("template", &new.name));
    }
    let name = snapshots::create(&call.e2b.leader, call.tenant, new).await?.name;
    let body = json!({ "snapshotID": name, "names": [given] });
    Ok((StatusCode::CREATED, Extension(AuditSubjects(vec![name])), Json(body)).into_response())
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Search {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

pub(super) async fn list(call: Call, Parameters(search): Parameters<Search>) -> Result<Response> {
    let (name, limit) =
        (search.name.as_deref().map(porthole_name), search.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE));
    let matches = |snapshot: &Snapshot| {
        search.sandbox.as_deref().is_none_or(|sandbox| sandbox == snapshot.sandbox.as_str())
            && name.as_ref().is_none_or(|name| *name == snapshot.name)
            && Some(snapshot.name.as_str()) >= search.next_token.as_deref()
    };
    let all = snapshots::list(&call.e2b.leader.queue, call.tenant).await?;
    let mut names = Vec::from_iter(all.into_iter().filter(matches).map(|snapshot| snapshot.name));
    names.sort();
    let page =
        Vec::from_iter(names.iter().take(limit).map(|name| json!({ "snapshotID": name, "names": [name] })));
    Ok((AppendHeaders(names.get(limit).map(|next| (NEXT_TOKEN, next.to_string()))), Json(page))
        .into_response())
}

/// Deletes only snapshots, although an image is a template too.
pub(super) async fn delete(call: Call, Id(id): Id) -> Result<StatusCode> {
    let name = ScopedName { tenant: call.tenant, name: porthole_name(&id) };
    snapshots::delete(&call.e2b.leader.hosts, name).await.map(|_| StatusCode::NO_CONTENT)
}
