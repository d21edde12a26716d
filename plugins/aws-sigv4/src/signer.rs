//! SigV4's signing key for one day, region and service, and the signatures made with it.

use std::cell::RefCell;
use std::time::{Duration, UNIX_EPOCH};

use porthole_plugin::crypto::{hmac_sha256, sha256};

pub const ALGORITHM: &str = "AWS4-HMAC-SHA256";

pub struct Signer {
    pub key: Vec<u8>,
    /// The signing time, such as `20150830T123600Z`.
    pub time: String,
    pub scope: String,
}

impl Signer {
    pub fn new(secret: &str, region: &str, service: &str) -> Self {
        let now = UNIX_EPOCH + Duration::from_millis(porthole_plugin::now());
        let time = humantime::format_rfc3339_seconds(now).to_string().replace(['-', ':'], "");
        let scope = format!("{}/{region}/{service}/aws4_request", &time[..8]);
        Self { key: signing_key(secret, &scope), time, scope }
    }

    /// `kind` is empty for a request's head, and otherwise `-PAYLOAD` or `-TRAILER`.
    pub fn sign(&self, kind: &str, lines: &[&str]) -> String {
        let text = format!("{ALGORITHM}{kind}\n{}\n{}\n{}", self.time, self.scope, lines.join("\n"));
        hex(&hmac_sha256(&self.key, text.as_bytes()))
    }
}

/// Keeps the last key, since deriving one takes four HMACs.
fn signing_key(secret: &str, scope: &str) -> Vec<u8> {
    thread_local!(static LAST: RefCell<(String, String, Vec<u8>)> = RefCell::default());
    LAST.with_borrow_mut(|last| {
        if (&*last.0, &*last.1) != (secret, scope) {
            let derive = |key: Vec<u8>, part: &str| hmac_sha256(&key, part.as_bytes());
            *last = (
                secret.into(),
                scope.into(),
                scope.split('/').fold(format!("AWS4{secret}").into_bytes(), derive),
            );
        }
        last.2.clone()
    })
}

pub fn digest(data: &[u8]) -> String {
    hex(&sha256(data))
}

fn hex(bytes: &[u8]) -> String {
    let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
    bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect()
}
