//! The calls of the service `filesystem.Filesystem` that describe and change files.

use std::collections::BTreeMap;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use jiff::Timestamp;
use porthole_wire::helper::{FileDetails, FileInfo, FileOperation};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::auth::GuestCall;
use crate::error::{Error, Result};
use crate::http::extract::Body;
use crate::http::problem;
use crate::ops::guest::job;

/// A file's metadata is in the extended attributes with this prefix.
pub(super) const METADATA_PREFIX: &str = "user.e2b.";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(in crate::e2b) struct PathRequest {
    path: String,
    depth: u32,
    pub(super) recursive: bool,
    pub(super) include_entry: bool,
}

impl PathRequest {
    pub(super) fn path(&self) -> String {
        if self.path.is_empty() { ".".into() } else { self.path.clone() }
    }
}

#[derive(Deserialize)]
pub(in crate::e2b) struct MoveRequest {
    source: String,
    destination: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Entry {
    pub(super) name: String,
    r#type: &'static str,
    pub(super) path: String,
    /// Protobuf's JSON writes a number of 64 bits as text.
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: Timestamp,
    symlink_target: Option<String>,
    pub(super) metadata: BTreeMap<String, String>,
}

pub(in crate::e2b) async fn stat(call: GuestCall, Body(request): Body<PathRequest>) -> Result<Json<Value>> {
    call.files().apply(FileOperation::Stat { path: request.path(), follow_link: false }).await.map(with_entry)
}

pub(in crate::e2b) async fn list(
    call: GuestCall,
    Body(request): Body<PathRequest>,
) -> Result<impl IntoResponse> {
    let all = call.files().walk(request.path(), request.depth.max(1)).await?;
    Ok(Json(BTreeMap::from([("entries", Vec::from_iter(all.into_iter().map(entry)))])))
}

pub(in crate::e2b) async fn make_folder(
    call: GuestCall,
    Body(request): Body<PathRequest>,
) -> Result<Response> {
    let path = request.path();
    match require_folder(&call, path.clone()).await {
        Ok(()) => {
            Ok(problem(StatusCode::CONFLICT, "already_exists", format!("the folder {path:?} already exists")))
        }
        Err(Error::NotFound(_)) => {
            Ok(with_entry(call.files().apply(FileOperation::CreateFolder { path }).await?).into_response())
        }
        Err(error) => Err(error),
    }
}

pub(in crate::e2b) async fn rename(call: GuestCall, Body(request): Body<MoveRequest>) -> Result<Json<Value>> {
    call.files()
        .apply(FileOperation::Move { from: request.source, to: request.destination })
        .await
        .map(with_entry)
}

/// An empty path is refused here, where elsewhere it means the working folder.
pub(in crate::e2b) async fn remove(call: GuestCall, Body(request): Body<PathRequest>) -> Result<Json<Value>> {
    match call.files().apply(FileOperation::Delete { path: request.path, recursive: true }).await {
        Ok(_) | Err(Error::NotFound(_)) => Ok(Json(json!({}))),
        Err(error) => Err(error),
    }
}

pub(super) async fn require_folder(call: &GuestCall, path: String) -> Result<()> {
    let info = call.files().apply(FileOperation::Stat { path: path.clone(), follow_link: true }).await?;
    if FileType::from_raw_mode(info.mode).is_dir() {
        Ok(())
    } else {
        Err(Error::Invalid(format!("{path:?} is not a folder")))
    }
}

fn with_entry(info: FileInfo) -> Json<Value> {
    Json(json!({ "entry": entry(info) }))
}

/// A link has the type and mode of what it leads to.
pub(super) fn entry(
    FileInfo { name, mode, size, modified_millis, link_target, details, .. }: FileInfo,
) -> Entry {
    let FileDetails { path, owner, group, attributes, resolved } = details.unwrap_or_default();
    let (resolved_path, resolved_mode) = resolved.unzip();
    let shown_mode = resolved_mode.unwrap_or(mode);
    let kind = match FileType::from_raw_mode(shown_mode) {
        FileType::Directory => "FILE_TYPE_DIRECTORY",
        FileType::Symlink => "FILE_TYPE_SYMLINK",
        _ => "FILE_TYPE_FILE",
    };
    let to_metadata = |(name, value): (String, _)| Some((name.strip_prefix(METADATA_PREFIX)?.into(), value));
    Entry {
        name,
        r#type: kind,
        path,
        size: size.to_string(),
        mode: shown_mode & 0o777,
        permissions: permissions(mode),
        owner,
        group,
        modified_time: job::timestamp(modified_millis),
        symlink_target: resolved_path.or(link_target),
        metadata: attributes.into_iter().filter_map(to_metadata).collect(),
    }
}

/// Such as `drwxr-xr-x`.
fn permissions(mode: u32) -> String {
    let kind = match FileType::from_raw_mode(mode) {
        FileType::Directory => 'd',
        FileType::Symlink => 'L',
        _ => '-',
    };
    let bits = "rwxrwxrwx"
        .chars()
        .zip((0..9).rev())
        .map(|(letter, bit)| if mode >> bit & 1 == 1 { letter } else { '-' });
    [kind].into_iter().chain(bits).collect()
}
