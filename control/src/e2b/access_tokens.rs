//! The tokens of the guest API. A token stands for one API key on one sandbox, and ends with either.
//!
//! Its form is `SANDBOX.KEY.MAC`, of Porthole's ids of the sandbox and the key.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use porthole_config::SandboxId;

use crate::error::{Error, Result};
use crate::store::{E2bSandbox, KeyDigest, Purpose, SandboxRow, Tx};

/// A signed URL works for the keys that connected to its sandbox last, up to this many.
const MAX_KEYS_PER_SANDBOX: usize = 16;

pub(super) struct AccessToken {
    pub(super) text: String,
    pub(super) key: KeyDigest,
}

/// The caller must store the record.
pub(super) fn issue(
    tx: &Tx<'_>,
    E2bSandbox { row, record }: &mut E2bSandbox,
    key: &str,
) -> Result<AccessToken> {
    record.keys.retain(|known| known != key);
    record.keys.push(key.into());
    record.keys.drain(..record.keys.len().saturating_sub(MAX_KEYS_PER_SANDBOX));
    token_of(tx, &secret(tx)?, &row.id, key)?.ok_or(Error::Unauthorized)
}

/// The tokens that have been issued for these sandboxes, and are still valid.
pub(super) fn issued(tx: &Tx<'_>, sandboxes: &[E2bSandbox]) -> Result<Vec<AccessToken>> {
    if sandboxes.is_empty() {
        return Ok(Vec::new());
    }
    let secret = secret(tx)?;
    let pairs =
        sandboxes.iter().flat_map(|sandbox| sandbox.record.keys.iter().map(|key| (&sandbox.row.id, key)));
    pairs.filter_map(|(id, key)| token_of(tx, &secret, id, key).transpose()).collect()
}

/// The token's key, and its sandbox unless that has been deleted.
pub(super) fn verify(tx: &Tx<'_>, token: &str) -> Result<(KeyDigest, Option<SandboxRow>)> {
    let [id, key, mac] = Vec::from_iter(token.split('.'))[..] else { return Err(Error::Unauthorized) };
    let digest = tx.digest_of_api_key(key)?.ok_or(Error::Unauthorized)?;
    let mac = BASE64.decode(mac).map_err(|_| Error::Unauthorized)?;
    let id = id.parse().map_err(|_| Error::Unauthorized)?;
    hmac::verify(&secret(tx)?, signed_text(&id, &digest).as_bytes(), &mac)
        .map_err(|_| Error::Unauthorized)?;
    Ok((digest, tx.sandbox_with_id(&id)?))
}

fn token_of(tx: &Tx<'_>, secret: &hmac::Key, id: &SandboxId, key: &str) -> Result<Option<AccessToken>> {
    Ok(tx.digest_of_api_key(key)?.map(|digest| {
        let mac = BASE64.encode(hmac::sign(secret, signed_text(id, &digest).as_bytes()));
        AccessToken { text: format!("{id}.{key}.{mac}"), key: digest }
    }))
}

fn signed_text(id: &SandboxId, key: &KeyDigest) -> String {
    format!("{id}.{}", key.fingerprint())
}

/// A digest that nobody else can compute, and that is never a token's MAC.
pub(super) fn keyed_digest(tx: &Tx<'_>, text: &str) -> Result<hmac::Tag> {
    Ok(hmac::sign(&secret(tx)?, format!("digest:{text}").as_bytes()))
}

fn secret(tx: &Tx<'_>) -> Result<hmac::Key> {
    Ok(hmac::Key::new(hmac::HMAC_SHA256, tx.authority(Purpose::E2b)?.key.expose().as_bytes()))
}
