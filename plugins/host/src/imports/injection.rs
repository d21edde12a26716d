//! The `injection` interface of the plugin world: settings, secrets, the clock and the log.

use std::time::SystemTime;

use porthole_config::Secret;

use super::Call;
use super::porthole::plugin::injection::Host;
use crate::request_state::MAX_VALUE_BYTES;

const MAX_LOG_LINES: usize = 8;
/// A shorter issued value, such as a cookie's `europe`, is a preference that also occurs in ordinary text.
const MIN_ISSUED_BYTES: usize = 16;

impl Host for Call {
    fn config(&mut self) -> String {
        self.state.grant.config.to_string()
    }

    fn secret_names(&mut self) -> Vec<String> {
        self.state.grant.secret_names.to_vec()
    }

    fn secret(&mut self, name: String) -> Option<String> {
        let secret = self.state.grant.secret(&name)?;
        // The secret may have been rotated since the request began, so its current value must be scrubbed too.
        self.state.conceal(secret.clone());
        Some(secret.expose().to_owned())
    }

    fn is_writable(&mut self, name: String) -> bool {
        self.state.grant.is_writable(&name)
    }

    async fn store_secret(&mut self, name: String, value: String) -> Result<(), String> {
        let (grant, value) = (&self.state.grant, Secret::new(value));
        self.state.conceal(value.clone());
        if !grant.is_writable(&name) {
            return Err(format!("the secret `{name}` is not writable"));
        } else if !(1..=MAX_VALUE_BYTES).contains(&value.expose().len()) {
            return Err(format!("a secret has 1 to {MAX_VALUE_BYTES} bytes"));
        }
        grant.services.store(&name, value).await
    }

    fn conceal(&mut self, value: String) {
        if (1..=MAX_VALUE_BYTES).contains(&value.len()) {
            let value = Secret::new(value);
            self.state.grant.memory.conceal(value.clone());
            self.state.conceal(value);
        }
    }

    fn placeholder(&mut self) -> Option<String> {
        self.state.grant.placeholder.clone()
    }

    fn is_placeholder(&mut self, text: String) -> bool {
        let grant = &self.state.grant;
        grant.placeholder.iter().chain(&grant.other_placeholders).any(|own| *own == text)
    }

    fn echo_as(&mut self, value: String, placeholder: String) {
        if self.is_placeholder(placeholder.clone()) {
            let value = Secret::new(value);
            self.state.conceal(value.clone());
            self.state.effects.lock().echo = Some((value, placeholder));
        }
    }

    fn seal(&mut self, value: String, purpose: String) -> Option<String> {
        let plaintext = Secret::new(label(&purpose) + &value);
        let placeholder = self.state.grant.services.seal(&plaintext)?;
        self.conceal_issued(&value);
        Some(placeholder)
    }

    fn unseal(&mut self, placeholder: String, purpose: String) -> Option<String> {
        let plaintext = self.state.grant.services.unseal(&placeholder)?;
        let value = plaintext.expose().strip_prefix(&label(&purpose))?;
        self.conceal_issued(value).then(|| value.into())
    }

    fn guest_may_send(&mut self, name: String) -> bool {
        self.state.grant.guest_credentials.allows(&name)
    }

    fn sandbox(&mut self) -> String {
        self.state.grant.sandbox.clone()
    }

    fn visitor(&mut self) -> Option<String> {
        self.state.grant.visitor.clone()
    }

    fn now(&mut self) -> u64 {
        let now = self.state.grant.services.now();
        now.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
    }

    fn log(&mut self, message: String) {
        self.lines_logged += 1;
        if self.lines_logged <= MAX_LOG_LINES {
            let (grant, line) = (&self.state.grant, self.state.sanitize(&message));
            tracing::info!(sandbox = %grant.sandbox, plugin = %grant.plugin, "{line}");
        }
    }

    fn keep_instance(&mut self) {
        self.may_keep_instance = true;
    }

    fn note(&mut self) -> Vec<u8> {
        self.state.effects.lock().note.clone()
    }

    fn set_note(&mut self, note: Vec<u8>) -> Result<(), String> {
        if note.len() > MAX_VALUE_BYTES {
            return Err(format!("a note can have {MAX_VALUE_BYTES} bytes"));
        }
        self.state.effects.lock().note = note;
        Ok(())
    }
}

impl Call {
    /// Returns false if a response could show the value to the guest.
    fn conceal_issued(&self, value: &str) -> bool {
        value.len() < MIN_ISSUED_BYTES || self.state.conceal(Secret::new(value.into()))
    }
}

/// What a sealed value starts with.
fn label(purpose: &str) -> String {
    format!("{}\n", purpose.escape_debug())
}
