//! The outcome of a request: an error, or a change with the roles that have not confirmed it.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use porthole_config::Name;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::hosts::RoleInstance;

/// Why a request was refused (RFC 9457).
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub status: u16,
    pub code: String,
    pub title: String,
    pub detail: String,
}

/// The response to a change. Status 200 means that every role has applied the change.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Applied<T> {
    #[serde(flatten)]
    pub result: T,
    /// With status 202: the roles that have not confirmed the change, in a cluster as `edge on NAME`. The change is
    /// stored, and these roles apply it when they reconnect.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<String>)]
    pub unconfirmed: Vec<RoleInstance>,
}

/// The name of the changed object.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Named {
    pub name: Name,
}

impl<T: Serialize> IntoResponse for Applied<T> {
    fn into_response(self) -> Response {
        self.respond(StatusCode::OK)
    }
}

impl<T: Serialize> Applied<T> {
    /// Responds with 202 if any role has not confirmed the change.
    pub fn respond(self, when_confirmed: StatusCode) -> Response {
        let status = if self.unconfirmed.is_empty() { when_confirmed } else { StatusCode::ACCEPTED };
        (status, Json(self)).into_response()
    }
}

impl<T> Applied<T> {
    /// A result that no role still has to confirm.
    pub fn everywhere(result: T) -> Self {
        Self { result, unconfirmed: Vec::new() }
    }

    pub fn with<U>(self, result: U) -> Applied<U> {
        self.map(|_| result)
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Applied<U> {
        Applied { result: change(self.result), unconfirmed: self.unconfirmed }
    }
}
