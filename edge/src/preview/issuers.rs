//! Tokens that a platform has signed itself, verified against the keys that it publishes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use arc_swap::ArcSwapOption;
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use jsonwebtoken::jwk::{Jwk, KeyOperations, PublicKeyUse};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use porthole_config::settings::{self, KeySource, Settings};
use porthole_config::{Port, SandboxId};
use porthole_runtime::token::{Age, Claims, Rejection, Verified};
use porthole_runtime::{tls, token};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::proxy::failure::{Code, Failure};

/// How long a key that has been withdrawn from a URL may still be trusted.
const URL_REFRESH: Duration = Duration::from_secs(60);
const FILE_REFRESH: Duration = Duration::from_secs(1);
/// Anyone can send a token with an unknown key, so such tokens cause at most one fetch in this time.
const MIN_PAUSE: Duration = Duration::from_secs(2);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_KEY_SET_BYTES: usize = 1 << 20;

type Http = porthole_runtime::tls::HttpClient<Empty<Bytes>>;

pub(super) struct Issuers(Vec<Arc<Issuer>>);

struct Issuer {
    settings: settings::Issuer,
    http: Http,
    /// The last set that could be read.
    keys: ArcSwapOption<Keys>,
    last_fetch: Mutex<Option<Fetch>>,
}

#[derive(Clone, Copy)]
struct Fetch {
    started: Instant,
    succeeded: bool,
}

struct Keys {
    all: Vec<Key>,
    verified: Verified,
}

struct Key {
    id: Option<String>,
    key: DecodingKey,
    validation: Validation,
}

#[derive(Deserialize)]
struct PlatformClaims {
    /// Where it is absent, `sub` names the sandbox, and otherwise the visitor.
    sandbox: Option<SandboxId>,
    sub: Option<String>,
    ports: Vec<Port>,
    exp: f64,
    #[serde(default)]
    iat: f64,
}

impl Issuers {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let issuer = |issuer: &settings::Issuer| {
            let tls = tls::client_config(tls::roots_with(&settings.gateway.extra_roots)?);
            let http = porthole_runtime::tls::http_client(tls);
            let issuer = Issuer {
                settings: issuer.clone(),
                http,
                keys: ArcSwapOption::empty(),
                last_fetch: Mutex::default(),
            };
            if let KeySource::File(path) = &issuer.settings.jwks {
                issuer
                    .learn(&std::fs::read(path)?)
                    .map_err(|error| anyhow!("cannot use the JWKS {}: {error}", path.display()))?;
            }
            Ok(Arc::new(issuer))
        };
        settings.edge.issuers.iter().map(issuer).collect::<Result<_>>().map(Self)
    }

    pub(super) fn keep_fresh(&self) {
        for issuer in self.0.iter().cloned() {
            let pause =
                if matches!(issuer.settings.jwks, KeySource::Url(_)) { URL_REFRESH } else { FILE_REFRESH };
            tokio::spawn(async move {
                loop {
                    issuer.fetch_since(Instant::now(), Duration::ZERO).await;
                    sleep(pause).await;
                }
            });
        }
    }

    /// For a token that today's keys have verified before.
    pub(super) fn recall(&self, token: &str) -> Option<Arc<Claims>> {
        self.0.iter().find_map(|issuer| issuer.keys.load().as_ref()?.verified.get(token))
    }

    /// The outer error is for keys that cannot be had: an outage must not look like a bad token.
    pub(super) async fn verify(&self, token: &str) -> Result<Result<Arc<Claims>, Rejection>, Failure> {
        #[derive(Deserialize)]
        struct Unverified {
            iss: String,
        }

        let (Ok(Unverified { iss }), Ok(header)) =
            (jsonwebtoken::dangerous::insecure_decode_claims(token), jsonwebtoken::decode_header(token))
        else {
            return Ok(Err(Rejection::Invalid));
        };
        // One issuer may be listed for several audiences.
        for issuer in self.0.iter().filter(|issuer| issuer.settings.issuer == iss) {
            let mut verdict = issuer.judge(token, header.kid.as_deref());
            if verdict.is_none() {
                // In a task of its own, so that a visitor who hangs up does not end a fetch that others wait for.
                let (fetcher, now) = (Arc::clone(issuer), Instant::now());
                if !tokio::spawn(async move { fetcher.fetch_since(now, MIN_PAUSE).await })
                    .await
                    .unwrap_or(false)
                {
                    return Err(Code::ControlUnavailable.because(
                        "The keys of the token's issuer cannot be fetched. Try again in a moment.",
                    ));
                }
                verdict = issuer.judge(token, header.kid.as_deref());
            }
            if let Some(verdict) = verdict.filter(|verdict| *verdict != Err(Rejection::Invalid)) {
                return Ok(verdict);
            }
        }
        Ok(Err(Rejection::Invalid))
    }
}

