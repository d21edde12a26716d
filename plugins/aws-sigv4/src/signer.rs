//! SigV4's signing key for one day, region and service, and the signatures made with it.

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
        let key = scope
            .split('/')
            .fold(format!("AWS4{secret}").into_bytes(), |key, part| hmac_sha256(&key, part.as_bytes()));
        Self { key, time, scope }
    }

    /// `kind` is empty for a request's head, and otherwise `-PAYLOAD` or `-TRAILER`.
    pub fn sign(&self, kind: &str, lines: &[&str]) -> String {
        let text = format!("{ALGORITHM}{kind}\n{}\n{}\n{}", self.time, self.scope, lines.join("\n"));
        hex(&hmac_sha256(&self.key, text.as_bytes()))
    }
}

pub fn digest(data: &[u8]) -> String {
    hex(&sha256(data))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
