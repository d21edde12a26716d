//! Signs a person in at an OpenID Connect provider, by the authorization code flow with PKCE. The edge and the
//! dashboard both use it. A sign-in in progress is kept in a cookie, so any process can finish it.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use http::header::COOKIE;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreClientAuthMethod, CoreGenderClaim, CoreProviderMetadata,
};
use openidconnect::url::form_urlencoded;
use openidconnect::{
    AdditionalClaims, AuthType, AuthorizationCode, ClientId, ClientSecret, CsrfToken, EndpointMaybeSet,
    EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, IssuerUrl, Nonce, OAuth2TokenResponse,
    PkceCodeChallenge, PkceCodeVerifier, RedirectUrl, Scope, UserInfoClaims,
};
use porthole_config::Principal;
use porthole_config::settings::{self, Settings};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, timeout};

use crate::tls::{self, HttpClient};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Anyone can bring a code, and each code costs a call to the provider.
const MAX_EXCHANGES: usize = 4;
const MAX_RESPONSE_BYTES: usize = 1 << 20;
/// How long the provider's description and keys are used, and how soon a failure to get them is retried.
const DISCOVERY_LIFETIME: Duration = Duration::from_secs(60);
const DISCOVERY_RETRY: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
const HOST_PREFIX: &str = "__Host-";
const PENDING_SECONDS: u64 = 600;
/// These limits keep a pending sign-in, and an identity, within one cookie.
const MAX_TARGET_BYTES: usize = 2600;
const MAX_NAME_BYTES: usize = 256;
const MAX_GROUPS: usize = 200;
const GROUP_DIGEST_BYTES: usize = 9;

type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

pub struct Provider {
    settings: settings::Oidc,
    secret: ClientSecret,
    redirect_uri: RedirectUrl,
    http: HttpClient<Full<Bytes>>,
    exchanges: Semaphore,
    discovered: Mutex<Option<(Instant, Result<CoreProviderMetadata, String>)>>,
    warned_at: Mutex<Option<Instant>>,
}

/// A person who has signed in.
#[derive(Debug, Serialize, Deserialize)]
pub struct Identity {
    /// The mail address, or else the provider's id for the person.
    pub name: String,
    has_address: bool,
    /// The digests of the groups' names, one after the other. The names could overflow a cookie.
    groups: String,
}

/// Where to send the browser, and the `Set-Cookie` that goes with it.
pub struct Redirect {
    pub location: String,
    pub cookie: String,
}

pub struct SignedIn {
    pub identity: Identity,
    /// As given to [`Provider::begin`].
    pub target: String,
    /// The `Set-Cookie` that removes the pending sign-in.
    pub cookie: String,
}

#[derive(Serialize, Deserialize)]
struct Pending {
    nonce: Nonce,
    verifier: PkceCodeVerifier,
    target: String,
}

#[derive(Debug, Serialize, Deserialize)]
struct OtherClaims(Map<String, Value>);

impl AdditionalClaims for OtherClaims {}

impl Provider {
    /// Reads the client's secret, so call this before dropping privileges.
    pub fn new(oidc: &settings::Oidc, settings: &Settings, redirect_uri: String) -> Result<Self> {
        let path = oidc.client_secret.display();
        let secret = std::fs::read_to_string(&oidc.client_secret)
            .with_context(|| format!("cannot read [edge.oidc] client_secret {path}"))?;
        let secret = secret.trim_start_matches('\u{feff}').trim();
        ensure!(
            !secret.is_empty() && !secret.contains(char::is_control),
            "{path} must hold the client's secret, on one line"
        );
        Ok(Self {
            settings: oidc.clone(),
            secret: ClientSecret::new(secret.into()),
            redirect_uri: RedirectUrl::new(redirect_uri)?,
            http: tls::http_client(tls::client_config(tls::roots_with(&settings.gateway.extra_roots)?)),
            exchanges: Semaphore::new(MAX_EXCHANGES),
            discovered: Mutex::default(),
            warned_at: Mutex::default(),
        })
    }

    /// With `asks_again`, the provider lets the person choose another account.
    pub async fn begin(&self, target: &str, asks_again: bool) -> Result<Redirect> {
        ensure!(
            target.len() <= MAX_TARGET_BYTES,
            "the page's address has more than {MAX_TARGET_BYTES} bytes; sign in on another page first"
        );
        let metadata = self.discover().await?;
        // Some providers refuse a scope that they do not know.
        let groups = metadata
            .scopes_supported()
            .into_iter()
            .flatten()
            .find(|scope| scope.as_str() == "groups")
            .cloned();
        let (client, (challenge, verifier)) = (self.client(metadata), PkceCodeChallenge::new_random_sha256());
        let mut request = client
            .authorize_url(
                CoreAuthenticationFlow::AuthorizationCode,
                CsrfToken::new_random,
                Nonce::new_random,
            )
            .add_scopes(["email", "profile"].map(|scope| Scope::new(scope.into())).into_iter().chain(groups))
            .set_pkce_challenge(challenge);
        if asks_again {
            request = request.add_extra_param("prompt", "login");
        }
        let (url, state, nonce) = request.url();
        let pending = BASE64.encode(serde_json::to_vec(&Pending { nonce, verifier, target: target.into() })?);
        Ok(Redirect {
            location: url.into(),
            cookie: set_cookie(&self.pending_cookie(state.secret()), &pending, PENDING_SECONDS),
        })
    }

