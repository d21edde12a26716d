//! One secret, prepared for searching. A signature is new for each request and is seldom echoed, so a secret's
//! encodings are built only once one of its anchors has been seen.

use std::sync::OnceLock;

use memchr::memmem::Finder;
use porthole_config::Secret;
use porthole_plugin_host::{secret_anchors, secret_encodings, trimmed_secret};

/// The most that an encoder makes of one byte, as in `\u0026`.
const MAX_ESCAPE_BYTES: usize = 6;

pub(super) struct Pattern {
    pub(super) secret: Secret,
    /// Whether every single-line encoding consists only of the bytes that [`is_in_token`] accepts.
    pub(super) is_token: bool,
    /// No encoding is shorter or longer than these.
    pub(super) min_length: usize,
    pub(super) max_length: usize,
    anchors: Option<[Finder<'static>; 4]>,
    encodings: OnceLock<Vec<Finder<'static>>>,
}

impl Pattern {
    /// `None` if the secret is too short to search for.
    pub(super) fn of(secret: &Secret) -> Option<Self> {
        let value = trimmed_secret(secret)?;
        let escapable = || value.bytes().filter(|byte| !byte.is_ascii_alphanumeric());
        let escaped_length = value.len() + (MAX_ESCAPE_BYTES - 1) * escapable().count();
        Some(Self {
            secret: secret.clone(),
            is_token: escapable().filter(is_in_line).all(|byte| is_in_token(&byte)),
            min_length: if value.contains('\n') { 0 } else { value.trim_end_matches('=').len() },
            max_length: escaped_length.max(value.len().div_ceil(3) * 4),
            anchors: secret_anchors(secret).map(|anchors| anchors.map(finder)),
            encodings: OnceLock::new(),
        })
    }

    /// The encodings that a text of this length contains, as told by `contains`.
    pub(super) fn found_in(
        &self,
        length: usize,
        contains: impl Fn(&Finder<'_>) -> bool,
    ) -> impl Iterator<Item = &Finder<'static>> {
        let is_possible = length >= self.min_length
            && self.anchors.as_ref().is_none_or(|anchors| anchors.iter().any(&contains));
        let build = || secret_encodings(&self.secret).into_iter().map(finder).collect();
        let encodings = if is_possible { &self.encodings.get_or_init(build)[..] } else { &[] };
        encodings.iter().filter(move |encoding| contains(encoding))
    }
}

fn finder(text: String) -> Finder<'static> {
    Finder::new(&text).into_owned()
}

pub(super) fn is_in_token(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/=_.~%\\-".contains(byte)
}

pub(super) fn is_in_line(byte: &u8) -> bool {
    !byte.is_ascii_control()
}
