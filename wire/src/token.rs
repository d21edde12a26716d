//! Preview tokens: JWTs that control signs with Ed25519 and the edge verifies.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use porthole_config::{Port, SandboxId, Secret};
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};

const AUDIENCE: &str = "porthole-preview";
const TOKENS_KEPT: usize = 16_384;
const MAX_KEPT_BYTES: usize = 4096;

/// The query parameter that carries a token in a link.
pub const PARAMETER: &str = "porthole_token";

/// The `Upgrade` with which a token's holder asks for plain TCP to a preview's port.
pub const TCP_UPGRADE: &str = "porthole-tcp";

/// A link passes through each of its ports, and browsers follow 20 redirects.
pub const MAX_PORTS: usize = 16;

/// What a token grants.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claims {
    #[serde(rename = "sub")]
    pub sandbox: SandboxId,
    pub ports: Vec<Port>,
    /// Seconds since the Unix epoch.
    #[serde(rename = "exp")]
    pub expires: u64,
    #[serde(rename = "jti")]
    pub id: String,
    /// Whom it was made for. Only a preview's plugins look at this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub visitor: Option<String>,
    #[serde(flatten)]
    pub age: Age,
}

/// What tells whether a token was made before its sandbox's tokens were revoked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Age {
    /// How often they had been revoked by then. Porthole's own tokens say this.
    #[serde(rename = "gen")]
    Generation(u64),
    /// A platform's tokens have only its clock.
    #[serde(rename = "iat")]
    IssuedAt(u64),
}

/// Which of a sandbox's tokens have been ended early.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocations {
    /// How often all of them were.
    pub generation: u64,
    /// When they last were, in seconds since the Unix epoch.
    pub last: Option<u64>,
    /// Single tokens, since then.
    pub ids: BTreeSet<String>,
}

impl Revocations {
    pub fn end(&self, claims: &Claims) -> bool {
        match claims.age {
            Age::Generation(generation) => generation < self.generation || self.ids.contains(&claims.id),
            Age::IssuedAt(time) => self.last.is_some_and(|last| time <= last),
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

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PublicKey {
    pub id: String,
    /// The point, in unpadded base64url.
    pub x: String,
}

pub struct Signer {
    key: EncodingKey,
    public: PublicKey,
}

impl Signer {
    /// A new private key, in the form that [`Signer::new`] takes.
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
        struct Addressed<'a> {
            aud: &'static str,
            #[serde(flatten)]
            claims: &'a Claims,
        }

        let header = Header { kid: Some(self.public.id.clone()), typ: None, ..Header::new(Algorithm::EdDSA) };
        jsonwebtoken::encode(&header, &Addressed { aud: AUDIENCE, claims }, &self.key).map_err(|_| BadKey)
    }
}

pub struct Verifier {
    keys: HashMap<String, DecodingKey>,
    validation: Validation,
    verified: Verified,
}

impl Verifier {
    pub fn new(keys: &[PublicKey]) -> Result<Self, BadKey> {
        let validation = strict(Validation::new(Algorithm::EdDSA), AUDIENCE);
        let keys =
            keys.iter().map(|key| Some((key.id.clone(), DecodingKey::from_ed_components(&key.x).ok()?)));
        Ok(Self {
            keys: keys.collect::<Option<_>>().ok_or(BadKey)?,
            validation,
            verified: Verified::default(),
        })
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

/// Tokens whose signature has been checked, which costs more than all the rest of a request. It must be
/// dropped with the keys that checked them, and knows nothing of revocations.
pub struct Verified(Cache<Box<str>, Arc<Claims>>);

impl Default for Verified {
    fn default() -> Self {
        Self(Cache::new(TOKENS_KEPT))
    }
}

impl Verified {
    pub fn get(&self, token: &str) -> Option<Arc<Claims>> {
        self.0.get(token).filter(|claims| jsonwebtoken::get_current_timestamp() < claims.expires)
    }

    pub fn add(&self, token: &str, claims: Claims) -> Arc<Claims> {
        let claims = Arc::new(claims);
        if token.len() <= MAX_KEPT_BYTES {
            self.0.insert(token.into(), Arc::clone(&claims));
        }
        claims
    }
}

/// The library's defaults allow a minute of leeway, ignore `nbf`, and pass a token that has no audience.
pub fn strict(mut validation: Validation, audience: &str) -> Validation {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn signer() -> Signer {
        Signer::new(&Signer::generate().unwrap()).unwrap()
    }

    fn verifier(signer: &Signer) -> Verifier {
        Verifier::new(std::slice::from_ref(signer.public_key())).unwrap()
    }

    fn claims(lifetime: i64) -> Claims {
        Claims {
            visitor: None,
            sandbox: "a".repeat(SandboxId::LENGTH).parse().unwrap(),
            ports: vec![Port::HTTP],
            expires: jsonwebtoken::get_current_timestamp().saturating_add_signed(lifetime),
            id: "one".into(),
            age: Age::Generation(0),
        }
    }

    #[test]
    fn a_token_holds_until_it_expires_with_no_leeway() {
        let (signer, live) = (signer(), claims(600));
        assert_eq!(verifier(&signer).verify(&signer.sign(&live).unwrap()), Ok(live.into()));
        assert_eq!(verifier(&signer).verify(&signer.sign(&claims(-1)).unwrap()), Err(Rejection::Expired));
    }

    #[test]
    fn a_token_that_has_been_verified_still_expires() {
        let verified = Verified::default();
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
        for position in 0..token.len() {
            let mut changed = token.clone().into_bytes();
            changed[position] = if changed[position] == b'A' { b'B' } else { b'A' };
            let changed = String::from_utf8(changed).unwrap();
            assert_eq!(verifier.verify(&changed), Err(Rejection::Invalid), "{position}");
        }
    }

    #[test]
    fn another_key_or_no_signature_is_refused() {
        let (ours, theirs) = (signer(), signer());
        let token = theirs.sign(&claims(600)).unwrap();
        assert_eq!(verifier(&ours).verify(&token), Err(Rejection::Invalid));

        let header = BASE64.encode(format!(r#"{{"alg":"none","kid":"{}"}}"#, ours.public.id));
        let unsigned = format!("{header}.{}.", token.split('.').nth(1).unwrap());
        assert_eq!(verifier(&ours).verify(&unsigned), Err(Rejection::Invalid));
    }
}