impl Issuer {
    /// `None` if no known key has that id.
    fn judge(&self, token: &str, key_id: Option<&str>) -> Option<Result<Arc<Claims>, Rejection>> {
        let keys = self.keys.load_full()?;
        let candidates =
            keys.all.iter().filter(|key| key_id.is_none() || key.id.is_none() || key.id.as_deref() == key_id);
        candidates
            .map(|key| key.verify(token).map(|claims| keys.verified.add(token, claims)))
            .min_by_key(|verdict| *verdict == Err(Rejection::Invalid))
    }

    /// Whether a fetch that began after `since` has succeeded. Callers who wait together share one.
    async fn fetch_since(&self, since: Instant, pause: Duration) -> bool {
        let mut last = self.last_fetch.lock().await;
        match *last {
            Some(fetch) if fetch.started >= since => return fetch.succeeded,
            Some(fetch) => tokio::time::sleep_until(fetch.started + pause).await,
            None => {}
        }

        let (started, was_fine) = (Instant::now(), last.is_none_or(|fetch| fetch.succeeded));

        let outcome =
            timeout(FETCH_TIMEOUT, self.fetch()).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        if let (Err(error), true) = (&outcome, was_fine) {
            tracing::warn!(
                issuer = self.settings.issuer,
                "cannot read the JWKS {}: {error:#}",
                self.settings.jwks
            );
        }
        last.insert(Fetch { started, succeeded: outcome.is_ok() }).succeeded
    }

    async fn fetch(&self) -> Result<()> {
        match &self.settings.jwks {
            KeySource::File(path) => self.learn(&tokio::fs::read(path).await?),
            KeySource::Url(url) => {
                let response = self.http.get(url.0.clone()).await?;
                ensure!(response.status().is_success(), "the answer is {}", response.status());
                let body = Limited::new(response.into_body(), MAX_KEY_SET_BYTES).collect().await;
                self.learn(&body.map_err(anyhow::Error::from_boxed)?.to_bytes())
            }
        }
    }

    /// Passes over keys of other kinds and uses, which real sets hold too.
    fn learn(&self, json: &[u8]) -> Result<()> {
        #[derive(Deserialize)]
        struct KeySet {
            keys: Vec<serde_json::Value>,
        }

        let keys = serde_json::from_slice::<KeySet>(json)?.keys.into_iter();
        let all =
            keys.filter_map(|jwk| Key::new(serde_json::from_value(jwk).ok()?, &self.settings)).collect();
        self.keys.store(Some(Arc::new(Keys { all, verified: Verified::default() })));
        Ok(())
    }
}

impl Key {
    /// The key, never the token, says which algorithms are possible. A shared secret has no place in
    /// a public set.
    fn new(jwk: Jwk, issuer: &settings::Issuer) -> Option<Self> {
        let signs = |operation: &_| matches!(operation, KeyOperations::Sign | KeyOperations::Verify);
        let is_for_signing =
            jwk.common.public_key_use.as_ref().is_none_or(|purpose| *purpose == PublicKeyUse::Signature)
                && jwk.common.key_operations.as_ref().is_none_or(|all| all.iter().any(signs));
        let key = DecodingKey::from_jwk(&jwk)
            .ok()
            .filter(|key| is_for_signing && key.family() != AlgorithmFamily::Hmac)?;
        let any_of_its_kind = match jwk.common.key_algorithm {
            Some(algorithm) => Validation::new(algorithm.to_string().parse().ok()?),
            None => Validation::new_for_family(key.family()),
        };
        let mut validation = token::strict(any_of_its_kind, &issuer.audience);
        validation.set_issuer(&[&issuer.issuer]);
        Some(Self { id: jwk.common.key_id, key, validation })
    }

