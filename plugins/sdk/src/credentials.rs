//! Formats credentials: percent-encoding, Basic authentication and JWTs.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use crate::Result;
use crate::crypto::{self, Algorithm};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Percent-encodes everything but letters, digits and `-._~`, for use in a query or a form.
pub fn escape(text: impl AsRef<[u8]>) -> String {
    percent_encode(text.as_ref(), RESERVED).to_string()
}

/// The `Authorization` value for HTTP Basic authentication.
pub fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

/// Builds a JWT from `claims`, signed with a private key in PEM.
pub fn jwt(
    algorithm: Algorithm,
    key: &str,
    key_id: Option<&str>,
    claims: &serde_json::Value,
) -> Result<String> {
    let name = if algorithm == Algorithm::Rs256 { "RS256" } else { "EdDSA" };
    let mut header = serde_json::json!({ "alg": name, "typ": "JWT" });
    if let Some(id) = key_id {
        header["kid"] = id.into();
    }
    let signed = [&header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    Ok(format!(
        "{signed}.{}",
        BASE64_URL_SAFE_NO_PAD.encode(crypto::sign(algorithm, key, signed.as_bytes())?)
    ))
}
