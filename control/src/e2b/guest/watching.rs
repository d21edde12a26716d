//! The calls of the service `filesystem.Filesystem` that watch a folder: as a stream, or by polling.

use axum::Json;
use axum::response::Response;
use futures_util::{StreamExt, TryStreamExt, stream};
use porthole_wire::helper::{FileChange, FileEvent};
use serde::Deserialize;
use serde_json::{Value, json};

use super::auth::GuestCall;
use super::filesystem::{PathRequest, entry, require_folder};
use crate::e2b::connect_rpc::{self, StreamRequest};
use crate::error::{Error, Result};
use crate::http::extract::Body;
use crate::ops::guest::files::Watch;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::e2b) struct WatcherRequest {
    watcher_id: String,
}

pub(in crate::e2b) async fn stream(
    call: GuestCall,
    StreamRequest(request, timing): StreamRequest<PathRequest>,
) -> Result<Response> {
    let events = watch(&call, request).await?.into_stream().and_then(async |event| translate(event));
    let messages = events
        .map_ok(|events| stream::iter(events).map(|event| Ok(json!({ "filesystem": event }))))
        .try_flatten();
    Ok(connect_rpc::respond(
        stream::iter([Ok(json!({ "start": {} }))]).chain(messages),
        json!({ "keepalive": {} }),
        timing,
    ))
}

pub(in crate::e2b) async fn create_watcher(
    call: GuestCall,
    Body(request): Body<PathRequest>,
) -> Result<Json<Value>> {
    let id = call.e2b.watchers.add(call.id.clone(), watch(&call, request).await?)?;
    Ok(Json(json!({ "watcherId": id })))
}

pub(in crate::e2b) async fn poll_watcher(
    call: GuestCall,
    Body(request): Body<WatcherRequest>,
) -> Result<Json<Value>> {
    let events = call.e2b.watchers.poll(&call.id, &request.watcher_id).await?;
    let events = events.into_iter().map(translate).collect::<Result<Vec<_>>>()?;
    Ok(Json(json!({ "events": events.concat() })))
}

/// Succeeds for a watcher that has ended by itself, too.
pub(in crate::e2b) async fn remove_watcher(
    call: GuestCall,
    Body(request): Body<WatcherRequest>,
) -> Json<Value> {
    call.e2b.watchers.remove(&call.id, &request.watcher_id);
    Json(json!({}))
}

async fn watch(call: &GuestCall, request: PathRequest) -> Result<Watch> {
    require_folder(call, request.path()).await?;
    call.files().watch(request.path(), request.recursive, request.include_entry).await
}

fn translate(FileEvent { change, path, info }: FileEvent) -> Result<Vec<Value>> {
    let kinds: &[_] = match change {
        FileChange::Created => &["CREATE"],
        // The helper did all three to a temporary file, which it then renamed.
        FileChange::Uploaded => &["CREATE", "CHMOD", "WRITE"],
        FileChange::Modified => &["WRITE"],
        FileChange::AttributesChanged => &["CHMOD"],
        FileChange::MovedAway => &["RENAME"],
        FileChange::Deleted => &["REMOVE"],
        FileChange::CaughtUp => &[],
        FileChange::Overflow => {
            return Err(Error::Conflict("events came faster than they were read, and some are lost".into()));
        }
    };
    let entry = info.map(entry);
    Ok(kinds
        .iter()
        .map(|kind| json!({ "name": path, "type": format!("EVENT_TYPE_{kind}"), "entry": entry }))
        .collect())
}
