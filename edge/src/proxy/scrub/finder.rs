//! Searches bytes for injected secrets, in each encoding that a server may echo, such as base64 or percent-encoding.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use memchr::memmem::Finder;
use percent_encoding::percent_decode;
use porthole_config::Secret;
use porthole_plugin_host::secret_encodings;

#[derive(Clone)]
pub(crate) struct SecretFinder {
    finders: Arc<[Finder<'static>]>,
    /// Whether every single-line encoding consists only of the bytes that [`is_in_token`] accepts.
    pub(super) are_tokens: bool,
    /// The length of the longest single-line encoding.
    pub(super) longest: usize,
    /// The length of the shortest encoding. Most headers are shorter, and need no search.
    shortest: usize,
    /// A secret, and the placeholder that replaces it where a change of length does no harm.
    pub(super) echo: Option<(Secret, String)>,
}

/// Caches the last finder, since consecutive requests on a connection mostly use the same secrets.
#[derive(Default)]
pub(crate) struct SecretFinderCache(Mutex<(Vec<Secret>, Option<SecretFinder>)>);

impl SecretFinderCache {
    pub(crate) fn of(&self, values: Vec<Secret>) -> Option<SecretFinder> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !last.0.iter().map(Secret::expose).eq(values.iter().map(Secret::expose)) {
            let finder = SecretFinder::of(&values);
            *last = (values, finder);
        }
        last.1.clone()
    }
}

impl SecretFinder {
    /// `None` if there is nothing to look for.
    pub(crate) fn of(values: &[Secret]) -> Option<Self> {
        let mut encodings: Vec<_> = values.iter().flat_map(secret_encodings).collect();
        encodings.sort_unstable();
        encodings.dedup();
        let lines =
            || encodings.iter().map(String::as_bytes).filter(|encoding| encoding.iter().all(is_in_line));
        (!encodings.is_empty()).then(|| Self {
            finders: encodings.iter().map(|encoding| Finder::new(encoding).into_owned()).collect(),
            are_tokens: lines().flatten().all(is_in_token),
            echo: None,
            shortest: encodings.iter().map(String::len).min().unwrap_or(0),
            longest: lines().map(<[u8]>::len).max().unwrap_or(0),
        })
    }

    pub(crate) fn with_echo(self, echo: Option<(Secret, String)>) -> Self {
        Self { echo, ..self }
    }

    /// Masks the ranges in `found`, as far as they lie in `text`, or puts the echo's placeholder there.
    pub(super) fn redact(&self, text: &[u8], mut found: Vec<Range<usize>>) -> Vec<u8> {
        let mut masked = text.to_vec();
        found.iter().for_each(|found| masked[found.start..found.end.min(text.len())].fill(b'*'));
        let Some((value, placeholder)) = &self.echo else { return masked };
        let is_echo = |sent: &[u8]| {
            sent == value.expose().as_bytes() || percent_decode(sent).eq(value.expose().bytes())
        };
        found.retain(|found| text.get(found.clone()).is_some_and(is_echo));
        found.sort_by_key(|found| found.start);
        let (mut redacted, mut copied) = (Vec::new(), 0);
        for found in found {
            if found.start >= copied {
                redacted.extend([&masked[copied..found.start], placeholder.as_bytes()].concat());
                copied = found.end;
            }
        }
        redacted.extend(&masked[copied..]);
        redacted
    }

    fn needles(&self) -> impl Iterator<Item = &[u8]> {
        self.finders.iter().map(Finder::needle)
    }

    pub(super) fn find<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Range<usize>> {
        // Most texts hold no secret, and a single search is much cheaper than an iterator.
        let present = self.finders.iter().filter(|encoding| encoding.find(text).is_some());
        present
            .flat_map(|encoding| encoding.find_iter(text).map(|start| start..start + encoding.needle().len()))
    }

    /// A copy of `text` with each secret masked. `None` if `text` holds no secret.
    pub(crate) fn masked(&self, text: &[u8]) -> Option<Vec<u8>> {
        let found = (text.len() >= self.shortest).then(|| Vec::from_iter(self.find(text)))?;
        (!found.is_empty()).then(|| self.redact(text, found))
    }

    /// Whether a header's name holds a secret. The search ignores case, because header names have been lower-cased.
    pub(super) fn is_in_name(&self, name: &str) -> bool {
        name.len() >= self.shortest
            && self.needles().any(|encoding| {
                name.as_bytes().windows(encoding.len()).any(|part| part.eq_ignore_ascii_case(encoding))
            })
    }
}

pub(super) fn is_in_token(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/=_.~%\\-".contains(byte)
}

pub(super) fn is_in_line(byte: &u8) -> bool {
    !byte.is_ascii_control()
}
