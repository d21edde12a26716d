//! Finds injected values, in each of their spellings.

use std::ops::Range;
use std::sync::Arc;

use memchr::memmem::Finder;
use porthole_config::Secret;
use porthole_plugin_host::spellings;

#[derive(Clone)]
pub(crate) struct Forms(Arc<[Finder<'static>]>);

impl Forms {
    /// `None` if there is nothing to look for.
    pub(crate) fn of(values: &[Secret]) -> Option<Self> {
        let mut forms: Vec<_> = values.iter().flat_map(spellings).collect();
        forms.sort_unstable();
        forms.dedup();
        (!forms.is_empty()).then(|| Self(forms.iter().map(|form| Finder::new(form).into_owned()).collect()))
    }

    pub(super) fn each(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(Finder::needle)
    }

    pub(super) fn find<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().flat_map(|form| form.find_iter(text).map(|start| start..start + form.needle().len()))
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