    /// Takes the query and headers of the browser's request for the redirect URI. The error is for the person.
    pub async fn finish(&self, query: &str, headers: &HeaderMap) -> Result<SignedIn> {
        let query: HashMap<_, _> = form_urlencoded::parse(query.as_bytes()).collect();
        let name = self.pending_cookie(query.get("state").map_or("", |state| state));
        let pending =
            cookie(headers, &name).and_then(|value| serde_json::from_slice(&BASE64.decode(value).ok()?).ok());
        let Pending { nonce, verifier, target } =
            pending.context("it took too long, or began in another browser; open the page again")?;
        let Some(code) = query.get("code") else {
            bail!(
                "the provider says: {}",
                query.get("error_description").or(query.get("error")).map_or("nothing", |error| error)
            );
        };

        let _permit = timeout(CALL_TIMEOUT, self.exchanges.acquire())
            .await
            .context("too many people are signing in; try again")??;
        let (client, http) = (self.client(self.discover().await?), self.http_client());
        let exchange =
            client.exchange_code(AuthorizationCode::new(code.to_string()))?.set_pkce_verifier(verifier);
        let tokens = exchange.request_async(&http).boxed().await;
        let tokens = tokens
            .context("the provider refuses the code, or `client_secret`")
            .inspect_err(|error| self.warn(error))?;
        let id_token = tokens.extra_fields().id_token().context("the provider sent no ID token")?;
        let subject = id_token
            .claims(&client.id_token_verifier(), &nonce)
            .context("the ID token is not valid")?
            .subject()
            .clone();
        // The token has just been verified. Its typed form lacks the claims that the standard does not name.
        let mut claims: Map<String, Value> =
            jsonwebtoken::dangerous::insecure_decode_claims(id_token.to_string())?;

        let is_complete =
            ["email", &self.settings.groups_claim].iter().all(|claim| claims.contains_key(*claim));
        if !is_complete
            && let Ok(request) = client.user_info(tokens.access_token().clone(), Some(subject.clone()))
        {
            let info: UserInfoClaims<OtherClaims, CoreGenderClaim> = request
                .request_async(&http)
                .boxed()
                .await
                .context("the provider does not describe the account")?;
            let mut described: Map<String, Value> = serde_json::from_value(serde_json::to_value(info)?)?;
            described.append(&mut claims);
            claims = described;
        }
        let identity = Identity::from_claims(&subject, &claims, &self.settings.groups_claim)?;
        Ok(SignedIn { identity, target, cookie: set_cookie(&name, "", 0) })
    }

    /// Safari drops a `Secure` cookie over plain HTTP, which a dashboard on loopback may use.
    fn pending_cookie(&self, state: &str) -> String {
        let prefix = if self.redirect_uri.url().scheme() == "https" { HOST_PREFIX } else { "" };
        format!("{prefix}porthole-pending-{state}")
    }

    fn client(&self, metadata: CoreProviderMetadata) -> Client {
        let methods = metadata.token_endpoint_auth_methods_supported();
        let takes_basic =
            methods.is_none_or(|methods| methods.contains(&CoreClientAuthMethod::ClientSecretBasic));
        CoreClient::from_provider_metadata(
            metadata,
            ClientId::new(self.settings.client_id.clone()),
            Some(self.secret.clone()),
        )
        .set_redirect_uri(self.redirect_uri.clone())
        .set_auth_type(if takes_basic { AuthType::BasicAuth } else { AuthType::RequestBody })
    }

    /// Anyone can begin a sign-in, so the result is cached even if it is a failure.
    async fn discover(&self) -> Result<CoreProviderMetadata> {
        let mut cached = self.discovered.lock().await;
        let (until, metadata) = match cached.take().filter(|(until, _)| Instant::now() < *until) {
            Some(fresh) => fresh,
            None => {
                let (issuer, http) = (IssuerUrl::new(self.settings.issuer.clone())?, self.http_client());
                let metadata = CoreProviderMetadata::discover_async(issuer, &http).boxed().await;
                let lifetime = if metadata.is_ok() { DISCOVERY_LIFETIME } else { DISCOVERY_RETRY };
                (
                    Instant::now() + lifetime,
                    metadata.map_err(|error| format!("{:#}", anyhow::Error::new(error))),
                )
            }
        };
        *cached = Some((until, metadata.clone()));
        let metadata = metadata.map_err(anyhow::Error::msg);
        metadata
            .context("no provider answers under exactly the name in `issuer`")
            .inspect_err(|error| self.warn(error))
    }

