//! Turns results and errors into HTTP responses.

use std::collections::BTreeMap;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::StatusCode;
use http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use porthole_api::json_stream::line;
use porthole_api::model::Problem;
use porthole_wire::host::Refusal;
use serde::Serialize;
use utoipa::openapi::{self, Content, Ref, RefOr, ResponseBuilder};

use crate::error::{Error, Result};
use crate::ops::sandboxes::create::Creation;

pub(super) const JSON_LINES: &str = "application/x-ndjson";
const PROBLEM_JSON: &str = "application/problem+json";

/// The response of a route that returns `T` as JSON, with status 200.
pub(super) type Reply<T> = Result<Json<T>>;
/// A response with status 201.
pub(super) type Created<T> = (StatusCode, Json<T>);

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (status, code) = match &self {
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
            Self::Forbidden(_) => (StatusCode::FORBIDDEN, "forbidden"),
            Self::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable"),
            Self::Draining | Self::NoLeader => (StatusCode::SERVICE_UNAVAILABLE, "control_unavailable"),
            Self::Invalid(_) => (StatusCode::BAD_REQUEST, "invalid"),
            Self::NotFound(_) | Self::Host(Refusal::NoSandbox) => (StatusCode::NOT_FOUND, "not_found"),
            Self::Conflict(_) | Self::Host(Refusal::Conflict(_)) => (StatusCode::CONFLICT, "conflict"),
            Self::Host(
                Refusal::Failed(_)
                | Refusal::HookFailed(_)
                | Refusal::InDoubt(_)
                | Refusal::PortClosed { .. },
            ) => (StatusCode::UNPROCESSABLE_ENTITY, "sandbox_failed"),
            Self::Host(Refusal::Quarantined) => (StatusCode::CONFLICT, "quarantined"),
            Self::Host(Refusal::WakeDisabled | Refusal::Asleep) => (StatusCode::CONFLICT, "wake_disabled"),
            Self::MigrationFailed(..) => (StatusCode::UNPROCESSABLE_ENTITY, "move_failed"),
            Self::PullFailed(_) => (StatusCode::UNPROCESSABLE_ENTITY, "pull_failed"),
            Self::Gone(_) => (StatusCode::GONE, "gone"),
            Self::Host(Refusal::HostUnavailable) => (StatusCode::SERVICE_UNAVAILABLE, "host_unavailable"),
            Self::Overloaded | Self::Host(Refusal::Overloaded | Refusal::OutOfMemory(_)) => {
                (StatusCode::SERVICE_UNAVAILABLE, "overloaded")
            }
            Self::Host(Refusal::Timeout) => (StatusCode::GATEWAY_TIMEOUT, "timeout"),
            Self::QuotaExceeded(..) => (StatusCode::FORBIDDEN, "quota_exceeded"),
            Self::DomainUnproven(_) => (StatusCode::FORBIDDEN, "domain_unproven"),
            Self::TooManyCalls(_) | Self::RateExceeded(_) | Self::TooManyWaiting => {
                (StatusCode::TOO_MANY_REQUESTS, "rate_limited")
            }
            Self::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::DiskFull | Self::Host(Refusal::DiskFull(_)) => {
                (StatusCode::INSUFFICIENT_STORAGE, "disk_full")
            }
            Self::Internal(error) => {
                tracing::error!("{error:#}");
                (StatusCode::INTERNAL_SERVER_ERROR, "internal")
            }
        };
        let challenge = matches!(self, Self::Unauthorized).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        (challenge, problem(status, code, self.to_string())).into_response()
    }
}

pub(crate) fn problem(status: StatusCode, code: &str, detail: String) -> Response {
    let title = status.canonical_reason().unwrap_or_default().into();
    let problem = Problem { status: status.as_u16(), code: code.into(), title, detail };
    // The extension lets an outer layer answer in another API's format.
    (status, [(CONTENT_TYPE, PROBLEM_JSON)], Extension(problem.clone()), Json(problem)).into_response()
}

impl utoipa::IntoResponses for Error {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        let content = Content::new(Some(Ref::from_schema_name("Problem")));
        let response = ResponseBuilder::new().description("Refused or failed").content(PROBLEM_JSON, content);
        [("default".into(), response.into())].into()
    }
}

impl<T: Serialize> IntoResponse for Creation<T> {
    fn into_response(self) -> Response {
        self.applied.respond(if self.is_repeat { StatusCode::OK } else { StatusCode::CREATED })
    }
}

pub(super) fn created<T>(body: T) -> Created<T> {
    (StatusCode::CREATED, Json(body))
}

pub(super) fn json_lines(lines: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Response {
    ([(CONTENT_TYPE, JSON_LINES)], Body::from_stream(lines)).into_response()
}

/// Streams each page as one chunk, with one value on each line.
pub(super) fn json_pages<T: Serialize>(
    pages: impl Stream<Item = Result<Vec<T>>> + Send + 'static,
) -> Response {
    json_lines(pages.map_ok(|page| Vec::from_iter(page.iter().map(line)).concat().into()))
}
