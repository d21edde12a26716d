//! The access check that every request must pass before it may wake or reach a sandbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http::Method;
use http::header::ORIGIN;
use http::request::Parts;
use porthole_config::{Name, Port};
use porthole_runtime::token::{Claims, Rejection};
use porthole_wire::watch::SandboxQuery;

use super::address::PreviewAddress;
use super::authorization::{Authorization, Basis, is_still_shared};
use super::backend::Backend;
use super::credentials::{Credential, Credentials, TokenSource};
use super::headers::FetchMetadata;
use super::state::EdgeState;
use crate::proxy::failure::{Code, Failure};

/// Proof that a request has passed the access check. Only this module can create a grant, and every dial requires
/// one.
pub(super) struct Grant {
    backend: Arc<Backend>,
    authorization: Arc<Authorization>,
    has_woken: AtomicBool,
}

impl Grant {
    fn new(backend: Arc<Backend>, authorization: Authorization) -> Self {
        Self { backend, authorization: Arc::new(authorization), has_woken: AtomicBool::new(false) }
    }

    pub(super) fn backend(&self) -> &Arc<Backend> {
        &self.backend
    }

    pub(super) fn authorization(&self) -> &Arc<Authorization> {
        &self.authorization
    }

    /// Records that the request has had to wake the sandbox.
    pub(super) fn mark_woken(&self) {
        self.has_woken.store(true, Ordering::Relaxed);
    }

    pub(super) fn has_woken(&self) -> bool {
        self.has_woken.load(Ordering::Relaxed)
    }
}

/// Picks this preview's token out of cookies of the same name, so that a cookie that another sandbox has planted does
/// not lock the visitor out. The result still has to pass [`check`].
pub(super) async fn pick_token(
    state: &EdgeState,
    preview: &PreviewAddress,
    tokens: &[String],
) -> Option<String> {
    for token in tokens {
        if verify_for(state, preview, token).await.is_ok() {
            return Some(token.clone());
        }
    }
    tokens.first().cloned()
}

/// Admits an HTTP request that has a valid token, or is for a public port or path. Returns the token that admitted it.
/// A failure is that of the first token.
pub(super) async fn check<'a>(
    state: &EdgeState,
    preview: &PreviewAddress,
    credentials: &'a Credentials,
    head: &Parts,
) -> Result<(Grant, Option<&'a Credential>), Failure> {
    let authorize =
        |basis| Authorization { port: preview.port, basis, domain: preview.custom_domain.clone() };
    let mut first_failure = None;
    for credential in &credentials.0 {
        let Some(credential) = credential else { continue };
        match check_token(state, preview, credential, head).await {
            Ok((backend, claims)) => {
                return Ok((Grant::new(backend, authorize(Basis::Token(claims))), Some(credential)));
            }
            Err(failure) => _ = first_failure.get_or_insert(failure),
        }
    }
    // Before control's first snapshot the edge cannot tell whether the port is public, so the response is 503 and not
    // 401.
    state.directory.verifier()?;
    if let Some(backend) = state.directory.find_by_label(&preview.label, preview.port).await? {
        let route = backend.route();
        let is_public = route.is_port_public(preview.port);
        let authorization =
            authorize(if is_public { Basis::PublicPort } else { Basis::PublicPath(head.uri.path().into()) });
        if authorization.is_valid(&route) {
            return Ok((Grant::new(backend, authorization), None));
        }
    }
    Err(first_failure.unwrap_or_else(|| {
        Code::TokenMissing.because(match FetchMetadata(&head.headers).is_navigation() {
            true => state.ask_for("a link"),
            false => "Open it with its link, or send a token in X-Porthole-Token.".into(),
        })
    }))
}

/// Admits an SSH login whose user name is a token for port 22.
pub(super) async fn check_ssh_token(state: &EdgeState, token: &str) -> Option<Grant> {
    let (backend, claims) =
        verify(state, token).await.ok().filter(|(_, claims)| claims.ports.contains(&Port::SSH))?;
    let authorization = Authorization { port: Port::SSH, basis: Basis::Token(claims), domain: None };
    Some(Grant::new(backend, authorization))
}

