//! Manages an expiring access token: caches it, renews it early and in one call at a time, and scrubs it from
//! responses.

use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::{Message, Request, Response, Result, cache, conceal, log, note, now, set_note};

const TOKEN: &str = "token";
const FAILURE: &str = "token-failure";
const RETRY_AFTER: &str = "token-retry-after";
const DISCARDED: &str = "token-discarded";

/// A token is renewed in the last fifth of its lifetime, but at most five minutes before it expires.
const RENEW_EARLY_DIVISOR: u64 = 5;
const MAX_RENEW_EARLY_MILLIS: u64 = 300_000;
/// How long a failed renewal is cached, so that the calls which waited for it do not each try again.
const FAILURE_SECONDS: u32 = 2;
/// The longest `Retry-After` that is obeyed, so that one wrong header cannot stop renewals for good.
const MAX_RETRY_AFTER_SECONDS: u32 = 3600;
/// The minimum time between two discards of a token. A guest can provoke a 401, and must not be able to force a renewal
/// each time.
const DISCARD_INTERVAL_SECONDS: u32 = 30;

pub struct Token {
    pub value: String,
    pub lifetime_seconds: u64,
}

#[derive(Serialize, Deserialize)]
struct CachedToken {
    value: String,
    renew_at: u64,
    expires_at: u64,
}

/// Returns the token to use for `request`. Calls `obtain` if no token is cached, or the cached token is about to
/// expire.
pub fn for_request(request: &Request, obtain: impl FnOnce() -> Result<Token>) -> Result<String> {
    let value = match cached() {
        // While another call is renewing the token, the old token is still valid.
        Some(token) if now() < token.renew_at || !cache::try_lock() => token.value,
        _ => renew(obtain)?,
    };
    conceal(&value);
    set_note(value.as_bytes())?;
    request.watch_response();
    Ok(value)
}

/// Posts to a token endpoint. If the endpoint fails with `Retry-After`, [`for_request`] attempts no renewal until then.
pub fn post(url: &str, headers: &[(String, Vec<u8>)], body: &[u8]) -> Result<Message> {
    let response = crate::fetch("POST", url, headers, body)?;
    if let Some(seconds) = retry_after(&response).filter(|_| response.status >= 400) {
        let failure =
            format!("the token endpoint answered {}, and asked for a wait of {seconds} s", response.status);
        // A full cache must not lose the response, which may hold a rotated refresh token.
        let _ = cache::set(RETRY_AFTER, failure.as_bytes(), seconds);
    }
    Ok(response)
}

/// Drops the cached token after a 401 response, since it may have been revoked. Call it from
/// [`Plugin::on_response`](crate::Plugin::on_response).
pub fn discard_if_refused(response: &Response) -> Result<()> {
    let is_refused =
        response.status() == 401 && cached().is_some_and(|token| token.value.as_bytes() == note());
    if is_refused && cache::get(DISCARDED).is_none() {
        cache::set(DISCARDED, &[], DISCARD_INTERVAL_SECONDS)?;
        cache::set(TOKEN, &[], 0)?;
    }
    Ok(())
}

fn renew(obtain: impl FnOnce() -> Result<Token>) -> Result<String> {
    cache::lock();
    let started = now();
    let obtained = match (cached(), cache::get(FAILURE).or_else(|| cache::get(RETRY_AFTER))) {
        (Some(token), _) if started < token.renew_at => return Ok(token.value),
        (_, Some(failure)) => Err(String::from_utf8_lossy(&failure).into_owned()),
        (_, None) => obtain().inspect_err(|failure| {
            let _ = cache::set(FAILURE, failure.as_bytes(), FAILURE_SECONDS);
        }),
    };
    match (obtained, cached()) {
        (Ok(Token { value, lifetime_seconds }), _) => {
            let seconds = u32::try_from(lifetime_seconds).unwrap_or(u32::MAX);
            let lifetime = u64::from(seconds) * 1000;
            let expires_at = started + lifetime;
            let token = CachedToken {
                value,
                renew_at: expires_at - MAX_RENEW_EARLY_MILLIS.min(lifetime / RENEW_EARLY_DIVISOR),
                expires_at,
            };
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

/// The header holds either a number of seconds or a date.
fn retry_after(response: &Message) -> Option<u32> {
    let (_, value) = response.headers.iter().find(|(name, _)| name == "retry-after")?;
    let value = str::from_utf8(value).ok()?.trim();
    let seconds = value.parse().ok().or_else(|| {
        let now = UNIX_EPOCH + Duration::from_secs(now() / 1000);
        Some(httpdate::parse_http_date(value).ok()?.duration_since(now).ok()?.as_secs())
    })?;
    Some(seconds.min(MAX_RETRY_AFTER_SECONDS.into()) as u32)
}

fn cached() -> Option<CachedToken> {
    serde_json::from_slice(&cache::get(TOKEN)?).ok().filter(|token: &CachedToken| now() < token.expires_at)
}
