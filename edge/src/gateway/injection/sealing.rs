//! Placeholders for the credentials that an API hands out. Each is its credential, encrypted, so it needs no storage,
//! and works after a restart, in a fork and on another host.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, Nonce, UnboundKey};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::header::AUTHORIZATION;
use http::{HeaderValue, Request};
use porthole_config::Secret;
use porthole_config::policy::Injection;
use porthole_plugin_host::SEALED_PREFIX;
use porthole_runtime::authority::DerivedKey;
use porthole_wire::watch::Egress;

use super::credential_fields::split_scheme;
use crate::gateway::shared::SharedState;

const MAX_PER_REQUEST: usize = 64;

/// A placeholder opens only for the same hosts, and only until one of the injection's secrets is set again.
pub(super) struct Sealer {
    key: LessSafeKey,
    context: String,
}

impl Sealer {
    pub(super) fn new(shared: &SharedState, config: &Egress, injection: &Injection) -> Option<Self> {
        let key = shared.issuer.load().as_ref()?.derive_key(DerivedKey::Sealing);
        let secrets = injection.secrets.iter().map(|name| {
            let secret = shared.plugins.secret(&config.name.sibling(config.bound_secret(name)))?;
            Some((secret.name.name.clone(), secret.generation))
        });
        let context =
            serde_json::json!([config.name.tenant, injection.hosts, secrets.collect::<Option<Vec<_>>>()?])
                .to_string();
        Some(Self { key: LessSafeKey::new(UnboundKey::new(&AES_256_GCM_SIV, &key).ok()?), context })
    }

    pub(super) fn seal(&self, value: &Secret) -> Option<String> {
        let mut bytes = value.expose().as_bytes().to_vec();
        self.key.seal_in_place_append_tag(nonce(), Aad::from(&self.context), &mut bytes).ok()?;
        Some(format!("{SEALED_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(bytes)))
    }

    pub(super) fn unseal(&self, placeholder: &str) -> Option<Secret> {
        let mut bytes = BASE64_URL_SAFE_NO_PAD.decode(placeholder.strip_prefix(SEALED_PREFIX)?).ok()?;
        let value = self.key.open_in_place(nonce(), Aad::from(&self.context), &mut bytes).ok()?;
        Some(Secret::new(str::from_utf8(value).ok()?.into()))
    }
}

/// With AES-GCM-SIV, a fixed nonce reveals only whether two credentials are the same.
fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}

/// The sealed placeholders in a request's headers and query.
#[derive(Default)]
pub(super) struct SealedPlaceholders {
    pub(super) genuine: Vec<String>,
    /// Whether an `Authorization` header was dropped, because its placeholder does not open for this host.
    pub(super) has_dropped_header: bool,
}

impl SealedPlaceholders {
    /// Without its stale token, a client gets the server's own challenge, and signs in again. The error is the reason
    /// for denying the request.
    pub(super) fn find<B>(
        request: &mut Request<B>,
        shared: &SharedState,
        config: &Egress,
        injections: &[&Injection],
    ) -> Result<Self, String> {
        let scanned =
            request.headers().iter().filter(|(name, _)| !injections.is_empty() || *name == AUTHORIZATION);
        let mut genuine = Vec::new();
        scanned.for_each(|(_, value)| genuine.append(&mut in_header(value)));
        genuine.extend(words(request.uri().query().filter(|_| !injections.is_empty()).unwrap_or_default()));
        if genuine.is_empty() {
            return Ok(Self::default());
        } else if genuine.len() > MAX_PER_REQUEST {
            return Err(format!("it has more than {MAX_PER_REQUEST} sealed placeholders"));
        }
        let sealers =
            Vec::from_iter(injections.iter().filter_map(|injection| Sealer::new(shared, config, injection)));
        genuine.retain(|word| sealers.iter().any(|sealer| sealer.unseal(word).is_some()));
        let is_stale = request
            .headers()
            .get_all(AUTHORIZATION)
            .iter()
            .flat_map(in_header)
            .any(|word| !genuine.contains(&word));
        Ok(Self {
            genuine,
            has_dropped_header: is_stale && request.headers_mut().remove(AUTHORIZATION).is_some(),
        })
    }
}

fn in_header(value: &HeaderValue) -> Vec<String> {
    // Most values are too short, and finding the scheme costs more than the search.
    if value.len() < SEALED_PREFIX.len() {
        return Vec::new();
    }
    words(&split_scheme(value.to_str().unwrap_or_default()).1)
}

fn words(text: &str) -> Vec<String> {
    if !text.contains(SEALED_PREFIX) {
        return Vec::new();
    }
    let is_separator = |char: char| !char.is_ascii_alphanumeric() && !"-_".contains(char);
    let starts = text.match_indices(SEALED_PREFIX).take(MAX_PER_REQUEST + 1);
    starts.filter_map(|(start, _)| text[start..].split(is_separator).next()).map(String::from).collect()
}