/// Admits an SSH login with a key that is registered for the sandbox. `user` is the sandbox's name or id.
pub(super) async fn check_ssh_key(state: &EdgeState, user: &str, fingerprint: String) -> Option<Grant> {
    // A sandbox's id is also a valid `Name`.
    let user = user.parse::<Name>().ok()?;
    let query = || SandboxQuery::SshKey { user: user.to_string(), fingerprint: fingerprint.clone() };
    let backend = state.directory.find(|all| all.by_login(user.as_str()), query).await.ok()??;
    let authorization = Authorization { port: Port::SSH, basis: Basis::SshKey(fingerprint), domain: None };
    authorization.is_valid(&backend.route()).then(|| Grant::new(backend, authorization))
}

/// Verifies a token before looking its sandbox up, so that an invalid token reveals nothing about any sandbox.
async fn verify(state: &EdgeState, token: &str) -> Result<(Arc<Backend>, Arc<Claims>), Failure> {
    let verifier = state.directory.verifier()?;
    let from_sign_in = state.directory.sign_in_key.load().as_ref().and_then(|key| key.verify_token(token));
    let verified = match from_sign_in
        .or_else(|| state.issuers.cached(token).map(Ok))
        .unwrap_or_else(|| verifier.verify(token))
    {
        Err(Rejection::Invalid) => Box::pin(state.issuers.verify(token)).await?,
        verified => verified,
    };
    let claims = verified.map_err(|rejection| match rejection {
        Rejection::Invalid => invalid(state),
        Rejection::Expired => Code::TokenExpired.because(state.ask_for("a new link")),
    })?;
    let backend = state.directory.find_by_id(&claims.sandbox).await?;
    let backend = backend.ok_or(Code::SandboxNotFound.because("The sandbox has been deleted."))?;
    if claims.is_revoked(&backend.route().revocations) {
        return Err(invalid(state));
    }
    Ok((backend, claims))
}

fn invalid(state: &EdgeState) -> Failure {
    Code::TokenInvalid
        .because(format!("The token is not valid, or has been revoked. {}", state.ask_for("a new link")))
}

/// The claims of a token that is valid for this preview, wherever the request came from.
pub(super) async fn verify_for(
    state: &EdgeState,
    preview: &PreviewAddress,
    token: &str,
) -> Result<(Arc<Backend>, Arc<Claims>), Failure> {
    let (backend, claims) = verify(state, token).await?;
    let route = backend.route();
    if route.label != preview.label || !claims.opens(preview.port) {
        return Err(Code::Forbidden.because("The token is for another sandbox or port."));
    }
    if !is_still_shared(&claims, &route, preview.port) {
        return Err(Code::TokenInvalid.because("This preview is no longer shared with you."));
    }
    Ok((backend, claims))
}

async fn check_token(
    state: &EdgeState,
    preview: &PreviewAddress,
    credential: &Credential,
    head: &Parts,
) -> Result<(Arc<Backend>, Arc<Claims>), Failure> {
    let (backend, claims) = verify_for(state, preview, &credential.token).await?;
    if credential.source == TokenSource::Cookie && !may_use_cookie(state, preview, head) {
        return Err(Code::Forbidden.because("Another site cannot use your access to this preview."));
    }
    Ok((backend, claims))
}

/// The defence against cross-site request forgery. A browser sends the session cookie whichever page makes the
/// request, and `SameSite` cannot tell one sandbox from another. So the cookie counts only if the visitor, or one of
/// the sandbox's own pages, made the request.
fn may_use_cookie(state: &EdgeState, preview: &PreviewAddress, head: &Parts) -> bool {
    let fetch = FetchMetadata(&head.headers);
    if fetch.site_relation() == Some("same-origin")
        || fetch.initiator().is_some_and(|initiator| preview.port_of(initiator).is_some())
    {
        return true;
    }
    if fetch.is_speculative() {
        return false;
    }
    let is_read_only =
        matches!(head.method, Method::GET | Method::HEAD) && !head.headers.contains_key(ORIGIN);
    let is_embedded = || fetch.is_frame_navigation() && fetch.is_from_embedder(&state.settings.embed_origins);
    match (fetch.site_relation(), fetch.initiator()) {
        // The visitor typed the URL or used a bookmark, or the client is not a browser.
        (Some("none") | None, None) => true,
        _ => is_read_only && (fetch.is_top_level() || is_embedded()),
    }
}
