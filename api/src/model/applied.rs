//! Turns the result of a change into a response: 202 while a role has not confirmed the change.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde::Serialize;

use super::Applied;

impl<T: Serialize> IntoResponse for Applied<T> {
    fn into_response(self) -> Response {
        self.answer(StatusCode::OK)
    }
}

impl<T: Serialize> Applied<T> {
    pub fn answer(self, when_confirmed: StatusCode) -> Response {
        (if self.unconfirmed.is_empty() { when_confirmed } else { StatusCode::ACCEPTED }, Json(self))
            .into_response()
    }
}

impl<T> Applied<T> {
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
