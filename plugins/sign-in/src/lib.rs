//! An example plugin for previews. It signs a visitor in to an app that trusts a JWT in a header, as Grafana's
//! `auth.jwt` does. The app needs only the public key, so the sandbox holds no secret.

use porthole_plugin::credentials::jwt;
use porthole_plugin::crypto::Algorithm;
use porthole_plugin::{Outcome, Plugin, Request, Result};

const LIFETIME_SECONDS: u64 = 60;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignIn {
    header: Option<String>,
}

porthole_plugin::export!(SignIn);

impl Plugin for SignIn {
    /// `key` is an Ed25519 private key in PEM.
    const SECRETS: &[&str] = &["key"];

    fn check(&self) -> Result<()> {
        self.header.as_deref().map_or(Ok(()), porthole_plugin::require_header)
    }

    fn on_request(&self, request: &Request) -> Result<Outcome> {
        let now = porthole_plugin::now() / 1000;
        let sign_for = |visitor| {
            // The audience stops a guest from replaying the JWT at another sandbox.
            let claims = serde_json::json!({ "sub": visitor, "aud": porthole_plugin::sandbox(), "iat": now, "exp": now + LIFETIME_SECONDS });
            jwt(Algorithm::Ed25519, &porthole_plugin::secret("key")?, None, &claims).map(String::into_bytes)
        };
        // For an anonymous visitor the header is removed, so that visitors cannot supply their own.
        let assertion = porthole_plugin::visitor().map(sign_for).transpose()?;
        request.set_header(self.header.as_deref().unwrap_or("x-jwt-assertion"), assertion.as_slice())?;
        Ok(Outcome::Forward)
    }
}
