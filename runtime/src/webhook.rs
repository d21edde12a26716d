//! Signs a POST as the Standard Webhooks specification says.

use anyhow::{Context, Result};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::CONTENT_TYPE;
use http::{Request, Uri};
use porthole_config::Secret;

/// `time` is in seconds since the Unix epoch. A message that is sent again keeps its `id`.
pub fn signed_request(
    url: &Uri,
    secret: &Secret,
    id: &str,
    time: i64,
    json: String,
) -> Result<Request<String>> {
    let key = BASE64_STANDARD.decode(secret.expose().trim_start_matches("whsec_"));
    let key = hmac::Key::new(hmac::HMAC_SHA256, &key.ok().context("the hooks' secret is damaged")?);
    let signature = BASE64_STANDARD.encode(hmac::sign(&key, format!("{id}.{time}.{json}").as_bytes()));
    let request = Request::post(url).header(CONTENT_TYPE, "application/json").header("webhook-id", id);
    Ok(request
        .header("webhook-timestamp", time)
        .header("webhook-signature", format!("v1,{signature}"))
        .body(json)?)
}
