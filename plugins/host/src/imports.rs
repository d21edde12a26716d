//! The host's side of the plugin world: all that a plugin can see and do.

use std::collections::HashMap;

use http::header::{self, HeaderName, HeaderValue};
use http::request::Parts;
use porthole_config::{Name, Secret};
use wasmtime::component::Resource;

use self::porthole::plugin::{http as wit_http, injection};
use crate::Grant;

wasmtime::component::bindgen!({ path: "../wit", exports: { default: async } });

const MAX_LOG_LINES: usize = 8;
const MAX_MESSAGE_CHARS: usize = 500;
/// All that one call may write into headers.
const MAX_HEADER_BYTES: usize = 64 * 1024;
/// What a header costs beside its name and value, so that empty ones are not free.
const HEADER_OVERHEAD: usize = 32;

/// These decide where a request goes and where it ends.
const PROTECTED: [HeaderName; 6] = [
    header::HOST,
    header::CONTENT_LENGTH,
    header::TRANSFER_ENCODING,
    header::CONNECTION,
    header::UPGRADE,
    header::TE,
];

/// The state of one call.
pub(crate) struct Call {
    plugin: Name,
    config: String,
    secret_names: Vec<String>,
    secrets: HashMap<String, Secret>,
    placeholder: Option<String>,
    /// `None` during `check`, when the plugin has no handle to ask with.
    pub(crate) head: Option<Parts>,
    lines_logged: usize,
    header_bytes: usize,
}

impl Call {
    pub(crate) fn new(Grant { injection, secrets, placeholder }: Grant<'_>, head: Option<Parts>) -> Self {
        Self {
            plugin: injection.plugin.clone(),
            config: serde_json::to_string(&injection.config).expect("JSON can be written as JSON"),
            secret_names: injection.secrets.keys().cloned().collect(),
            secrets,
            placeholder: placeholder.map(String::from),
            head,
            lines_logged: 0,
            header_bytes: 0,
        }
    }

    /// A plugin's words as one short line, with its secrets blanked out.
    pub(crate) fn fit_for_log(&self, message: &str) -> String {
        let blanked = self
            .secrets
            .values()
            .fold(message.to_owned(), |text, secret| text.replace(secret.expose(), "***"));
        blanked
            .chars()
            .take(MAX_MESSAGE_CHARS)
            .map(|char| if char.is_control() { ' ' } else { char })
            .collect()
    }

    fn head(&mut self) -> &mut Parts {
        self.head.as_mut().expect("a plugin has a request's handle only while there is a request")
    }
}

impl injection::Host for Call {
    fn config(&mut self) -> String {
        self.config.clone()
    }

    fn secret_names(&mut self) -> Vec<String> {
        self.secret_names.clone()
    }

    fn secret(&mut self, name: String) -> Option<String> {
        self.secrets.get(&name).map(|secret| secret.expose().to_owned())
    }

    fn placeholder(&mut self) -> Option<String> {
        self.placeholder.clone()
    }

    fn log(&mut self, message: String) {
        self.lines_logged += 1;
        if self.lines_logged <= MAX_LOG_LINES {
            tracing::info!(plugin = %self.plugin, "{}", self.fit_for_log(&message));
        }
    }
}

impl wit_http::Host for Call {}

impl wit_http::HostRequest for Call {
    fn method(&mut self, _: Resource<Request>) -> String {
        self.head().method.to_string()
    }

    fn authority(&mut self, _: Resource<Request>) -> String {
        self.head()
            .headers
            .get(header::HOST)
            .and_then(|host| host.to_str().ok())
            .unwrap_or_default()
            .to_owned()
    }

    fn target(&mut self, _: Resource<Request>) -> String {
        self.head().uri.path_and_query().map_or("/", |target| target.as_str()).to_owned()
    }

    fn headers(&mut self, _: Resource<Request>) -> Vec<wit_http::Field> {
        self.head()
            .headers
            .iter()
            .map(|(name, value)| (name.to_string(), value.as_bytes().to_vec()))
            .collect()
    }

    fn set_header(&mut self, _: Resource<Request>, name: String, values: Vec<Vec<u8>>) -> Result<(), String> {
        let name = HeaderName::try_from(name).map_err(|_| "that is not a header's name")?;
        if PROTECTED.contains(&name) {
            return Err(format!("a plugin may not change `{name}`"));
        }
        self.header_bytes +=
            values.iter().map(|value| name.as_str().len() + value.len() + HEADER_OVERHEAD).sum::<usize>();
        if self.header_bytes > MAX_HEADER_BYTES {
            return Err(format!("a plugin may write at most {MAX_HEADER_BYTES} bytes of headers"));
        }
        let values = values.into_iter().map(HeaderValue::try_from).collect::<Result<Vec<_>, _>>();
        let values =
            values.map_err(|_| format!("the value for `{name}` has a line break or control character"))?;

        let headers = &mut self.head().headers;
        headers.remove(&name);
        for mut value in values {
            // Keeps it out of HTTP/2's compression tables, where its length could be probed.
            value.set_sensitive(true);
            headers.append(&name, value);
        }
        Ok(())
    }

    fn drop(&mut self, _: Resource<Request>) -> wasmtime::Result<()> {
        Ok(())
    }
}
