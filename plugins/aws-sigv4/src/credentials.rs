//! The keys to sign with: the injection's own, or temporary keys from STS, which the guest holds sealed in its key id.

use porthole_plugin::{Response, Result, SEALED_PREFIX, conceal, is_granted, seal, secret, unseal};

/// What the guest gets for the two values that its sealed key id also holds.
const UNUSED: &str = "porthole-placeholder-unused";
const PURPOSE: &str = "sts";

pub struct Credentials {
    pub key_id: String,
    pub secret_key: String,
    pub session_token: Option<String>,
}

impl Credentials {
    /// `guest_key_id` is a placeholder, or empty for an unsigned request.
    pub fn for_guest(guest_key_id: &str) -> Result<Self> {
        if let Some(temporary) = Self::unseal(guest_key_id) {
            return Ok(temporary);
        }
        let session_token = is_granted("session_token").then(|| secret("session_token")).transpose()?;
        Ok(Self { key_id: secret("access_key_id")?, secret_key: secret("secret_access_key")?, session_token })
    }

    pub fn unseal(guest_key_id: &str) -> Option<Self> {
        let sealed = guest_key_id.starts_with(SEALED_PREFIX).then(|| unseal(guest_key_id, PURPOSE))??;
        let [key_id, secret_key, token] =
            Vec::from_iter(sealed.split(' ').map(String::from)).try_into().ok()?;
        [&secret_key, &token].into_iter().for_each(|value| conceal(value));
        Some(Self { key_id, secret_key, session_token: Some(token) })
    }
}

/// Replaces the keys in a response of STS, such as that to AssumeRole.
pub fn seal_in(response: &Response) -> Result<()> {
    if !response.is_body_whole() || response.header("content-encoding").is_some() {
        return Err("STS's response is not uncompressed text of up to 1 MiB".into());
    }
    let body = String::from_utf8_lossy(&response.body()).into_owned();
    let value_of = |name: &str| {
        let in_xml = || Some(body.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
        in_xml()
            .or_else(|| body.split_once(&format!("\"{name}\""))?.1.split('"').nth(1))
            .filter(|value| !value.is_empty())
    };
    let [Some(key_id), Some(secret_key), Some(token)] =
        ["AccessKeyId", "SecretAccessKey", "SessionToken"].map(value_of)
    else {
        return Ok(());
    };
    let plain = format!("{key_id} {secret_key} {token}").replace("\\/", "/");
    let sealed = seal(&plain, PURPOSE).ok_or("temporary keys cannot be sealed here")?;
    response
        .set_body(body.replace(token, UNUSED).replace(secret_key, UNUSED).replace(key_id, &sealed).as_bytes())
}
