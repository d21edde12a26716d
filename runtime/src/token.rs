//! Preview tokens: JWTs that control signs with Ed25519 and the edge verifies.

use std::collections::HashMap;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use porthole_config::{Port, Principal, SandboxId, Secret};
use porthole_wire::token_keys::{PublicKey, Revocations};
use porthole_wire::watch::may_serve_web;
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

const AUDIENCE: &str = "porthole-preview";
const CACHED_TOKENS: usize = 16_384;
const MAX_CACHED_TOKEN_BYTES: usize = 4096;

/// The query parameter that carries the token in a preview link.
pub const PARAMETER: &str = "porthole_token";
/// The request header that carries a token.
pub const HEADER: &str = "x-porthole-token";
/// The header in which programs that were written for E2B send a token.
pub const E2B_HEADER: &str = "e2b-traffic-access-token";

/// The `Upgrade` protocol with which a client asks for a raw TCP connection to a preview's port.
pub const TCP_UPGRADE: &str = "porthole-tcp";

/// The most ports in one token. Opening a preview link redirects once for each port, and browsers stop after 20
/// redirects.
pub const MAX_PORTS: usize = 16;

/// What a token grants.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claims {
    #[serde(rename = "sub")]
    pub sandbox: SandboxId,
    pub ports: Vec<Port>,
    /// Whether the token also opens every web port that `ports` does not list.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub all_ports: bool,
    /// Seconds since the Unix epoch.
    #[serde(rename = "exp")]
    pub expires: u64,
    #[serde(rename = "jti")]
    pub id: String,
    /// Whom the token was issued to. A preview's plugins and the logs use this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub visitor: Option<String>,
    /// After a sign-in: the shares that include the visitor. The token works only while the port has one of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub principals: Vec<Principal>,
    #[serde(flatten)]
    pub age: Issued,
}

/// When a token was issued, in a form that can be compared with its sandbox's [`Revocations`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Issued {
    /// In Porthole's own tokens: the value of [`Revocations::generation`] at issue.
    #[serde(rename = "gen")]
    Generation(u64),
    /// In tokens that a platform signs, which cannot know the generation: seconds since the Unix epoch.
    #[serde(rename = "iat")]
    IssuedAt(u64),
}

impl Claims {
    pub fn opens(&self, port: Port) -> bool {
        self.ports.contains(&port) || self.all_ports && may_serve_web(port)
    }

    pub fn is_revoked(&self, revoked: &Revocations) -> bool {
        match self.age {
            Issued::Generation(generation) => {
                generation < revoked.generation || revoked.ids.contains(&self.id)
            }
            Issued::IssuedAt(time) => revoked.last.is_some_and(|last| time <= last),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("the token is not valid")]
    Invalid,
    #[error("the token has expired")]
    Expired,
}

#[derive(Debug, thiserror::Error)]
#[error("the token signing key is unusable")]
pub struct BadKey;

pub struct Signer {
    key: EncodingKey,
    public: PublicKey,
}

impl Signer {
    /// Generates a private key, in the format that [`Signer::new`] takes.
    pub fn generate() -> Result<Secret, BadKey> {
        let der = Ed25519KeyPair::generate().and_then(|pair| pair.to_pkcs8v1()).map_err(|_| BadKey)?;
        Ok(Secret::new(BASE64.encode(der)))
    }

    pub fn new(private_key: &Secret) -> Result<Self, BadKey> {
        let der = BASE64.decode(private_key.expose()).map_err(|_| BadKey)?;
        let pair = Ed25519KeyPair::from_pkcs8(&der).map_err(|_| BadKey)?;
        let point = pair.public_key().as_ref();
        let id = BASE64.encode(&digest(&SHA256, point).as_ref()[..6]);
        Ok(Self { key: EncodingKey::from_ed_der(&der), public: PublicKey { id, x: BASE64.encode(point) } })
    }

