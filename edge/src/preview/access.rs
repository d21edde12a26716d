//! The access check that every request must pass before it may wake or reach a sandbox.

use std::sync::Arc;

use http::header::{ORIGIN, REFERER};
use http::request::Parts;
use http::{HeaderName, Method, Uri};
use porthole_config::{Name, Port};
use porthole_runtime::token::{Claims, PARAMETER, Rejection};
use porthole_wire::watch::SandboxQuery;

use super::address::PreviewAddress;
use super::authorization::{Authorization, is_public};
use super::backend::Backend;
use super::headers::{FetchMetadata, header_value};
use super::state::EdgeState;
use crate::proxy::failure::{Code, Failure};

/// Proof that a request has passed the access check. Only this module can create a grant, and every dial requires
/// one.
pub(super) struct Grant {
    backend: Arc<Backend>,
    authorization: Arc<Authorization>,
}

impl Grant {
    fn new(backend: Arc<Backend>, authorization: Authorization) -> Self {
        Self { backend, authorization: Arc::new(authorization) }
    }

    pub(super) fn backend(&self) -> &Backend {
        &self.backend
    }

    pub(super) fn authorization(&self) -> &Arc<Authorization> {
        &self.authorization
    }
}

pub(super) struct Credential {
    pub(super) token: String,
    pub(super) source: TokenSource,
}

/// Where a request carried its token. `Link` is the URL's query.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenSource {
    Header,
    Link,
    Cookie,
}

/// Removes every token from a request, and returns the token with the highest priority: header, then query, then
/// session cookie.
pub(super) fn take_credential(
    head: &mut Parts,
    token_headers: &[HeaderName],
    session: Option<String>,
) -> Option<Credential> {
    let mut in_header = None;
    for name in token_headers {
        in_header = in_header.or(head.headers.remove(name));
    }
    let in_link =
        head.uri.path_and_query().and_then(|target| without_token(target.as_str())).map(|(token, rest)| {
            head.uri = Uri::try_from(rest).unwrap_or_default();
            token
        });
    if let Some((_, rest)) = FetchMetadata(&head.headers).header(REFERER).and_then(without_token) {
        head.headers.insert(REFERER, header_value(rest));
    }

    let in_header = in_header.map(|token| str::from_utf8(token.as_bytes()).unwrap_or("\0").to_owned());
    [(in_header, TokenSource::Header), (in_link, TokenSource::Link), (session, TokenSource::Cookie)]
        .into_iter()
        .find_map(|(token, source)| {
            Some(Credential { token: token.filter(|token| !token.is_empty())?, source })
        })
}

/// Picks this preview's token out of cookies of the same name, so that a cookie that another sandbox has planted does
/// not lock the visitor out. The result still has to pass [`check`].
pub(super) async fn pick_token(
    state: &EdgeState,
    preview: &PreviewAddress<'_>,
    tokens: &[String],
) -> Option<String> {
    for token in tokens {
        if verify(state, token).await.is_ok_and(|(backend, claims)| is_for(preview, &backend, &claims)) {
            return Some(token.clone());
        }
    }
    tokens.first().cloned()
}

fn is_for(preview: &PreviewAddress<'_>, backend: &Backend, claims: &Claims) -> bool {
    backend.route().label == preview.label && claims.ports.contains(&preview.port)
}

/// Splits a URL into the token in its query and the remainder, which is otherwise unchanged byte for byte.
fn without_token(url: &str) -> Option<(String, String)> {
    let (start, query) = url.split_once('?')?;
    let token_in = |pair: &str| Some(pair.strip_prefix(PARAMETER)?.strip_prefix('=')?.to_owned());
    let token = query.split('&').find_map(token_in)?;
    let rest: Vec<_> = query.split('&').filter(|pair| token_in(pair).is_none()).collect();
    Some((token, if rest.is_empty() { start.to_owned() } else { format!("{start}?{}", rest.join("&")) }))
}

/// Admits an HTTP request that has a valid token, or is for a public port.
pub(super) async fn check(
    state: &EdgeState,
    preview: &PreviewAddress<'_>,
    credential: Option<&Credential>,
    head: &Parts,
) -> Result<Grant, Failure> {
    let grant = |backend, claims| {
        let domain = preview.custom_domain.clone();
        Grant::new(backend, Authorization { port: preview.port, claims, ssh_key: None, domain })
    };
    match check_token(state, preview, credential, head).await {
        Ok((backend, claims)) => Ok(grant(backend, Some(claims))),
        Err(failure) => {
            let query = || SandboxQuery::PublicPort { label: preview.label.clone(), port: preview.port };
            match state.directory.find(|all| all.by_label(&preview.label), query).await? {
                Some(backend) if is_public(&backend.route(), preview.port) => Ok(grant(backend, None)),
                _ => Err(failure),
            }
        }
    }
}

