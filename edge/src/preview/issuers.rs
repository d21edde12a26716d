//! Verifies the JWTs that an external platform signs, against the key set (JWKS) that the platform publishes.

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
use porthole_runtime::token::{Claims, Issued, Rejection, TokenCache};
use porthole_runtime::{tls, token};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::proxy::failure::{Code, Failure};

/// How often a key set is fetched from its URL, and so how long a key that was removed there may still be trusted.
const URL_REFRESH_INTERVAL: Duration = Duration::from_secs(60);
const FILE_REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// A token with an unknown key triggers a fetch. Anyone can send such a token, so those fetches are at least this far
/// apart.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(2);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_KEY_SET_BYTES: usize = 1 << 20;

type Http = porthole_runtime::tls::HttpClient<Empty<Bytes>>;

pub(super) struct Issuers(Vec<Arc<Issuer>>);

struct Issuer {
    settings: settings::Issuer,
    http: Http,
    /// The last key set that was fetched and parsed successfully.
    keys: ArcSwapOption<Keys>,
    last_fetch: Mutex<Option<LastFetch>>,
}

#[derive(Clone, Copy)]
struct LastFetch {
    started: Instant,
    succeeded: bool,
}

struct Keys {
    all: Vec<Key>,
    verified: TokenCache,
}

struct Key {
    id: Option<String>,
    key: DecodingKey,
    validation: Validation,
}

#[derive(Deserialize)]
struct PlatformClaims {
    /// If this claim is absent, `sub` names the sandbox. If it is present, `sub` names the visitor.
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
            let (keys, last_fetch) = (ArcSwapOption::empty(), Mutex::default());
            let issuer = Issuer { settings: issuer.clone(), http: tls::http_client(tls), keys, last_fetch };
            if let KeySource::File(path) = &issuer.settings.jwks {
                let loaded = issuer.load_keys(&std::fs::read(path)?);
                loaded.map_err(|error| anyhow!("cannot use the JWKS {}: {error}", path.display()))?;
            }
            Ok(Arc::new(issuer))
        };
        settings.edge.issuers.iter().map(issuer).collect::<Result<_>>().map(Self)
    }

    pub(super) fn spawn_refresh(&self) {
        for issuer in self.0.iter().cloned() {
            let interval = match issuer.settings.jwks {
                KeySource::Url(_) => URL_REFRESH_INTERVAL,
                KeySource::File(_) => FILE_REFRESH_INTERVAL,
            };
            tokio::spawn(async move {
                loop {
                    issuer.fetch_since(Instant::now(), Duration::ZERO).await;
                    sleep(interval).await;
                }
            });
        }
    }

    /// The cached claims of a token that the current keys have already verified.
    pub(super) fn cached(&self, token: &str) -> Option<Arc<Claims>> {
        self.0.iter().find_map(|issuer| issuer.keys.load().as_ref()?.verified.get(token))
    }

    /// The outer error means that the issuer's keys cannot be fetched: an outage must not look like an invalid token.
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
            let mut verdict = issuer.verify(token, header.kid.as_deref());
            if verdict.is_none() {
                // Fetch in a separate task, so that a visitor who disconnects does not cancel a fetch that other
                // requests wait for.
                let (fetcher, now) = (Arc::clone(issuer), Instant::now());
                let fetch = tokio::spawn(async move { fetcher.fetch_since(now, MIN_FETCH_INTERVAL).await });
                if !fetch.await.unwrap_or(false) {
                    let detail = "The keys of the token's issuer cannot be fetched. Try again in a moment.";
                    return Err(Code::ControlUnavailable.because(detail));
                }
                verdict = issuer.verify(token, header.kid.as_deref());
            }
            if let Some(verdict) = verdict.filter(|verdict| *verdict != Err(Rejection::Invalid)) {
                return Ok(verdict);
            }
        }
        Ok(Err(Rejection::Invalid))
    }
}

impl Issuer {
    /// `None` if no known key matches `key_id`.
    fn verify(&self, token: &str, key_id: Option<&str>) -> Option<Result<Arc<Claims>, Rejection>> {
        let keys = self.keys.load_full()?;
        let candidates =
            keys.all.iter().filter(|key| key_id.is_none() || key.id.is_none() || key.id.as_deref() == key_id);
        candidates
            .map(|key| key.verify(token).map(|claims| keys.verified.add(token, claims)))
            .min_by_key(|verdict| *verdict == Err(Rejection::Invalid))
    }

    /// Fetches the keys unless a fetch has started after `since`, and returns whether that fetch succeeded.
    /// Concurrent callers share one fetch, and fetches start at least `interval` apart.
    async fn fetch_since(&self, since: Instant, interval: Duration) -> bool {
        let mut last = self.last_fetch.lock().await;
        match *last {
            Some(fetch) if fetch.started >= since => return fetch.succeeded,
            Some(fetch) => tokio::time::sleep_until(fetch.started + interval).await,
            None => {}
        }

        let (started, last_succeeded) = (Instant::now(), last.is_none_or(|fetch| fetch.succeeded));

        let outcome =
            timeout(FETCH_TIMEOUT, self.fetch()).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        if let (Err(error), true) = (&outcome, last_succeeded) {
            let settings::Issuer { issuer, jwks, .. } = &self.settings;
            tracing::warn!(issuer, "cannot read the JWKS {jwks}: {error:#}");
        }
        last.insert(LastFetch { started, succeeded: outcome.is_ok() }).succeeded
    }