    pub fn public_key(&self) -> &PublicKey {
        &self.public
    }

    pub fn sign(&self, claims: &Claims) -> Result<String, BadKey> {
        #[derive(Serialize)]
        struct WithAudience<'a> {
            aud: &'static str,
            #[serde(flatten)]
            claims: &'a Claims,
        }

        let header = Header { kid: Some(self.public.id.clone()), typ: None, ..Header::new(Algorithm::EdDSA) };
        jsonwebtoken::encode(&header, &WithAudience { aud: AUDIENCE, claims }, &self.key).map_err(|_| BadKey)
    }
}

pub struct Verifier {
    keys: HashMap<String, DecodingKey>,
    validation: Validation,
    verified: TokenCache,
}

impl Verifier {
    pub fn new(keys: &[PublicKey]) -> Result<Self, BadKey> {
        let validation = strict_validation(Validation::new(Algorithm::EdDSA), AUDIENCE);
        let keys =
            keys.iter().map(|key| Some((key.id.clone(), DecodingKey::from_ed_components(&key.x).ok()?)));
        let keys = keys.collect::<Option<_>>().ok_or(BadKey)?;
        Ok(Self { keys, validation, verified: TokenCache::default() })
    }

    pub fn verify(&self, token: &str) -> Result<Arc<Claims>, Rejection> {
        if let Some(claims) = self.verified.get(token) {
            return Ok(claims);
        }
        let header = jsonwebtoken::decode_header(token).map_err(|_| Rejection::Invalid)?;
        let key = header.kid.and_then(|id| self.keys.get(&id)).ok_or(Rejection::Invalid)?;
        Ok(self.verified.add(token, jsonwebtoken::decode(token, key, &self.validation)?.claims))
    }
}