/// Admits an SSH login whose user name is a token for port 22.
pub(super) async fn check_ssh_token(state: &EdgeState, token: &str) -> Option<Grant> {
    let (backend, claims) =
        verify(state, token).await.ok().filter(|(_, claims)| claims.ports.contains(&Port::SSH))?;
    let authorization = Authorization { port: Port::SSH, claims: Some(claims), ssh_key: None, domain: None };
    Some(Grant::new(backend, authorization))
}

/// Admits an SSH login with a key that is registered for the sandbox. `user` is the sandbox's name or id.
pub(super) async fn check_ssh_key(state: &EdgeState, user: &str, fingerprint: String) -> Option<Grant> {
    // A sandbox's id is also a valid `Name`.
    let user = user.parse::<Name>().ok()?;
    let query = || SandboxQuery::SshKey { user: user.to_string(), fingerprint: fingerprint.clone() };
    let backend = state.directory.find(|all| all.by_login(user.as_str()), query).await.ok()??;
    let authorization =
        Authorization { port: Port::SSH, claims: None, ssh_key: Some(fingerprint), domain: None };
    authorization.is_valid(&backend.route()).then(|| Grant::new(backend, authorization))
}

/// Verifies a token before looking its sandbox up, so that an invalid token reveals nothing about any sandbox.
async fn verify(state: &EdgeState, token: &str) -> Result<(Arc<Backend>, Arc<Claims>), Failure> {
    const INVALID: &str = "The token is not valid, or has been revoked. Ask for a new link.";
    let verifier = state.directory.verifier()?;
    let verified = match state.issuers.cached(token).map_or_else(|| verifier.verify(token), Ok) {
        Err(Rejection::Invalid) => Box::pin(state.issuers.verify(token)).await?,
        verified => verified,
    };
    let claims = verified.map_err(|rejection| match rejection {
        Rejection::Invalid => Code::TokenInvalid.because(INVALID),
        Rejection::Expired => Code::TokenExpired.because("Ask for a new link."),
    })?;
    let backend = state.directory.find_by_id(&claims.sandbox).await?;
    let backend = backend.ok_or(Code::SandboxNotFound.because("The sandbox has been deleted."))?;
    if claims.is_revoked(&backend.route().revocations) {
        return Err(Code::TokenInvalid.because(INVALID));
    }
    Ok((backend, claims))
}

async fn check_token(
    state: &EdgeState,
    preview: &PreviewAddress<'_>,
    credential: Option<&Credential>,
    head: &Parts,
) -> Result<(Arc<Backend>, Arc<Claims>), Failure> {
    let Some(credential) = credential else {
        // Before control's first snapshot the edge cannot tell whether the port is public, so the response is 503 and
        // not 401.
        state.directory.verifier()?;
        return Err(Code::TokenMissing.because("Open it with its link, or send a token in X-Porthole-Token."));
    };
    let (backend, claims) = verify(state, &credential.token).await?;
    if !is_for(preview, &backend, &claims) {
        return Err(Code::Forbidden.because("The token is for another sandbox or port."));
    }
    if credential.source == TokenSource::Cookie && !may_use_cookie(state, preview, head) {
        return Err(Code::Forbidden.because("Another site cannot use your access to this preview."));
    }
    Ok((backend, claims))
}

/// The defence against cross-site request forgery. A browser sends the session cookie whichever page makes the
/// request, and `SameSite` cannot tell one sandbox from another. So the cookie counts only if the visitor, or one of
/// the sandbox's own pages, made the request.
fn may_use_cookie(state: &EdgeState, preview: &PreviewAddress<'_>, head: &Parts) -> bool {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_token_is_removed_from_a_query() {
        for (url, rest) in [
            ("/?porthole_token=T", Some("/")),
            ("/a?x=%20+&&porthole_token=T&y&porthole_token=U", Some("/a?x=%20+&&y")),
            ("/a?my_porthole_token=T&porthole_tokens=T", None),
            ("/porthole_token=T", None),
        ] {
            assert_eq!(without_token(url), rest.map(|rest| ("T".to_owned(), rest.to_owned())), "{url}");
        }
    }
}
