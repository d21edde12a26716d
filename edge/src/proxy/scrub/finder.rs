//! Finds injected values, in each of their spellings.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use memchr::memmem::Finder;
use porthole_config::Secret;
use porthole_plugin_host::spellings;

#[derive(Clone)]
pub(crate) struct SecretFinder {
    finders: Arc<[Finder<'static>]>,
    /// Whether those that fit on a line hold only what a token does.
    pub(super) are_tokens: bool,
    /// Of those that fit on a line.
    pub(super) longest: usize,
}

/// The forms that were last needed, since one request mostly has the same values as the one before.
#[derive(Default)]
pub(crate) struct SecretFinderCache(Mutex<(Vec<Secret>, Option<SecretFinder>)>);

impl SecretFinderCache {
    pub(crate) fn of(&self, values: Vec<Secret>) -> Option<SecretFinder> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !last.0.iter().map(Secret::expose).eq(values.iter().map(Secret::expose)) {
            let forms = SecretFinder::of(&values);
            *last = (values, forms);
        }
        last.1.clone()
    }
}

impl SecretFinder {
    /// `None` if there is nothing to look for.
    pub(super) fn of(values: &[Secret]) -> Option<Self> {
        let mut forms: Vec<_> = values.iter().flat_map(spellings).collect();
        forms.sort_unstable();
        forms.dedup();
        let lines = || forms.iter().map(String::as_bytes).filter(|form| form.iter().all(is_in_line));
        (!forms.is_empty()).then(|| Self {
            finders: forms.iter().map(|form| Finder::new(form).into_owned()).collect(),
            are_tokens: lines().flatten().all(is_in_token),
            longest: lines().map(<[u8]>::len).max().unwrap_or(0),
        })
    }

    fn each(&self) -> impl Iterator<Item = &[u8]> {
        self.finders.iter().map(Finder::needle)
    }

    pub(super) fn find<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Range<usize>> {
        self.finders
            .iter()
            .flat_map(|form| form.find_iter(text).map(|start| start..start + form.needle().len()))
    }

    /// `None` if it is clean.
    pub(super) fn masked(&self, text: &[u8]) -> Option<Vec<u8>> {
        let mut masked = None;
        self.find(text).for_each(|found| masked.get_or_insert_with(|| text.to_vec())[found].fill(b'*'));
        masked
    }

    /// A header's name has lost its case.
    pub(super) fn is_in_name(&self, name: &str) -> bool {
        self.each()
            .any(|form| name.as_bytes().windows(form.len()).any(|part| part.eq_ignore_ascii_case(form)))
    }
}

pub(super) fn is_in_token(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/=_.~%\\-".contains(byte)
}

pub(super) fn is_in_line(byte: &u8) -> bool {
    !byte.is_ascii_control()
}
