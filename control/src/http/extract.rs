//! Extractors for the parts of a request. They reject a malformed request with the API's own error format.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request, State};
use http::request::Parts;
use porthole_config::document::reword;
use porthole_config::{Name, ScopedName};
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::rights::Caller;

pub(super) const MAX_BODY_BYTES: usize = 8 << 20;

pub(super) type Shared = State<Arc<Leader>>;

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts.extensions.get().cloned().ok_or(Error::Unauthorized)
    }
}

/// The tenant in which the request's names are looked up.
#[derive(Clone)]
pub(super) struct Tenant(pub(super) Name);

impl<S: Sync> FromRequestParts<S> for Tenant {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts.extensions.get().cloned().ok_or(Error::Unauthorized)
    }
}

/// The path's `{name}`, within the caller's tenant.
pub(super) struct Subject(pub(super) ScopedName);

impl<S: Send + Sync> FromRequestParts<S> for Subject {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Tenant(tenant) = Tenant::from_request_parts(parts, state).await?;
        Ok(Self(ScopedName { tenant, name: segment(parts, "name").await?.parse()? }))
    }
}

/// The path's `{number}`.
pub(super) struct Number<T>(pub(super) T);

impl<S: Sync, T: FromStr> FromRequestParts<S> for Number<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let text = segment(parts, "number").await?;
        text.parse().map(Self).map_err(|_| Error::Invalid(format!("{text:?} is not a number")))
    }
}

/// The path's `{id}`.
pub(super) struct Id(pub(super) String);

impl<S: Sync> FromRequestParts<S> for Id {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        segment(parts, "id").await.map(Self)
    }
}

async fn segment(parts: &mut Parts, name: &str) -> Result<String> {
    let Path(mut segments) = Path::<HashMap<String, String>>::from_request_parts(parts, &())
        .await
        .map_err(|rejection| Error::Invalid(rejection.body_text()))?;
    Ok(segments.remove(name).unwrap_or_default())
}

/// The query string.
pub(super) struct Parameters<T>(pub(super) T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Parameters<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let Query(parameters) = Query::try_from_uri(&parts.uri).map_err(|rejection| {
            Error::Invalid(reword(rejection.body_text().rsplit(": ").next().unwrap_or_default()))
        })?;
        Ok(Self(parameters))
    }
}

/// A JSON body, whatever its `Content-Type` says.
pub(super) struct Body<T>(pub(super) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        serde_json::from_slice(&read_body(request).await?).map(Self).map_err(|error| bad_json(&error))
    }
}

async fn read_body(request: Request) -> Result<Bytes> {
    Bytes::from_request(request, &()).await.map_err(|rejection| match rejection.status() {
        http::StatusCode::PAYLOAD_TOO_LARGE => Error::TooLarge(MAX_BODY_BYTES),
        _ => Error::Invalid(rejection.body_text()),
    })
}

pub(super) fn bad_json(error: &serde_json::Error) -> Error {
    Error::Invalid(format!("the request's body is not valid: {}", reword(&error.to_string())))
}
