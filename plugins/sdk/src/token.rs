//! Keeps a token that expires: cached, renewed early, by one call at a time, and scrubbed from answers.

use serde::{Deserialize, Serialize};

use crate::{Request, Response, Result, cache, conceal, log, note, now, set_note};

const TOKEN: &str = "token";
const FAILURE: &str = "token-failure";
const DISCARDED: &str = "token-discarded";

/// A token is renewed when this part of its life is left, and at most this long before its end.
const EARLY_PART: u64 = 5;
const EARLIEST_MILLIS: u64 = 300_000;
/// So that calls which have waited for a renewal that failed do not each try it again.
const FAILURE_SECONDS: u32 = 2;
/// A guest can provoke a 401, and must not be able to cause a renewal with each.
const DISCARD_PAUSE_SECONDS: u32 = 30;

pub struct Token {
    pub value: String,
    pub lifetime_seconds: u64,
}

#[derive(Serialize, Deserialize)]
struct Kept {
    value: String,
    renew_at: u64,
    expires_at: u64,
}

/// The token for a request. `obtain` is called when there is none, or it is near its end.
pub fn for_request(request: &Request, obtain: impl FnOnce() -> Result<Token>) -> Result<String> {
    let value = match kept() {
        // While another call renews it, the old one is still good.
        Some(token) if now() < token.renew_at || !cache::try_lock() => token.value,
        _ => renew(obtain)?,
    };
    conceal(&value);
    set_note(value.as_bytes())?;
    request.watch_response();
    Ok(value)
}

/// For [`Plugin::on_response`](crate::Plugin::on_response): a token that has been revoked is not used again.
pub fn discard_if_refused(response: &Response) -> Result<()> {
    let is_refused = response.status() == 401 && kept().is_some_and(|token| token.value.as_bytes() == note());
    if is_refused && cache::get(DISCARDED).is_none() {
        cache::set(DISCARDED, &[], DISCARD_PAUSE_SECONDS)?;
        cache::set(TOKEN, &[], 0)?;
    }
    Ok(())
}

fn renew(obtain: impl FnOnce() -> Result<Token>) -> Result<String> {
    cache::lock();
    let started = now();
    let obtained = match (kept(), cache::get(FAILURE)) {
        (Some(token), _) if started < token.renew_at => return Ok(token.value),
        (_, Some(failure)) => Err(String::from_utf8_lossy(&failure).into_owned()),
        (_, None) => obtain().inspect_err(|failure| {
            let _ = cache::set(FAILURE, failure.as_bytes(), FAILURE_SECONDS);
        }),
    };
    match (obtained, kept()) {
        (Ok(Token { value, lifetime_seconds }), _) => {
            let seconds = u32::try_from(lifetime_seconds).unwrap_or(u32::MAX);
            let lifetime = u64::from(seconds) * 1000;
            let expires_at = started + lifetime;
            let token =
                Kept { value, renew_at: expires_at - EARLIEST_MILLIS.min(lifetime / EARLY_PART), expires_at };
            cache::set(TOKEN, &serde_json::to_vec(&token).map_err(|error| error.to_string())?, seconds)?;
            Ok(token.value)
        }
        (Err(failure), Some(old)) => {
            log(&format!("the token is used until it ends, since it cannot be renewed: {failure}"));
            Ok(old.value)
        }
        (Err(failure), None) => Err(failure),
    }
}

fn kept() -> Option<Kept> {
    serde_json::from_slice(&cache::get(TOKEN)?).ok().filter(|token: &Kept| now() < token.expires_at)
}