    /// Anyone can make a sign-in fail, so not every failure is logged.
    fn warn(&self, error: &anyhow::Error) {
        if let Ok(mut last) = self.warned_at.try_lock()
            && last.is_none_or(|last| last.elapsed() > WARNING_INTERVAL)
        {
            *last = Some(Instant::now());
            tracing::warn!(error = format!("{error:#}"), "a sign-in has failed");
        }
    }

    /// The HTTP client, in the form that `openidconnect` takes.
    fn http_client(&self) -> impl Fn(HttpRequest) -> BoxFuture<'static, io::Result<HttpResponse>> + use<> {
        let http = self.http.clone();
        move |request| call(http.clone(), request).boxed()
    }
}

async fn call(http: HttpClient<Full<Bytes>>, request: HttpRequest) -> io::Result<HttpResponse> {
    let call = async {
        let (head, body) =
            http.request(request.map(Full::from)).await.map_err(io::Error::other)?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map_err(io::Error::other)?;
        Ok(HttpResponse::from_parts(head, body.to_bytes().into()))
    };
    timeout(CALL_TIMEOUT, call).await?
}

impl Identity {
    pub fn is_in(&self, principal: &Principal) -> bool {
        match principal.group().map(group_digest) {
            Some(wanted) => {
                self.groups.as_bytes().chunks(wanted.len()).any(|group| group == wanted.as_bytes())
            }
            None => self.has_address && principal.includes_address(&self.name),
        }
    }

    /// An address counts unless the provider calls it unverified. Some providers never send that claim.
    fn from_claims(subject: &str, claims: &Map<String, Value>, groups_claim: &str) -> Result<Self> {
        let is_verified =
            claims.get("email_verified").is_none_or(|verified| verified == true || verified == "true");
        let address = claims.get("email").and_then(Value::as_str).filter(|_| is_verified);
        let name = address.unwrap_or(subject);
        ensure!(
            name.len() <= MAX_NAME_BYTES && !name.contains(char::is_control),
            "the account's name is too long, or is not text"
        );
        let groups = match claims.get(groups_claim) {
            Some(Value::Array(groups)) => &groups[..],
            one => one.map_or(&[][..], std::slice::from_ref),
        };
        ensure!(
            groups.len() <= MAX_GROUPS,
            "the account is in more than {MAX_GROUPS} groups; have the provider send only those that matter"
        );
        let groups = groups.iter().filter_map(Value::as_str).map(group_digest).collect();
        Ok(Self { name: name.into(), has_address: address.is_some(), groups })
    }
}

/// A `Set-Cookie`. No other host can set a cookie whose name starts with `__Host-`.
pub fn set_cookie(name: &str, value: &str, seconds: u64) -> String {
    let secure = if name.starts_with(HOST_PREFIX) { "; Secure" } else { "" };
    format!("{name}={value}; Max-Age={seconds}; Path=/{secure}; HttpOnly; SameSite=Lax")
}

pub fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let pairs =
        headers.get_all(COOKIE).iter().flat_map(|header| header.as_bytes().split(|byte| *byte == b';'));
    pairs
        .filter_map(|pair| str::from_utf8(pair).ok())
        .find_map(|pair| pair.trim_matches(' ').strip_prefix(name)?.strip_prefix('='))
}

fn group_digest(name: &str) -> String {
    BASE64.encode(&digest(&SHA256, name.as_bytes()).as_ref()[..GROUP_DIGEST_BYTES])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_verified_address_and_listed_groups_count() {
        for (claims, principal, is_in) in [
            (json!({ "email": "a@x.test" }), "@x.test", true),
            (json!({ "email": "a@x.test", "email_verified": "true" }), "a@x.test", true),
            (json!({ "email": "a@x.test", "email_verified": false }), "@x.test", false),
            (json!({}), "subject@x.test", false),
            (json!({ "groups": ["dev", "ops"] }), "group:ops", true),
            (json!({ "groups": "ops" }), "group:ops", true),
            (json!({ "groups": ["Ops", "ops2"] }), "group:ops", false),
        ] {
            let identity =
                Identity::from_claims("subject@x.test", claims.as_object().unwrap(), "groups").unwrap();
            assert_eq!(identity.is_in(&principal.parse().unwrap()), is_in, "{claims}");
        }
    }
}
