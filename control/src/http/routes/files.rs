//! Routes that read, change and watch a sandbox's files. Each wakes the sandbox.

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use porthole_api::json_stream::line;
use porthole_api::model::{
    FileEvent, FileInfo, FileMove, FileQuery, ListQuery, RecursionQuery, StatQuery, WriteQuery,
};
use porthole_wire::helper::{FileOperation, Options};

use crate::error::{Error, Result};
use crate::http::extract::{Body, NamedCall, Parameters, drained_on_drop};
use crate::http::responses::{Reply, json_lines};
use crate::ops::guest::files::{Files, event_to_api, to_api};

/// Download a file. If the file cannot be read to its end, the connection is closed before the response is complete.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/files", tag = "files", params(("name" = String, Path), FileQuery),
    responses((status = 200, body = [u8], content_type = "application/octet-stream"), Error))]
pub(crate) async fn read_file(
    call: NamedCall,
    Parameters(FileQuery { path, user }): Parameters<FileQuery>,
) -> Result<Response> {
    download(files(&call, user), FileOperation::Read { path }).await
}

/// Create or replace a file, and create its parent folders. The file changes only if the whole body arrives.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/files", tag = "files",
    params(("name" = String, Path), FileQuery, WriteQuery),
    request_body(content = [u8], content_type = "application/octet-stream"),
    responses((status = 200, body = FileInfo), Error))]
pub(crate) async fn write_file(
    call: NamedCall,
    Parameters(FileQuery { path, user }): Parameters<FileQuery>,
    Parameters(WriteQuery { mode }): Parameters<WriteQuery>,
    body: axum::body::Body,
) -> Reply<FileInfo> {
    let parse = |text: String| {
        let mode = u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o777);
        mode.ok_or_else(|| Error::Invalid(format!("`mode` takes octal permissions up to 777, not {text:?}")))
    };
    let write =
        FileOperation::Write { path, mode: mode.map(parse).transpose()?, attributes: Default::default() };
    files(&call, user).upload(write, drained_on_drop(body)).await.map(to_api).map(Json)
}

/// Delete a file, a link or an empty folder, or with `recursive` any folder.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/files", tag = "files",
    params(("name" = String, Path), FileQuery, RecursionQuery), responses((status = 200, body = FileInfo), Error))]
pub(crate) async fn delete_file(
    call: NamedCall,
    Parameters(FileQuery { path, user }): Parameters<FileQuery>,
    Parameters(RecursionQuery { recursive }): Parameters<RecursionQuery>,
) -> Reply<FileInfo> {
    files(&call, user).apply(FileOperation::Delete { path, recursive }).await.map(to_api).map(Json)
}

/// Describe a file, a folder or a link.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/files/stat", tag = "files",
    params(("name" = String, Path), FileQuery, StatQuery), responses((status = 200, body = FileInfo), Error))]
pub(crate) async fn stat_file(
    call: NamedCall,
    Parameters(FileQuery { path, user }): Parameters<FileQuery>,
    Parameters(StatQuery { follow_link }): Parameters<StatQuery>,
) -> Reply<FileInfo> {
    files(&call, user).apply(FileOperation::Stat { path, follow_link }).await.map(to_api).map(Json)
}

/// List a folder, sorted by name. A page has at most 10,000 entries.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/files/list", tag = "files",
    params(("name" = String, Path), FileQuery, ListQuery), responses((status = 200, body = Vec<FileInfo>), Error))]
pub(crate) async fn list_files(
    call: NamedCall,
    Parameters(FileQuery { path, user }): Parameters<FileQuery>,
    Parameters(ListQuery { after }): Parameters<ListQuery>,
) -> Reply<Vec<FileInfo>> {
    files(&call, user).list(path, after).await.map(Json)
}

/// Create a folder and its parents. Safe to repeat.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/files/folder", tag = "files", params(("name" = String, Path), FileQuery),
    responses((status = 200, body = FileInfo), Error))]
pub(crate) async fn create_folder(
    call: NamedCall,
    Parameters(FileQuery { path, user }): Parameters<FileQuery>,
) -> Reply<FileInfo> {
    files(&call, user).apply(FileOperation::CreateFolder { path }).await.map(to_api).map(Json)
}

/// Rename a file or a folder, within one file system.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/files/move", tag = "files", params(("name" = String, Path)),
    request_body = FileMove, responses((status = 200, body = FileInfo), Error))]
pub(crate) async fn move_file(
    call: NamedCall,
    Body(FileMove { from, to, user }): Body<FileMove>,
) -> Reply<FileInfo> {
    files(&call, user).apply(FileOperation::Move { from, to }).await.map(to_api).map(Json)
}

/// Follow the changes to a file or in a folder. The watch is in place when the response begins.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/files/watch", tag = "files",
    params(("name" = String, Path), FileQuery, RecursionQuery),
    responses((status = 200, body = FileEvent, content_type = "application/x-ndjson"), Error))]
pub(crate) async fn watch_files(
    call: NamedCall,
    Parameters(FileQuery { path, user }): Parameters<FileQuery>,
    Parameters(RecursionQuery { recursive }): Parameters<RecursionQuery>,
) -> Result<Response> {
    let events = files(&call, user).watch(path, recursive, false).await?.into_stream();
    Ok(json_lines(events.map(|event| Ok(line(&event_to_api(event?)?)))))
}

/// Download a folder's contents as a tar archive. The guest writes the archive, so extract it as untrusted input.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/files/archive", tag = "files", params(("name" = String, Path), FileQuery),
    responses((status = 200, body = [u8], content_type = "application/octet-stream"), Error))]
pub(crate) async fn read_archive(
    call: NamedCall,
    Parameters(FileQuery { path, user }): Parameters<FileQuery>,
) -> Result<Response> {
    download(files(&call, user), FileOperation::Pack { path }).await
}

/// Extract an uncompressed tar archive into a folder, which is created if it is missing.
#[utoipa::path(put, path = "/v1/sandboxes/{name}/files/archive", tag = "files", params(("name" = String, Path), FileQuery),
    request_body(content = [u8], content_type = "application/octet-stream"),
    responses((status = 200, body = FileInfo), Error))]
pub(crate) async fn write_archive(
    call: NamedCall,
    Parameters(FileQuery { path, user }): Parameters<FileQuery>,
    body: axum::body::Body,
) -> Reply<FileInfo> {
    files(&call, user)
        .upload(FileOperation::Unpack { path }, drained_on_drop(body))
        .await
        .map(to_api)
        .map(Json)
}

fn files(call: &NamedCall, user: Option<String>) -> Files<'_> {
    Files {
        leader: &call.leader,
        sandbox: call.name.clone(),
        options: Options { user, ..Options::default() },
    }
}

async fn download(files: Files<'_>, operation: FileOperation) -> Result<Response> {
    let headers = [(CONTENT_TYPE, "application/octet-stream"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, axum::body::Body::from_stream(files.download(operation).await?)).into_response())
}
