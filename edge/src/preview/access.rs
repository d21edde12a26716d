//! The check that every request must pass before it may wake or reach a sandbox.

use std::sync::Arc;

use http::header::{ORIGIN, REFERER};
use http::request::Parts;
use http::{HeaderName, Method, Uri};
use porthole_config::{Name, Port};
use porthole_runtime::token::{Claims, PARAMETER, Rejection};
use porthole_wire::watch::{Route, SandboxQuery};

use super::Shared;
use super::door::Door;
use super::visit::{Fetch, Site, header_value};
use crate::proxy::failure::{Code, Failure};

/// Proof that a request has passed. Only the checks here make one, and nothing is dialled without it.
pub(super) struct Grant {
    door: Arc<Door>,
    pass: Arc<Pass>,
}

/// On what ground a request was let in.
#[derive(PartialEq, Eq)]
pub(super) struct Pass {
    pub(super) port: Port,
    /// With neither these nor a key, it is a visitor to a public port.
    pub(super) claims: Option<Arc<Claims>>,
    /// The fingerprint of a registered key.
    ssh_key: Option<String>,
    /// The customer's name that it came by.
    domain: Option<String>,
}

impl Grant {
    pub(super) fn door(&self) -> &Door {
        &self.door
    }

    pub(super) fn pass(&self) -> &Arc<Pass> {
        &self.pass
    }
}

impl Pass {
    /// Whether that ground still stands.
    pub(super) fn holds(&self, route: &Route) -> bool {
        let leads_here = |domain: &String| {
            route.ports.get(&self.port).is_some_and(|port| port.domains.contains(domain.as_str()))
        };
        self.domain.as_ref().is_none_or(leads_here)
            && match (&self.claims, &self.ssh_key) {
                (Some(claims), _) => !claims.is_revoked(&route.revocations),
                (None, Some(key)) => route.ssh_keys.contains(key),
                (None, None) => is_public(route, self.port),
            }
    }

    /// The ports that the visitor is known to have a right to.
    pub(super) fn ports(&self) -> &[Port] {
        self.claims.as_ref().map_or(std::slice::from_ref(&self.port), |claims| &claims.ports)
    }
}

pub(super) struct Credential {
    pub(super) token: String,
    pub(super) carrier: Carrier,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Carrier {
    Header,
    Link,
    Cookie,
}

/// Removes every token from a request, and returns the one that counts: a header's, else the link's,
/// else the cookie's.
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
    if let Some((_, rest)) = Fetch(&head.headers).header(REFERER).and_then(without_token) {
        head.headers.insert(REFERER, header_value(rest));
    }

    let in_header = in_header.map(|token| str::from_utf8(token.as_bytes()).unwrap_or("\0").to_owned());
    [(in_header, Carrier::Header), (in_link, Carrier::Link), (session, Carrier::Cookie)].into_iter().find_map(
        |(token, carrier)| Some(Credential { token: token.filter(|token| !token.is_empty())?, carrier }),
    )
}

/// The token in a URL's query, and the URL with every other byte as it was.
fn without_token(url: &str) -> Option<(String, String)> {
    let (start, query) = url.split_once('?')?;
    let token_in = |pair: &str| Some(pair.strip_prefix(PARAMETER)?.strip_prefix('=')?.to_owned());
    let token = query.split('&').find_map(token_in)?;
    let rest: Vec<_> = query.split('&').filter(|pair| token_in(pair).is_none()).collect();
    Some((token, if rest.is_empty() { start.to_owned() } else { format!("{start}?{}", rest.join("&")) }))
}

pub(super) async fn check(
    shared: &Shared,
    site: &Site<'_>,
    credential: Option<&Credential>,
    head: &Parts,
) -> Result<Grant, Failure> {
    let grant = |door, claims| Grant {
        door,
        pass: Arc::new(Pass { port: site.port, claims, ssh_key: None, domain: site.custom_name.clone() }),
    };
    match check_token(shared, site, credential, head).await {
        Ok((door, claims)) => Ok(grant(door, Some(claims))),
        Err(failure) => {
            let query = || SandboxQuery::PublicPort { label: site.label.clone(), port: site.port };
            match shared.directory.find(|all| all.by_label(&site.label), query).await? {
                Some(door) if is_public(&door.route(), site.port) => Ok(grant(door, None)),
                _ => Err(failure),
            }
        }
    }
}

