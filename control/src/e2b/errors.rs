//! Errors in E2B's formats. The routes fail as Porthole's own do, and a layer around them translates the response.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::{StatusCode, Uri};
use porthole_api::model::Problem;
use serde_json::{Value, json};

use super::connect_rpc;
use crate::http::{REQUEST_ID, problem};

/// The SDKs recognise a sandbox that is not running by these words.
const NOT_RUNNING: &str = "The sandbox was not found: it is paused, or has been killed";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Control,
    /// The guest API's plain HTTP routes.
    Files,
    Unary,
    Stream,
}

pub(super) async fn translate(State(format): State<Format>, mut response: Response) -> Response {
    let Some(Problem { code, detail, .. }) = response.extensions_mut().remove() else { return response };
    let (status, message) = match (&*code, format) {
        ("unauthorized", Format::Control) => (
            StatusCode::UNAUTHORIZED,
            "the API key is not valid; `porthole e2b env` prints E2B_API_KEY".into(),
        ),
        ("unauthorized", _) => {
            (StatusCode::UNAUTHORIZED, "the access token is not valid; connect to the sandbox again".into())
        }
        ("wake_disabled", Format::Files | Format::Unary | Format::Stream) => {
            (StatusCode::BAD_GATEWAY, NOT_RUNNING.into())
        }
        _ => (response.status(), detail),
    };
    let error = connect_rpc::error(connect_code(status, &code), &message);
    let mut translated = match format {
        Format::Control | Format::Files => (status, Json(rest_error(status, &message))).into_response(),
        Format::Unary => (status, Json(error)).into_response(),
        Format::Stream => connect_rpc::failed_stream(error),
    };
    if let Some(id) = response.headers_mut().remove(REQUEST_ID) {
        translated.headers_mut().insert(REQUEST_ID, id);
    }
    translated
}

fn rest_error(status: StatusCode, message: &str) -> Value {
    json!({ "code": status.as_u16(), "message": message })
}

fn connect_code(status: StatusCode, code: &str) -> &'static str {
    match status.as_u16() {
        _ if code == "already_exists" => "already_exists",
        400 | 413 => "invalid_argument",
        401 => "unauthenticated",
        403 => "permission_denied",
        404 => "not_found",
        409 => "failed_precondition",
        429 | 507 => "resource_exhausted",
        501 => "unimplemented",
        502 | 503 => "unavailable",
        504 => "deadline_exceeded",
        _ => "internal",
    }
}

pub(super) fn not_running() -> Response {
    problem(StatusCode::BAD_GATEWAY, "not_running", NOT_RUNNING.into())
}

/// Answers every route of the control API that is not served.
pub(super) async fn unsupported(uri: Uri) -> Response {
    let has = |word| uri.path().split('/').any(|segment| segment == word);
    let advice = if has("templates") {
        "Porthole builds no templates: build an OCI image, add it with `porthole image add NAME SOURCE`, and use NAME \
         as the template"
    } else if has("volumes") {
        "Porthole has no volumes: keep the data in a paused sandbox or a snapshot, or write it as files"
    } else if has("secrets") {
        "Porthole keeps its own secrets: store one with `porthole secret set`, and inject it in the sandbox's policy"
    } else if has("logs") {
        "Porthole keeps other logs: see `porthole log`, `porthole events` and `porthole audit`"
    } else {
        "Porthole does not serve this part of E2B's API; its own API is described at /openapi.json"
    };
    problem(StatusCode::NOT_IMPLEMENTED, "not_supported", advice.into())
}
