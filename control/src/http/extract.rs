//! Extractors for the parts of a request. They reject a malformed request with the API's own error format.

use std::str::FromStr;
use std::sync::Arc;

use axum::body::{BodyDataStream, Bytes};
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use futures_util::{StreamExt, stream};
use http::request::Parts;
use porthole_config::document::reword;
use porthole_config::{Name, ScopedName};
use serde::de::DeserializeOwned;

use crate::auth::rights::Caller;
use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::store::ApiKeyRow;

pub(crate) const MAX_BODY_BYTES: usize = 8 << 20;

/// An authorised call of the API.
pub(super) struct Call {
    pub(super) leader: Arc<Leader>,
    pub(super) key: ApiKeyRow,
    /// The tenant that the request names, or else the tenant that the key is confined to.
    pub(super) scope: Option<Name>,
    /// The tenant in which the request's names are looked up: `scope`, or else the default tenant.
    pub(super) tenant: Name,
}

impl FromRequestParts<Arc<Leader>> for Call {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, leader: &Arc<Leader>) -> Result<Self> {
        let Caller { key, tenant: scope } = parts.extensions.remove().ok_or(Error::Unauthorized)?;
        let tenant = scope.clone().unwrap_or_else(Name::default_tenant);
        Ok(Self { leader: Arc::clone(leader), key, scope, tenant })
    }
}

/// An authorised call of a route whose first path parameter is `{name}`.
pub(super) struct NamedCall {
    pub(super) leader: Arc<Leader>,
    pub(super) key: ApiKeyRow,
    /// The path's `{name}`, within the call's tenant.
    pub(super) name: ScopedName,
}

impl FromRequestParts<Arc<Leader>> for NamedCall {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, leader: &Arc<Leader>) -> Result<Self> {
        let Call { leader, key, tenant, .. } = Call::from_request_parts(parts, leader).await?;
        let name = path_parameters(parts).await?.into_iter().next().unwrap_or_default().parse()?;
        Ok(Self { leader, key, name: ScopedName { tenant, name } })
    }
}

/// The last path parameter, such as a token's id, a port or a revision's number.
pub(crate) struct Id<T = String>(pub(crate) T);

impl<S: Sync, T: FromStr> FromRequestParts<S> for Id<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let text = path_parameters(parts).await?.pop().unwrap_or_default();
        // `T` is a string, which always parses, or a number.
        text.parse().map(Self).map_err(|_| Error::Invalid(format!("{text:?} is not a number")))
    }
}

async fn path_parameters(parts: &mut Parts) -> Result<Vec<String>> {
    let parameters = Path::from_request_parts(parts, &()).await;
    parameters.map(|Path(values)| values).map_err(|rejection| Error::Invalid(rejection.body_text()))
}

/// The query string.
pub(crate) struct Parameters<T>(pub(crate) T);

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
pub(crate) struct Body<T>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        serde_json::from_slice(&whole_body(request).await?).map(Self).map_err(|error| bad_json(&error))
    }
}

/// Like [`Body`], but an empty body stands for the default.
pub(crate) struct OptionalBody<T>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned + Default> FromRequest<S> for OptionalBody<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        match &whole_body(request).await?[..] {
            [] => Ok(Self(T::default())),
            json => serde_json::from_slice(json).map(Self).map_err(|error| bad_json(&error)),
        }
    }
}

/// Reads the rest of a body that is dropped early. Otherwise a client that is still sending would be reset before it
/// had read the refusal.
pub(crate) fn drained_on_drop(body: axum::body::Body) -> axum::body::Body {
    struct Drain(BodyDataStream);

    impl Drop for Drain {
        fn drop(&mut self) {
            let mut rest = std::mem::replace(&mut self.0, axum::body::Body::empty().into_data_stream());
            tokio::spawn(async move { while let Some(Ok(_)) = rest.next().await {} });
        }
    }

    let mut drain = Drain(body.into_data_stream());
    axum::body::Body::from_stream(stream::poll_fn(move |context| {
        let Drain(chunks) = &mut drain;
        chunks.poll_next_unpin(context)
    }))
}

async fn whole_body(request: Request) -> Result<Bytes> {
    Bytes::from_request(request, &()).await.map_err(|rejection| match rejection.status() {
        http::StatusCode::PAYLOAD_TOO_LARGE => Error::body_too_large(MAX_BODY_BYTES),
        _ => Error::Invalid(rejection.body_text()),
    })
}

pub(crate) fn bad_json(error: &serde_json::Error) -> Error {
    Error::Invalid(format!("the request's body is not valid: {}", reword(&error.to_string())))
}
