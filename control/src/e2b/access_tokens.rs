//! The tokens of the guest API. A token stands for one API key on one sandbox, and dies with either.
//!
//! Its form is `SANDBOX.KEY.GENERATION.MAC`, of E2B's id of the sandbox, the key's id, and the generation of the
//! sandbox's tokens, which `porthole revoke` raises.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::error::{Error, Result};
use crate::store::{E2bSandbox, KeyDigest, Purpose, SandboxRow, Tx};
use crate::write_queue::WriteQueue;

/// A signed URL works for the keys that connected to its sandbox last, up to this many.
const MAX_KEYS_PER_SANDBOX: usize = 16;
/// The list of issued tokens is read again when it is this old, to drop those of deleted sandboxes.
const MAX_LIST_AGE: Duration = Duration::from_secs(300);
const SANDBOXES_PER_QUERY: u32 = 500;

/// The caller must store the record.
pub(super) fn issue(tx: &Tx<'_>, E2bSandbox { row, record }: &mut E2bSandbox, key: &str) -> Result<String> {
    record.keys.retain(|known| known != key);
    record.keys.push(key.into());
    record.keys.drain(..record.keys.len().saturating_sub(MAX_KEYS_PER_SANDBOX));
    token_of(tx, &secret(tx)?, row, key)?.ok_or(Error::Unauthorized)
}

/// The token's key, and its sandbox unless that has been deleted.
pub(super) fn verify(tx: &Tx<'_>, token: &str) -> Result<(KeyDigest, Option<SandboxRow>)> {
    let [id, key, generation, mac] = Vec::from_iter(token.split('.'))[..] else {
        return Err(Error::Unauthorized);
    };
    let digest = tx.digest_of_api_key(key)?.ok_or(Error::Unauthorized)?;
    let mac = BASE64.decode(mac).map_err(|_| Error::Unauthorized)?;
    hmac::verify(&secret(tx)?, signed_text(id, &digest, generation).as_bytes(), &mac)
        .map_err(|_| Error::Unauthorized)?;
    match tx.sandbox_with_label(id)? {
        Some(row) if row.token_generation.to_string() != generation => Err(Error::Unauthorized),
        row => Ok((digest, row)),
    }
}

fn token_of(tx: &Tx<'_>, secret: &hmac::Key, row: &SandboxRow, key: &str) -> Result<Option<String>> {
    let (id, generation) = (&row.label, row.token_generation.to_string());
    Ok(tx.digest_of_api_key(key)?.map(|digest| {
        let mac = BASE64.encode(hmac::sign(secret, signed_text(id, &digest, &generation).as_bytes()));
        format!("{id}.{key}.{generation}.{mac}")
    }))
}

fn signed_text(id: &str, key: &KeyDigest, generation: &str) -> String {
    format!("{id}.{}.{generation}", key.fingerprint())
}

fn secret(tx: &Tx<'_>) -> Result<hmac::Key> {
    Ok(hmac::Key::new(hmac::HMAC_SHA256, tx.authority(Purpose::E2b)?.key.expose().as_bytes()))
}

/// Every token that has been issued. A signed URL does not name its sandbox, so its signature is tried against them all.
#[derive(Default)]
pub(super) struct IssuedTokens {
    /// Held during a search, so that strangers' signatures can occupy one core at most.
    loaded: Mutex<Option<(Instant, Vec<String>)>>,
    /// Issued since `loaded` was read. `None` while that is not in use, so that this cannot grow for ever.
    recent: parking_lot::Mutex<Option<(Instant, Vec<String>)>>,
}

impl IssuedTokens {
    /// Call after the token's record has been stored.
    pub(super) fn add(&self, token: &str) {
        let mut recent = self.recent.lock();
        recent.take_if(|(since, _)| since.elapsed() > MAX_LIST_AGE);
        recent.iter_mut().for_each(|(_, tokens)| tokens.push(token.into()));
    }

    /// The result must still be verified.
    pub(super) async fn find(
        &self,
        queue: &Arc<WriteQueue>,
        matches: impl Fn(&str) -> bool,
    ) -> Result<Option<String>> {
        let mut loaded = self.loaded.lock().await;
        let recent = self.recent.lock().as_mut().map(|(_, tokens)| std::mem::take(tokens));
        match (&mut *loaded, recent) {
            (Some((since, tokens)), Some(recent)) if since.elapsed() <= MAX_LIST_AGE => tokens.extend(recent),
            _ => {
                (*loaded, *self.recent.lock()) = (None, Some((Instant::now(), Vec::new())));
                *loaded = Some((Instant::now(), load(queue).await?));
            }
        }
        let mut tokens = loaded.iter().flat_map(|(_, tokens)| tokens).rev();
        Ok(tokio::task::block_in_place(|| tokens.find(|token| matches(token)).cloned()))
    }
}

async fn load(queue: &Arc<WriteQueue>) -> Result<Vec<String>> {
    let mut all = Vec::new();
    for tenant in queue.transact(|tx| tx.tenants()).await? {
        let mut next = Some(Default::default());
        while let Some(after) = next {
            let tenant = tenant.clone();
            let read_page = move |tx: &Tx<'_>| {
                let (page, secret) =
                    (tx.e2b_sandboxes(&tenant, &after, true, SANDBOXES_PER_QUERY)?, secret(tx)?);
                let issued =
                    page.iter().flat_map(|sandbox| sandbox.record.keys.iter().map(|key| (&sandbox.row, key)));
                let tokens = issued.filter_map(|(row, key)| token_of(tx, &secret, row, key).transpose());
                Ok((tokens.collect::<Result<Vec<_>>>()?, page.last().map(E2bSandbox::cursor)))
            };
            let tokens;
            (tokens, next) = queue.transact(read_page).await?;
            all.extend(tokens);
        }
    }
    Ok(all)
}