/// For a token that names port 22.
pub(super) async fn check_ssh_token(shared: &Shared, token: &str) -> Option<Grant> {
    let (door, claims) =
        verify(shared, token).await.ok().filter(|(_, claims)| claims.ports.contains(&Port::SSH))?;
    Some(Grant {
        door,
        pass: Arc::new(Pass { port: Port::SSH, claims: Some(claims), ssh_key: None, domain: None }),
    })
}

/// `user` is the sandbox's name or id.
pub(super) async fn check_ssh_key(shared: &Shared, user: &str, fingerprint: String) -> Option<Grant> {
    // An id is a name too.
    let user = user.parse::<Name>().ok()?;
    let query = || SandboxQuery::SshKey { user: user.to_string(), fingerprint: fingerprint.clone() };
    let door = shared.directory.find(|all| all.by_login(user.as_str()), query).await.ok()??;
    let pass = Pass { port: Port::SSH, claims: None, ssh_key: Some(fingerprint), domain: None };
    pass.holds(&door.route()).then(|| Grant { door, pass: Arc::new(pass) })
}

/// Nothing about a sandbox shows until the token has been verified.
async fn verify(shared: &Shared, token: &str) -> Result<(Arc<Door>, Arc<Claims>), Failure> {
    const INVALID: &str = "Its token is not valid, or has been revoked. Ask for a new link.";
    let own = shared.directory.verifier()?;
    let verified = match shared.issuers.recall(token).map_or_else(|| own.verify(token), Ok) {
        Err(Rejection::Invalid) => Box::pin(shared.issuers.verify(token)).await?,
        verified => verified,
    };
    let claims = verified.map_err(|rejection| match rejection {
        Rejection::Invalid => Code::TokenInvalid.because(INVALID),
        Rejection::Expired => Code::TokenExpired.because("Ask for a new one."),
    })?;
    let door = shared
        .directory
        .find(|all| all.by_id(&claims.sandbox), || SandboxQuery::Id(claims.sandbox.clone()))
        .await?
        .ok_or(Code::SandboxNotFound.because("It has been deleted."))?;
    if claims.is_revoked(&door.route().revocations) {
        return Err(Code::TokenInvalid.because(INVALID));
    }
    Ok((door, claims))
}

async fn check_token(
    shared: &Shared,
    site: &Site<'_>,
    credential: Option<&Credential>,
    head: &Parts,
) -> Result<(Arc<Door>, Arc<Claims>), Failure> {
    let Some(credential) = credential else {
        // Until control has been heard from, the port may be public.
        shared.directory.verifier()?;
        return Err(Code::TokenMissing.because("Open it with its link, or send a token in X-Porthole-Token."));
    };
    let (door, claims) = verify(shared, &credential.token).await?;
    if door.route().label != site.label || !claims.ports.contains(&site.port) {
        return Err(Code::Forbidden.because("The token is for another sandbox or port."));
    }
    if credential.carrier == Carrier::Cookie && !may_use_cookie(shared, site, head) {
        return Err(Code::Forbidden.because("Another site cannot use your access to this preview."));
    }
    Ok((door, claims))
}

/// A browser sends the cookie whoever asks, and sibling sandboxes count as the same site, so it is
/// honoured only where the request shows that the visitor or the sandbox itself is behind it.
fn may_use_cookie(shared: &Shared, site: &Site<'_>, head: &Parts) -> bool {
    let fetch = Fetch(&head.headers);
    if fetch.relation() == Some("same-origin")
        || fetch.sender().is_some_and(|sender| site.port_of(sender).is_some())
    {
        return true;
    }
    if fetch.is_speculative() {
        return false;
    }
    let only_looks = matches!(head.method, Method::GET | Method::HEAD) && !head.headers.contains_key(ORIGIN);
    match (fetch.relation(), fetch.sender()) {
        // The visitor's own act, or a client that is no browser.
        (Some("none") | None, None) => true,
        _ => only_looks && (fetch.is_top_level() || (fetch.is_into_frame() && shared.is_embedder(fetch))),
    }
}

fn is_public(route: &Route, port: Port) -> bool {
    route.ports.get(&port).is_some_and(|settings| settings.public)
}

impl Shared {
    /// Whether an embedder on another site sent it, so that cookies need partitioning.
    pub(super) fn is_from_embedding_site(&self, fetch: Fetch<'_>) -> bool {
        fetch.relation() == Some("cross-site") && self.is_embedder(fetch)
    }

    fn is_embedder(&self, fetch: Fetch<'_>) -> bool {
        self.settings.embed_origins.iter().any(|origin| Some(origin.as_str()) == fetch.sender())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_token_leaves_a_query() {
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
