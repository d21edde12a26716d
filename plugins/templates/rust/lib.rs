//! An example plugin: signs each request's method, path and time with a shared key, and refuses DELETE requests.

use porthole_plugin::{Outcome, Plugin, Request, Result, crypto};

/// The injection's `config` table.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    header: Option<String>,
}

porthole_plugin::export!(Settings);

impl Plugin for Settings {
    const SECRETS: &[&str] = &["key"];

    fn on_request(&self, request: &Request) -> Result<Outcome> {
        if request.method() == "DELETE" {
            return Ok(Outcome::refuse("this key is not for deleting"));
        }
        let time = porthole_plugin::now() / 1000;
        let signed = format!("{} {} {time}", request.method(), request.path());
        let signature = crypto::hmac_sha256(porthole_plugin::secret("key")?.as_bytes(), signed.as_bytes());
        let signature: String = signature.iter().map(|byte| format!("{byte:02x}")).collect();
        request.set(self.header.as_deref().unwrap_or("x-signature"), format!("t={time},s={signature}"))?;
        Ok(Outcome::Forward)
    }
}
