//! Searches bytes for injected secrets, in each encoding that a server may echo, such as base64 or percent-encoding.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use memchr::memmem::Finder;
use percent_encoding::percent_decode;
use porthole_config::Secret;

use super::pattern::Pattern;

#[derive(Clone)]
pub(crate) struct SecretFinder {
    pub(super) patterns: Arc<[Arc<Pattern>]>,
    /// A secret, and the placeholder that replaces it where a change of length does no harm.
    pub(super) echo: Option<(Secret, String)>,
}

/// Keeps the last finder's patterns, since consecutive requests on a connection mostly use the same secrets.
#[derive(Default)]
pub(crate) struct SecretFinderCache(Mutex<Arc<[Arc<Pattern>]>>);

impl SecretFinderCache {
    /// `None` if there is nothing to look for.
    pub(crate) fn of(&self, values: &[Secret]) -> Option<SecretFinder> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !last.iter().map(|pattern| pattern.secret.expose()).eq(values.iter().map(Secret::expose)) {
            let kept = |value: &Secret| {
                last.iter().find(|pattern| pattern.secret.expose() == value.expose()).cloned()
            };
            *last = values
                .iter()
                .filter_map(|value| kept(value).or_else(|| Pattern::of(value).map(Arc::new)))
                .collect();
        }
        (!last.is_empty()).then(|| SecretFinder { patterns: Arc::clone(&last), echo: None })
    }
}

impl SecretFinder {
    /// `None` if there is nothing to look for.
    pub(crate) fn of(values: &[Secret]) -> Option<Self> {
        SecretFinderCache::default().of(values)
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

    pub(super) fn find(&self, text: &[u8]) -> Vec<Range<usize>> {
        let mut found = Vec::new();
        for pattern in self.patterns.iter() {
            for encoding in pattern.found_in(text.len(), |part| part.find(text).is_some()) {
                found.extend(encoding.find_iter(text).map(|start| start..start + encoding.needle().len()));
            }
        }
        found
    }

    /// A copy of `text` with each secret masked. `None` if `text` holds no secret.
    pub(crate) fn masked(&self, text: &[u8]) -> Option<Vec<u8>> {
        let found = self.find(text);
        (!found.is_empty()).then(|| self.redact(text, found))
    }

    /// Whether a header's name holds a secret. The search ignores case, because header names have been lower-cased.
    pub(super) fn is_in_name(&self, name: &str) -> bool {
        let contains = |part: &Finder<'_>| {
            name.as_bytes().windows(part.needle().len()).any(|own| own.eq_ignore_ascii_case(part.needle()))
        };
        self.patterns.iter().any(|pattern| pattern.found_in(name.len(), contains).next().is_some())
    }
}
