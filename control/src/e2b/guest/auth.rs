//! Authenticates a call of the guest API, by its access token or its signed URL, as a call with the token's API key.

use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{Context, SHA256};
use axum::extract::{FromRequestParts, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use http::header::{ACCESS_CONTROL_ALLOW_ORIGIN, AUTHORIZATION};
use http::request::Parts;
use http::{HeaderValue, Method, StatusCode};
use jiff::Timestamp;
use porthole_api::model::TENANT_HEADER;
use porthole_config::ScopedName;
use porthole_wire::helper::Options;
use serde::Deserialize;

use crate::e2b::state::E2b;
use crate::e2b::{access_tokens, call, describe, errors, templates};
use crate::error::{Error, Result};
use crate::http::extract::Parameters;
use crate::http::{Connection, PresentedKey, problem};
use crate::ops::guest::files::Files;
use crate::store::{KeyDigest, SandboxRow};
use crate::write_queue::LaneKey;

/// The query of `/files`.
#[derive(Deserialize)]
pub(in crate::e2b) struct FileQuery {
    pub(super) path: Option<String>,
    username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

/// An authorised call of the guest API.
#[derive(Clone)]
pub(in crate::e2b) struct GuestCall {
    pub(super) e2b: Arc<E2b>,
    pub(super) sandbox: ScopedName,
    pub(super) id: String,
    pub(super) user: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for GuestCall {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts.extensions.remove().ok_or(Error::Unauthorized)
    }
}

impl GuestCall {
    pub(super) fn options(&self) -> Options {
        let (user, preferred_user) = (self.user.clone(), Some(templates::USER.into()));
        Options { user, preferred_user, creates_folders_anywhere: true, ..Options::default() }
    }

    pub(super) fn files(&self) -> Files<'_> {
        Files { leader: &self.e2b.leader, sandbox: self.sandbox.clone(), options: self.options() }
    }
}

pub(in crate::e2b) async fn present_access_token(
    State(e2b): State<Arc<E2b>>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let (mut head, body) = request.into_parts();
    let Parameters::<FileQuery>(query) = Parameters::from_request_parts(&mut head, &()).await?;
    let is_signed = query.signature.is_some() && head.uri.path() == "/files";
    if is_signed && query.signature_expiration.is_some_and(|time| time < Timestamp::now().as_second()) {
        return Ok(problem(StatusCode::UNAUTHORIZED, "expired", "signature is already expired".into()));
    }
    // Only the query is signed, so no header may choose the user.
    let (token, user) = match is_signed {
        true => (token_that_signed(&e2b, &head.method, &query).await?, query.username),
        false => {
            (header(&head, "x-access-token").map(String::from), query.username.or_else(|| basic_user(&head)))
        }
    };
    let verified = match token {
        Some(token) => verify(&e2b, token).await,
        None => Err(Error::Unauthorized),
    };
    if let (Err(Error::Unauthorized), Some(connection)) = (&verified, head.extensions.get::<Connection>()) {
        connection.note_bad_key();
    }
    let (key, Some(row)) = verified? else { return Ok(errors::not_running()) };
    if header(&head, "e2b-sandbox-id").is_some_and(|named| named != row.label) {
        return Err(Error::Unauthorized);
    }

    // The route has been chosen. The new path tells the audit log which sandbox the call is for.
    let target = format!(
        "/e2b/sandboxes/{}{}",
        row.label,
        head.uri.path_and_query().map_or("", |target| target.as_str())
    );
    head.uri = target.parse().map_err(|_| Error::Invalid("the URL is too long".into()))?;
    head.headers.insert(TENANT_HEADER, row.name.tenant.as_str().parse().map_err(anyhow::Error::new)?);
    head.extensions.insert(PresentedKey(key));
    head.extensions.insert(GuestCall {
        e2b,
        sandbox: row.name,
        id: row.label,
        user: user.filter(|user| !user.is_empty()),
    });
    let mut response = next.run(Request::from_parts(head, body)).await;
    if is_signed {
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    }
    Ok(response)
}

/// A token that is not known to have been issued waits in a lane of its own kind.
async fn verify(e2b: &E2b, token: String) -> Result<(KeyDigest, Option<SandboxRow>)> {
    let queue = &e2b.leader.queue;
    let key = match e2b.issued_tokens.key_of(&token) {
        Some(digest) => queue.api_key(&digest).await?,
        None => None,
    };
    let lane = queue.lanes.admit(key.map_or(LaneKey::Anonymous, |key| LaneKey::Calls(key.row.tenant)))?;
    lane.run(queue.read(move |tx| access_tokens::verify(tx, &token))).await
}

/// A signature is `v1_` and the SHA-256 of `PATH:OPERATION:USER:TOKEN`, with `:EXPIRY` if the URL has one.
async fn token_that_signed(e2b: &E2b, method: &Method, query: &FileQuery) -> Result<Option<String>> {
    let signature = query.signature.as_deref().and_then(|signature| signature.strip_prefix("v1_"));
    let Some(Ok(signature)) = signature.map(|text| BASE64_STANDARD_NO_PAD.decode(text)) else {
        return Ok(None);
    };
    let [path, user] = [&query.path, &query.username].map(|text| text.as_deref().unwrap_or_default());
    // With a colon in the user's name, one text could stand for another path or operation.
    if user.contains(':') {
        return Ok(None);
    }
    let operation = if method == Method::POST { "write" } else { "read" };
    let mut start = Context::new(&SHA256);
    start.update(format!("{path}:{operation}:{user}:").as_bytes());
    let expiry = query.signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
    let has_signed = |token: &str| {
        let mut text = start.clone();
        [token, &expiry].iter().for_each(|part| text.update(part.as_bytes()));
        verify_slices_are_equal(text.finish().as_ref(), &signature).is_ok()
    };
    e2b.issued_tokens.find(has_signed).await
}

pub(super) fn header<'a>(head: &'a Parts, name: &str) -> Option<&'a str> {
    head.headers.get(name)?.to_str().ok()
}

fn basic_user(head: &Parts) -> Option<String> {
    let credentials =
        BASE64_STANDARD.decode(header(head, AUTHORIZATION.as_str())?.strip_prefix("Basic ")?).ok()?;
    Some(String::from_utf8_lossy(&credentials).split(':').next()?.into())
}

/// Never wakes the sandbox.
pub(in crate::e2b) async fn health(call: GuestCall) -> Result<Response> {
    match call::current(&call.e2b, call.sandbox.tenant, &call.id).await {
        Ok(sandbox) if describe::is_running(&sandbox.row) => Ok(StatusCode::NO_CONTENT.into_response()),
        Ok(_) | Err(Error::NotFound(_)) => Ok(errors::not_running()),
        Err(error) => Err(error),
    }
}
