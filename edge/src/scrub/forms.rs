//! The spellings in which an API might give a value back.

use std::ops::Range;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use porthole_config::Secret;

/// Anything shorter turns up in answers by chance.
const MIN_BYTES: usize = 6;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Clone)]
pub(crate) struct Forms(Arc<[Finder<'static>]>);

impl Forms {
    /// `None` if there is nothing to look for.
    pub(crate) fn of(values: &[Secret]) -> Option<Self> {
        let mut values: Vec<_> =
            values.iter().map(Secret::expose).filter(|value| value.len() >= MIN_BYTES).collect();
        values.sort_unstable();
        values.dedup();
        let mut forms: Vec<_> =
            values.into_iter().flat_map(spellings).filter(|form| form.len() >= MIN_BYTES).collect();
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

fn spellings(value: &str) -> Vec<String> {
    let in_json = serde_json::Value::from(value).to_string();
    let (in_json, in_url) =
        (&in_json[1..in_json.len() - 1], utf8_percent_encode(value, RESERVED).to_string());
    // Padding is often escaped or dropped, and tells nothing.
    let mut spellings = vec![
        value.trim_end_matches('=').into(),
        in_json.replace('/', "\\/"),
        in_json.into(),
        in_url.replace("%2F", "/"),
        in_url,
    ];
    // Inside a longer text, base64 has three ways to fall. The characters that it shares with its neighbours are left out.
    for offset in 0..3 {
        let shifted = [&[0; 2][..offset], value.as_bytes()].concat();
        let own = (offset * 8).div_ceil(6)..shifted.len() * 8 / 6;
        spellings.extend(
            [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD]
                .map(|base64| base64.encode(&shifted)[own.clone()].to_owned()),
        );
    }
    spellings
}