/// A cache of verified tokens, since checking a signature costs more than all the rest of a request. Drop the cache
/// when the verifying keys change. It checks expiry, but not revocation.
#[derive(SmartDefault)]
pub struct TokenCache(#[default(Cache::new(CACHED_TOKENS))] Cache<Box<str>, Arc<Claims>>);

impl TokenCache {
    pub fn get(&self, token: &str) -> Option<Arc<Claims>> {
        self.0.get(token).filter(|claims| jsonwebtoken::get_current_timestamp() < claims.expires)
    }

    pub fn add(&self, token: &str, claims: Claims) -> Arc<Claims> {
        let claims = Arc::new(claims);
        if token.len() <= MAX_CACHED_TOKEN_BYTES {
            self.0.insert(token.into(), Arc::clone(&claims));
        }
        claims
    }
}

/// Tightens jsonwebtoken's defaults, which allow a minute of leeway, ignore `nbf`, and accept a token with no audience.
pub fn strict_validation(mut validation: Validation, audience: &str) -> Validation {
    validation.leeway = 0;
    validation.validate_nbf = true;
    validation.set_audience(&[audience]);
    validation.set_required_spec_claims(&["aud", "exp"]);
    validation
}

impl From<jsonwebtoken::errors::Error> for Rejection {
    fn from(error: jsonwebtoken::errors::Error) -> Self {
        if *error.kind() == ErrorKind::ExpiredSignature { Self::Expired } else { Self::Invalid }
    }
}

#[cfg(any(test, fuzzing))]
pub mod invariants {
    use std::sync::LazyLock;

    use serde_json::Value;

    use super::*;

    static KEY: LazyLock<Ed25519KeyPair> =
        LazyLock::new(|| Ed25519KeyPair::from_seed_unchecked(&[7; 32]).expect("any 32 bytes are a seed"));
    static VERIFIER: LazyLock<Verifier> = LazyLock::new(|| {
        Verifier::new(&[PublicKey { id: "ours".into(), x: BASE64.encode(KEY.public_key()) }])
            .expect("it is a key")
    });

    /// Signs `text` (a JWT's header and claims, one line each) with the trusted key, and returns whether the token
    /// verifies. Asserts that a token which verifies has the right algorithm, key id, audience and times.
    pub fn check(text: &str) -> bool {
        assert_eq!(VERIFIER.verify(text), Err(Rejection::Invalid));

        let (header, claims) = text.split_once('\n').unwrap_or_default();
        let signed = format!("{}.{}", BASE64.encode(header), BASE64.encode(claims));
        let sign = |message: &str| format!("{signed}.{}", BASE64.encode(KEY.sign(message.as_bytes())));
        let before = jsonwebtoken::get_current_timestamp();
        let Ok(granted) = VERIFIER.verify(&sign(&signed)) else { return false };
        assert_eq!(VERIFIER.verify(&sign("something else")), Err(Rejection::Invalid));

        if let [Ok(header), Ok(claims)] = [header, claims].map(serde_json::from_str::<Value>) {
            assert!(header["alg"] == "EdDSA" && header["kid"] == "ours");
            let audience = &claims["aud"];
            assert!(
                audience == AUDIENCE || audience.as_array().is_some_and(|all| all.contains(&AUDIENCE.into()))
            );
            assert!(claims["sub"] == granted.sandbox.as_str() && claims["exp"] == granted.expires);
            assert!(granted.expires >= before);
            assert!(
                claims["nbf"].as_u64().is_none_or(|start| start <= jsonwebtoken::get_current_timestamp())
            );
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;

    fn signer() -> Signer {
        Signer::new(&Signer::generate().unwrap()).unwrap()
    }

    fn verifier(signer: &Signer) -> Verifier {
        Verifier::new(std::slice::from_ref(signer.public_key())).unwrap()
    }

    fn claims(lifetime: i64) -> Claims {
        Claims {
            all_ports: false,
            principals: Vec::new(),
            visitor: None,
            sandbox: "a".repeat(SandboxId::LENGTH).parse().unwrap(),
            ports: vec![Port::HTTP],
            expires: jsonwebtoken::get_current_timestamp().saturating_add_signed(lifetime),
            id: "one".into(),
            age: Issued::Generation(0),
        }
    }

    #[test]
    fn a_token_is_valid_until_it_expires_with_no_leeway() {
        let (signer, live) = (signer(), claims(600));
        assert_eq!(verifier(&signer).verify(&signer.sign(&live).unwrap()), Ok(live.into()));
        assert_eq!(verifier(&signer).verify(&signer.sign(&claims(-1)).unwrap()), Err(Rejection::Expired));
    }

    #[test]
    fn a_token_that_has_been_verified_still_expires() {
        let verified = TokenCache::default();
        verified.add("live", claims(600));
        verified.add("over", claims(0));
        assert_eq!(["live", "over", "liv"].map(|token| verified.get(token).is_some()), [true, false, false]);
    }

    #[test]
    fn any_changed_byte_is_refused() {
        let signer = signer();
        let token = signer.sign(&claims(600)).unwrap();
        let verifier = verifier(&signer);
        verifier.verify(&token).unwrap();
        let assert_refused = |changed: String| {
            assert!(changed == token || verifier.verify(&changed) == Err(Rejection::Invalid), "{changed}")
        };
        for (position, byte) in token.bytes().enumerate() {
            let (before, after) = (&token[..position], &token[position + 1..]);
            assert_refused(format!("{before}{after}"));
            (0..7).for_each(|bit| assert_refused(format!("{before}{}{after}", char::from(byte ^ 1 << bit))));
        }
        // Lenient base64 decoders ignore the last character's four spare bits, and accept padding, whitespace and `+/`.
        for other in '\0'..='\x7f' {
            assert_refused(format!("{}{other}", &token[..token.len() - 1]));
            assert_refused(format!("{token}{other}"));
            assert_refused(format!("{other}{token}"));
        }
        assert_refused(format!("{token}=="));
        assert_refused(token.replace('-', "+").replace('_', "/"));
    }

    #[test]
    fn a_signature_is_not_malleable() {
        /// The order of Ed25519's group, low half first. Adding it to a signature's scalar still satisfies the
        /// verification equation.
        const ORDER: [u128; 2] = [0x14def9dea2f79cd65812631a5cf5d3ed, 1 << 124];

        let signer = signer();
        let token = signer.sign(&claims(600)).unwrap();
        let (signed, signature) = token.rsplit_once('.').unwrap();
        let signature = BASE64.decode(signature).unwrap();
        let half = |start: usize| u128::from_le_bytes(*signature[start..].first_chunk().unwrap());
        let (low, carry) = half(32).overflowing_add(ORDER[0]);
        let high = half(48) + ORDER[1] + u128::from(carry);
        let twin = BASE64.encode([&signature[..32], &low.to_le_bytes(), &high.to_le_bytes()].concat());
        assert_eq!(verifier(&signer).verify(&format!("{signed}.{twin}")), Err(Rejection::Invalid));
    }

    #[test]
    fn another_key_algorithm_audience_or_purpose_is_refused() {
        let (ours, theirs) = (signer(), signer());
        let accepts = |token: &str| verifier(&ours).verify(token).is_ok();
        let sign = |algorithm, key: &EncodingKey, claims: &Value| {
            let header = Header { kid: Some(ours.public.id.clone()), ..Header::new(algorithm) };
            jsonwebtoken::encode(&header, claims, key).unwrap()
        };
        let mut good = json!(claims(600));
        good["aud"] = AUDIENCE.into();
        assert!(accepts(&sign(Algorithm::EdDSA, &ours.key, &good)));

        assert!(!accepts(&theirs.sign(&claims(600)).unwrap()));
        assert!(!accepts(&sign(Algorithm::EdDSA, &theirs.key, &good)));
        for public in [BASE64.decode(&ours.public.x).unwrap(), ours.public.x.clone().into()] {
            assert!(!accepts(&sign(Algorithm::HS256, &EncodingKey::from_secret(&public).unwrap(), &good)));
        }
        for algorithm in ["none", "None", "", "EdDSA"] {
            let header = json!({ "alg": algorithm, "kid": ours.public.id });
            let unsigned = [&header, &good].map(|part| BASE64.encode(part.to_string())).join(".");
            assert!(!accepts(&unsigned) && !accepts(&format!("{unsigned}.")), "{algorithm}");
        }
        let mut misaddressed = good.clone();
        misaddressed["aud"] = "porthole-api".into();
        assert!(!accepts(&sign(Algorithm::EdDSA, &ours.key, &misaddressed)));
        // A token that was signed for another purpose lacks some of these claims.
        for claim in good.as_object().unwrap().keys() {
            let mut other = good.clone();
            other.as_object_mut().unwrap().remove(claim);
            assert!(!accepts(&sign(Algorithm::EdDSA, &ours.key, &other)), "without {claim}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn a_correctly_signed_token_still_needs_valid_header_and_claims(
            algorithm in select(&["EdDSA", "EdDSA", "EdDSA", "none", "HS256", "eddsa"]),
            key in select(&["ours", "ours", "ours", "theirs"]),
            audience in select(&[
                r#""porthole-preview""#, r#"["a","porthole-preview"]"#, r#""porthole""#, "[]", "null", "1",
            ]),
            lifetime in select(&[600, 600, -1]),
        ) {
            let header = format!(r#"{{"alg":"{algorithm}","kid":"{key}"}}"#);
            let rest = &serde_json::to_string(&claims(lifetime)).unwrap()[1..];
            prop_assert_eq!(
                invariants::check(&format!("{header}\n{{\"aud\":{audience},{rest}")),
                algorithm == "EdDSA" && key == "ours" && audience.contains(AUDIENCE) && lifetime > 0
            );
        }
    }
}