    fn verify(&self, token: &str) -> Result<Claims, Rejection> {
        let PlatformClaims { sandbox, sub, ports, exp, iat } =
            jsonwebtoken::decode(token, &self.key, &self.validation)?.claims;
        Ok(Claims {
            visitor: sandbox.as_ref().and(sub.clone()),
            sandbox: sandbox.or_else(|| sub?.parse().ok()).ok_or(Rejection::Invalid)?,
            ports,
            expires: exp as u64,
            id: token.rsplit('.').next().unwrap_or_default().to_owned(),
            age: Age::IssuedAt(iat as u64),
        })
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
    use base64::Engine;
    use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
    use jsonwebtoken::{Algorithm, EncodingKey, Header};
    use serde_json::{Value, json};

    use super::*;

    struct Platform {
        point: Vec<u8>,
        jwk: Value,
        claims: Value,
        token: String,
    }

    impl Platform {
        fn new() -> Self {
            let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
            let key = EncodingKey::from_ec_der(pair.to_pkcs8v1().unwrap().as_ref());
            let (sandbox, expires) =
                ("a".repeat(SandboxId::LENGTH), jsonwebtoken::get_current_timestamp() + 600);
            let claims =
                json!({"iss": "id", "aud": "previews", "sub": sandbox, "ports": [80], "exp": expires});
            Self {
                point: pair.public_key().as_ref().into(),
                jwk: json!(Jwk::from_encoding_key(&key, Algorithm::ES256).unwrap()),
                token: jsonwebtoken::encode(&Header::new(Algorithm::ES256), &claims, &key).unwrap(),
                claims,
            }
        }

        /// Its key, published with `field` set.
        fn key_with(&self, field: &str, value: Value) -> Option<Key> {
            let mut jwk = self.jwk.clone();
            jwk[field] = value;
            let jwks = KeySource::File("keys.json".into());
            let issuer = settings::Issuer { issuer: "id".into(), audience: "previews".into(), jwks };
            Key::new(serde_json::from_value(jwk).unwrap(), &issuer)
        }

        /// It names no algorithm, which leaves the token the most say.
        fn key(&self) -> Key {
            self.key_with("alg", Value::Null).unwrap()
        }
    }

    #[test]
    fn a_key_published_for_another_purpose_or_algorithm_verifies_nothing() {
        let platform = Platform::new();
        for (field, value, verifies) in [
            ("use", json!("sig"), true),
            ("use", json!("enc"), false),
            ("key_ops", json!(["verify"]), true),
            ("key_ops", json!(["deriveKey"]), false),
            ("alg", json!("ES384"), false),
            ("alg", json!("HS256"), false),
        ] {
            let key = platform.key_with(field, value.clone());
            assert_eq!(
                key.is_some_and(|key| key.verify(&platform.token).is_ok()),
                verifies,
                "{field}: {value}"
            );
        }
    }

    #[test]
    fn a_token_cannot_choose_no_signature_or_the_public_key_as_a_secret() {
        let platform = Platform::new();
        let unsigned =
            format!("{}.{}.", BASE64.encode(r#"{"alg":"none"}"#), BASE64.encode(platform.claims.to_string()));
        let secret = EncodingKey::from_secret(&platform.point).unwrap();
        let shared = jsonwebtoken::encode(&Header::new(Algorithm::HS256), &platform.claims, &secret).unwrap();
        for token in [unsigned, shared] {
            assert_eq!(platform.key().verify(&token), Err(Rejection::Invalid));
        }
    }

    #[test]
    fn any_changed_byte_is_refused() {
        let platform = Platform::new();
        let (key, token) = (platform.key(), &platform.token);
        key.verify(token).unwrap();
        let flipped = token.bytes().map(|byte| char::from(byte ^ 1)).enumerate();
        for (position, other) in flipped.chain(('\0'..='\x7f').map(|other| (token.len() - 1, other))) {
            let changed = format!("{}{other}{}", &token[..position], &token[position + 1..]);
            assert!(changed == *token || key.verify(&changed) == Err(Rejection::Invalid), "{changed}");
        }
    }

    /// Anyone can negate an ECDSA signature's `s`. Signers use both forms, so neither can be refused.
    #[test]
    fn an_ecdsa_signatures_twin_grants_the_same_and_is_revoked_alike() {
        /// Of P-256's group, highest half first.
        const ORDER: [u128; 2] = [0xffffffff00000000ffffffffffffffff, 0xbce6faada7179e84f3b9cac2fc632551];

        let platform = Platform::new();
        let (signed, signature) = platform.token.rsplit_once('.').unwrap();
        let signature = BASE64.decode(signature).unwrap();
        let half = |start: usize| u128::from_be_bytes(*signature[start..].first_chunk().unwrap());
        let (low, borrow) = ORDER[1].overflowing_sub(half(48));
        let high = ORDER[0] - half(32) - u128::from(borrow);
        let twin = BASE64.encode([&signature[..32], &high.to_be_bytes(), &low.to_be_bytes()].concat());

        let twin = platform.key().verify(&format!("{signed}.{twin}")).unwrap();
        assert!(twin.is_revoked(&porthole_wire::token::Revocations { last: Some(1), ..Default::default() }));
        let first = platform.key().verify(&platform.token).unwrap();
        assert_eq!(Claims { id: first.id.clone(), ..twin }, first);
    }
}
