//! Routes that run programs in a sandbox, and manage its background processes.

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use http::HeaderMap;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use porthole_api::json_stream::{JsonStream, MAX_VALUE_BYTES, line};
use porthole_api::model::{Exec, ExecEvent, ExecInput, KillQuery, OutputQuery, Process};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::http::extract::{Body, Id, NamedCall, Parameters, bad_json};
use crate::http::middleware::BODY_TIMEOUT;
use crate::http::responses::{Created, Reply, created, json_lines};
use crate::ops::guest::files::Files;
use crate::ops::guest::programs::{self, Input};

/// Run a program, and wake the sandbox if it sleeps. Closing the connection kills the program. Each value in the body
/// can have 8 MiB.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/exec", tag = "sandboxes", params(("name" = String, Path)),
    request_body = Exec, responses((status = 200, body = ExecEvent, content_type = "application/x-ndjson"), Error))]
pub(crate) async fn exec(call: NamedCall, headers: HeaderMap, body: axum::body::Body) -> Result<Response> {
    let mut values = JsonStream::new(body);
    let exec = next_value(&mut values).await?.unwrap_or_default();
    Ok(respond(programs::run(&call.leader, call.name, exec, input(&headers, values).await?).await?))
}

/// Read the latest output of the sandbox's command, and its exit status if it has exited.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/output", tag = "sandboxes", params(("name" = String, Path)),
    responses((status = 200, body = [u8], content_type = "application/octet-stream"), Error))]
pub(crate) async fn read_command_output(call: NamedCall) -> Result<impl IntoResponse> {
    let output = Files { leader: &call.leader, sandbox: call.name, options: Default::default() }
        .command_output()
        .await?;
    Ok(([(CONTENT_TYPE, "application/octet-stream")], axum::body::Body::from_stream(output)))
}

/// Start a program in the background. It runs until it exits or the sandbox stops, and does not keep the sandbox awake.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/processes", tag = "processes", params(("name" = String, Path)),
    request_body = Exec, responses((status = 201, body = Process), Error))]
pub(crate) async fn start_process(call: NamedCall, Body(exec): Body<Exec>) -> Result<Created<Process>> {
    programs::start(&call.leader, call.name, exec).await.map(created)
}

/// List the background processes that run, and the latest that have exited.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/processes", tag = "processes", params(("name" = String, Path)),
    responses((status = 200, body = Vec<Process>), Error))]
pub(crate) async fn list_processes(call: NamedCall) -> Reply<Vec<Process>> {
    programs::list(&call.leader, call.name).await.map(Json)
}

/// Show a background process.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/processes/{id}", tag = "processes",
    params(("name" = String, Path), ("id" = String, Path)), responses((status = 200, body = Process), Error))]
pub(crate) async fn get_process(call: NamedCall, Id(id): Id) -> Reply<Process> {
    programs::show(&call.leader, call.name, id).await.map(Json)
}

/// Send a signal to a background process and its process group. The process's output is kept.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/processes/{id}", tag = "processes",
    params(("name" = String, Path), ("id" = String, Path), KillQuery), responses((status = 200, body = Process), Error))]
pub(crate) async fn kill_process(
    call: NamedCall,
    Id(id): Id,
    Parameters(query): Parameters<KillQuery>,
) -> Reply<Process> {
    programs::kill(&call.leader, call.name, id, query.signal).await.map(Json)
}

/// Read or follow a background process's output, of which the last MiB is kept.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/processes/{id}/output", tag = "processes",
    params(("name" = String, Path), ("id" = String, Path), OutputQuery),
    responses((status = 200, body = ExecEvent, content_type = "application/x-ndjson"), Error))]
pub(crate) async fn read_process_output(
    call: NamedCall,
    Id(id): Id,
    Parameters(query): Parameters<OutputQuery>,
) -> Result<Response> {
    let input = Input { first: None, rest: JsonStream::new(axum::body::Body::empty()) };
    Ok(respond(programs::attach(&call.leader, call.name, id, query.follow, input).await?))
}

/// Follow a background process's output, and send it any number of input values. Neither the end of the body nor
/// closing the connection affects the process.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/processes/{id}/attach", tag = "processes",
    params(("name" = String, Path), ("id" = String, Path)), request_body = ExecInput,
    responses((status = 200, body = ExecEvent, content_type = "application/x-ndjson"), Error))]
pub(crate) async fn attach_to_process(
    call: NamedCall,
    Id(id): Id,
    headers: HeaderMap,
    body: axum::body::Body,
) -> Result<Response> {
    let input = input(&headers, JsonStream::new(body)).await?;
    Ok(respond(programs::attach(&call.leader, call.name, id, true, input).await?))
}

/// Input is normally read while the program runs. But a body that is declared to be large may hold one value that is
/// too large, and that is better refused before the program starts.
async fn input(headers: &HeaderMap, mut rest: JsonStream<axum::body::Body>) -> Result<Input> {
    let length = headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
    let first = if length > Some(MAX_VALUE_BYTES) { next_value(&mut rest).await? } else { None };
    Ok(Input { first, rest })
}

async fn next_value<T: DeserializeOwned>(values: &mut JsonStream<axum::body::Body>) -> Result<Option<T>> {
    let value = timeout(BODY_TIMEOUT, values.next()).await.unwrap_or(Ok(None));
    value.map_err(
        |error| if values.is_over_limit() { Error::TooLarge(error.to_string()) } else { bad_json(&error) },
    )
}

fn respond(events: impl Stream<Item = ExecEvent> + Send + 'static) -> Response {
    json_lines(events.map(|event| Ok(line(&event))))
}
