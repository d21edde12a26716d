//! Settings, secrets, the clock and the log.

use std::time::SystemTime;

use porthole_config::Secret;

use super::Call;
use super::porthole::plugin::injection::Host;
use crate::lock;

const MAX_LOG_LINES: usize = 8;
const MAX_VALUE_BYTES: usize = 64 * 1024;
const MAX_CONCEALED: usize = 64;

impl Call {
    /// For this request.
    pub(super) fn hide(&self, value: Secret) {
        let mut concealed = lock(&self.exchange.concealed);
        let is_new = !concealed.iter().any(|known| known.expose() == value.expose());
        if is_new && concealed.len() < MAX_CONCEALED && (1..=MAX_VALUE_BYTES).contains(&value.expose().len())
        {
            concealed.push(value);
        }
    }
}

impl Host for Call {
    fn config(&mut self) -> String {
        self.exchange.grant.config.clone()
    }

    fn secret_names(&mut self) -> Vec<String> {
        self.exchange.grant.secret_names.clone()
    }

    fn secret(&mut self, name: String) -> Option<String> {
        let secret = self.exchange.grant.secret(&name)?;
        // It may have been replaced since the request began.
        self.hide(secret.clone());
        Some(secret.expose().to_owned())
    }

    fn is_writable(&mut self, name: String) -> bool {
        self.exchange.grant.is_writable(&name)
    }

    async fn store_secret(&mut self, name: String, value: String) -> Result<(), String> {
        let (grant, value) = (&self.exchange.grant, Secret::new(value));
        self.hide(value.clone());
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
            self.exchange.grant.memory.conceal(value.clone());
            self.hide(value);
        }
    }

    fn placeholder(&mut self) -> Option<String> {
        self.exchange.grant.placeholder.clone()
    }

    fn sandbox(&mut self) -> String {
        self.exchange.grant.sandbox.clone()
    }

    fn visitor(&mut self) -> Option<String> {
        self.exchange.grant.visitor.clone()
    }

    fn now(&mut self) -> u64 {
        self.exchange
            .grant
            .services
            .now()
            .duration_since(SystemTime::UNIX_EPOCH)
            .map_or(0, |since| since.as_millis() as u64)
    }

    fn log(&mut self, message: String) {
        self.lines_logged += 1;
        if self.lines_logged <= MAX_LOG_LINES {
            let (grant, line) = (&self.exchange.grant, self.exchange.fit_for_log(&message));
            tracing::info!(sandbox = %grant.sandbox, plugin = %grant.plugin, "{line}");
        }
    }

    fn note(&mut self) -> Vec<u8> {
        lock(&self.exchange.note).clone()
    }

    fn set_note(&mut self, note: Vec<u8>) -> Result<(), String> {
        if note.len() > MAX_VALUE_BYTES {
            return Err(format!("a note can have {MAX_VALUE_BYTES} bytes"));
        }
        *lock(&self.exchange.note) = note;
        Ok(())
    }
}
