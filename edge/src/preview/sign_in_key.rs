//! Signs and verifies what the edge issues after a sign-in: the session at the sign-in host, and a token for each
//! sandbox. Every edge derives the same key.

use std::sync::Arc;

use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use porthole_runtime::authority::{Authority, DerivedKey};
use porthole_runtime::oidc::Identity;
use porthole_runtime::token::{Claims, Rejection, TokenCache, strict_validation};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Tells these tokens from those that control and platforms sign.
const TOKEN_PREFIX: &str = "s.";
const TOKEN_AUDIENCE: &str = "preview";
const SESSION_AUDIENCE: &str = "session";

pub(super) struct SignInKey {
    signing: EncodingKey,
    verifying: DecodingKey,
    verified: TokenCache,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Session {
    pub(super) identity: Identity,
    /// Seconds since the Unix epoch.
    #[serde(rename = "exp")]
    pub(super) expires: u64,
}

impl SignInKey {
    /// The key depends on `issuer`, so that changing the provider signs everyone out.
    pub(super) fn new(authority: &Authority, issuer: &str) -> Self {
        let secret = [&authority.derive_key(DerivedKey::SignIn), issuer.as_bytes()].concat();
        Self {
            signing: EncodingKey::from_secret(&secret).expect("the secret is not empty"),
            verifying: DecodingKey::from_secret(&secret).expect("the secret is not empty"),
            verified: TokenCache::default(),
        }
    }

    pub(super) fn sign_session(&self, session: &Session) -> String {
        self.sign(SESSION_AUDIENCE, session)
    }

    pub(super) fn verify_session(&self, cookie: &str) -> Option<Session> {
        self.verify(SESSION_AUDIENCE, cookie).ok()
    }

    pub(super) fn sign_token(&self, claims: &Claims) -> String {
        TOKEN_PREFIX.to_owned() + &self.sign(TOKEN_AUDIENCE, claims)
    }

    /// `None` if the token is not from a sign-in.
    pub(super) fn verify_token(&self, token: &str) -> Option<Result<Arc<Claims>, Rejection>> {
        let jwt = token.strip_prefix(TOKEN_PREFIX)?;
        Some(
            self.verified
                .get(jwt)
                .map_or_else(|| Ok(self.verified.add(jwt, self.verify(TOKEN_AUDIENCE, jwt)?)), Ok),
        )
    }

    fn sign(&self, aud: &str, claims: &impl Serialize) -> String {
        #[derive(Serialize)]
        struct WithAudience<'a, T> {
            aud: &'a str,
            #[serde(flatten)]
            claims: T,
        }

        let header = Header { typ: None, ..Header::new(Algorithm::HS256) };
        jsonwebtoken::encode(&header, &WithAudience { aud, claims }, &self.signing)
            .expect("HMAC takes any key")
    }

    fn verify<T: DeserializeOwned>(&self, audience: &str, jwt: &str) -> Result<T, Rejection> {
        let validation = strict_validation(Validation::new(Algorithm::HS256), audience);
        Ok(jsonwebtoken::decode(jwt, &self.verifying, &validation)?.claims)
    }
}

pub(super) fn is_from_sign_in(token: &str) -> bool {
    token.starts_with(TOKEN_PREFIX)
}
