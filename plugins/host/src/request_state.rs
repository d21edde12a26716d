//! The state that all calls of one plugin share for one request, since each call may have another instance.

use std::sync::Arc;

use http::HeaderName;
use parking_lot::Mutex;
use porthole_config::Secret;

use crate::{Grant, secret_encodings};

const MAX_MESSAGE_CHARS: usize = 500;
/// Granted secrets do not count, so that an injection with many still has room for what its plugin derives.
const MAX_CONCEALED: usize = 64;
/// The size limit of a secret, a concealed value or a note.
pub(crate) const MAX_VALUE_BYTES: usize = 64 * 1024;

pub(crate) struct RequestState {
    pub(crate) grant: Grant,
    /// The values of the granted secrets when the request began.
    pub(crate) initial_secrets: Vec<Option<Secret>>,
    pub(crate) effects: Mutex<Effects>,
    /// The states of the plugins that run before this plugin on the same request.
    earlier: Vec<Arc<Self>>,
}

/// What the plugin's calls have left behind, besides changes to the request itself.
#[derive(Clone, Default)]
pub(crate) struct Effects {
    /// The bytes that the plugin passes from one call to the next with `set-note`.
    pub(crate) note: Vec<u8>,
    pub(crate) edits: Vec<Edit>,
    pub(crate) watches: Watches,
    /// A secret, and the placeholder that stands for it in the response.
    pub(crate) echo: Option<(Secret, String)>,
    concealed: Vec<Secret>,
}

/// What a plugin has asked to be called for.
#[derive(Clone, Default)]
pub(crate) struct Watches {
    pub(crate) response: bool,
    pub(crate) response_header: Option<HeaderName>,
    pub(crate) response_body: bool,
    pub(crate) messages: bool,
}

/// A part of the request to which a plugin has added something.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Edit {
    Header(HeaderName),
    Path,
    Query,
    Body,
}

impl RequestState {
    pub(crate) fn new(grant: Grant, earlier: Vec<Arc<Self>>) -> Self {
        let initial_secrets = grant.secret_names.iter().map(|name| grant.services.secret(name)).collect();
        Self { grant, initial_secrets, effects: Mutex::default(), earlier }
    }

    /// Adds a value to scrub from this request's response and log lines. Returns false if there is no room for it.
    pub(crate) fn conceal(&self, value: Secret) -> bool {
        let concealed = &mut self.effects.lock().concealed;
        let mut known = self.initial_secrets.iter().flatten().chain(&*concealed);
        let is_known = known.any(|known| known.expose() == value.expose());
        let fits = concealed.len() < MAX_CONCEALED && (1..=MAX_VALUE_BYTES).contains(&value.expose().len());
        if fits && !is_known {
            concealed.push(value);
        }
        fits || is_known
    }

    /// The granted secrets, the values concealed for this request, and the tokens that the plugin derived for recent
    /// requests.
    pub(crate) fn values_to_scrub(&self) -> Vec<Secret> {
        let (effects, recent) = (self.effects.lock(), self.grant.memory.secrets_to_scrub.lock());
        self.initial_secrets.iter().flatten().chain(&effects.concealed).chain(&*recent).cloned().collect()
    }

    /// Makes a plugin's message safe to log: one short line, with all secrets masked.
    pub(crate) fn sanitize(&self, message: &str) -> String {
        let secrets =
            self.earlier.iter().map(|earlier| &**earlier).chain([self]).flat_map(Self::values_to_scrub);
        let forms = |secret: Secret| [secret_encodings(&secret), vec![secret.expose().into()]].concat();
        let mut needles: Vec<_> = secrets.flat_map(forms).collect();
        needles.sort_by_key(|needle| std::cmp::Reverse(needle.len()));
        let masked = needles.iter().fold(message.to_owned(), |text, needle| text.replace(needle, "***"));
        let start = masked.chars().take(MAX_MESSAGE_CHARS);
        start.map(|char| if char.is_control() { ' ' } else { char }).collect()
    }
}