    async fn fetch(&self) -> Result<()> {
        match &self.settings.jwks {
            KeySource::File(path) => self.load_keys(&tokio::fs::read(path).await?),
            KeySource::Url(url) => {
                let response = self.http.get(url.0.clone()).await?;
                ensure!(response.status().is_success(), "the response's status is {}", response.status());
                let body = Limited::new(response.into_body(), MAX_KEY_SET_BYTES).collect().await;
                self.load_keys(&body.map_err(anyhow::Error::from_boxed)?.to_bytes())
            }
        }
    }

    /// Replaces the keys with those in a JWKS. Keys of other types or uses, which real sets hold too, are skipped.
    fn load_keys(&self, json: &[u8]) -> Result<()> {
        #[derive(Deserialize)]
        struct KeySet {
            keys: Vec<serde_json::Value>,
        }

        let keys = serde_json::from_slice::<KeySet>(json)?.keys.into_iter();
        let all =
            keys.filter_map(|jwk| Key::new(serde_json::from_value(jwk).ok()?, &self.settings)).collect();
        self.keys.store(Some(Arc::new(Keys { all, verified: TokenCache::default() })));
        Ok(())
    }
}

impl Key {
    /// The key determines the allowed algorithms, never the token's header. HMAC keys are refused, because a
    /// published set cannot keep them secret.
    fn new(jwk: Jwk, issuer: &settings::Issuer) -> Option<Self> {
        let signs = |operation: &_| matches!(operation, KeyOperations::Sign | KeyOperations::Verify);
        let is_for_signing =
            jwk.common.public_key_use.as_ref().is_none_or(|purpose| *purpose == PublicKeyUse::Signature)
                && jwk.common.key_operations.as_ref().is_none_or(|all| all.iter().any(signs));
        let key = DecodingKey::from_jwk(&jwk)
            .ok()
            .filter(|key| is_for_signing && key.family() != AlgorithmFamily::Hmac)?;
        let validation = match jwk.common.key_algorithm {
            Some(algorithm) => Validation::new(algorithm.to_string().parse().ok()?),
            None => Validation::new_for_family(key.family()),
        };
        let mut validation = token::strict_validation(validation, &issuer.audience);
        validation.set_issuer(&[&issuer.issuer]);
        Some(Self { id: jwk.common.key_id, key, validation })
    }

    fn verify(&self, token: &str) -> Result<Claims, Rejection> {
        let PlatformClaims { sandbox, sub, ports, exp, iat } =
            jsonwebtoken::decode(token, &self.key, &self.validation)?.claims;
        Ok(Claims {
            all_ports: false,
            principals: Vec::new(),
            visitor: sandbox.as_ref().and(sub.clone()),
            sandbox: sandbox.or_else(|| sub?.parse().ok()).ok_or(Rejection::Invalid)?,
            ports,
            expires: exp as u64,
            id: token.rsplit('.').next().unwrap_or_default().to_owned(),
            age: Issued::IssuedAt(iat as u64),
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

        /// The platform's key, as published with `field` set to `value`.
        fn key_with(&self, field: &str, value: Value) -> Option<Key> {
            let mut jwk = self.jwk.clone();
            jwk[field] = value;
            let jwks = KeySource::File("keys.json".into());
            let issuer = settings::Issuer { issuer: "id".into(), audience: "previews".into(), jwks };
            Key::new(serde_json::from_value(jwk).unwrap(), &issuer)
        }

        /// The platform's key without an `alg`, which gives a forged token the widest choice of algorithms.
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

    /// ECDSA signatures are malleable: anyone can negate `s`. Real signers produce both forms, so neither form can be
    /// refused.
    #[test]
    fn a_malleated_ecdsa_signature_grants_the_same_and_is_revoked_alike() {
        /// The order of P-256's group, high half first.
        const ORDER: [u128; 2] = [0xffffffff00000000ffffffffffffffff, 0xbce6faada7179e84f3b9cac2fc632551];

        let platform = Platform::new();
        let (signed, signature) = platform.token.rsplit_once('.').unwrap();
        let signature = BASE64.decode(signature).unwrap();
        let half = |start: usize| u128::from_be_bytes(*signature[start..].first_chunk().unwrap());
        let (low, borrow) = ORDER[1].overflowing_sub(half(48));
        let high = ORDER[0] - half(32) - u128::from(borrow);
        let malleated = BASE64.encode([&signature[..32], &high.to_be_bytes(), &low.to_be_bytes()].concat());

        let malleated = platform.key().verify(&format!("{signed}.{malleated}")).unwrap();
        assert!(
            malleated
                .is_revoked(&porthole_wire::token_keys::Revocations { last: Some(1), ..Default::default() })
        );
        let first = platform.key().verify(&platform.token).unwrap();
        assert_eq!(Claims { id: first.id.clone(), ..malleated }, first);
    }
}
