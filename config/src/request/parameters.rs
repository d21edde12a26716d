//! The values that a request gives a query parameter, a header or a JSON field, however a server reads it.

use std::collections::{BTreeMap, BTreeSet};

use http::HeaderMap;

use super::gap::{Gap, Known, require};
use super::json::Json;

const MAX_ITEMS: usize = 1000;
/// These bound the work of matching, which is repeated for each rule.
const MAX_BYTES: usize = 1 << 20;
const MAX_FORM_FIELDS: usize = 2000;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Values {
    /// Whether every server finds the name.
    pub(crate) is_present: bool,
    /// Every value that some server could find.
    pub(crate) texts: Vec<String>,
    /// Whether a JSON field holds an object or a nested list, which no pattern describes.
    pub(crate) has_structure: bool,
}

impl Values {
    /// CGI and its descendants read `x_org` as `x-org`.
    pub(crate) fn of_header(headers: &HeaderMap, name: &str) -> Self {
        let folded = name.replace('_', "-");
        let named = headers.iter().filter(|(sent, _)| sent.as_str().replace('_', "-") == folded);
        let texts = named.map(|(_, value)| String::from_utf8_lossy(value.as_bytes()).into()).collect();
        Self { is_present: headers.contains_key(name), texts, has_structure: false }
    }

    /// A list has each of its items as a value.
    pub(super) fn of_json(field: Option<Json<'_>>) -> Known<Self> {
        let items = field.map(|field| field.items().unwrap_or(vec![field])).unwrap_or_default();
        require(items.len() <= MAX_ITEMS, "a JSON list that a rule reads has more than 1,000 items")?;
        let texts = Vec::from_iter(items.iter().filter_map(|item| item.scalar()));
        require(
            texts.iter().map(String::len).sum::<usize>() <= MAX_BYTES,
            "a JSON field that a rule reads has more than 1 MiB",
        )?;
        require(!texts.iter().any(|text| text.contains('\0')), "a JSON field that a rule reads holds a NUL")?;
        Ok(Self { is_present: !items.is_empty(), has_structure: texts.len() < items.len(), texts })
    }
}

/// A query string, and a form's fields, which many servers merge with the query.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Parameters {
    /// The names in the query, as sent.
    names: BTreeSet<String>,
    /// Keyed by the folded name.
    values: BTreeMap<String, Vec<String>>,
}

impl Parameters {
    pub(crate) fn new(query: &str) -> Self {
        let names = form_urlencoded::parse(query.as_bytes()).map(|(name, _)| name.into()).collect();
        Self { names, values: BTreeMap::new() }.with_pairs(query)
    }

    pub(super) fn with_form(self, form: &[u8]) -> Known<Self> {
        let is_small =
            form.len() <= MAX_BYTES && memchr::memchr2_iter(b'&', b';', form).count() < MAX_FORM_FIELDS;
        require(is_small, "its body may be a form, and has more than 1 MiB or 2,000 fields")?;
        Ok(self.with_pairs(&String::from_utf8_lossy(form)))
    }

    fn with_pairs(mut self, text: &str) -> Self {
        // Some servers also split at semicolons.
        let at_semicolons = text.contains(';').then(|| text.split(['&', ';'])).into_iter().flatten();
        for (name, value) in
            text.split('&').chain(at_semicolons).flat_map(|pair| form_urlencoded::parse(pair.as_bytes()))
        {
            self.values.entry(fold(&name)).or_default().push(value.into());
        }
        self
    }

    pub(crate) fn values(&self, name: &str) -> Values {
        let texts = self.values.get(&fold(name)).cloned().unwrap_or_default();
        Values { is_present: self.names.contains(name), texts, has_structure: false }
    }

    /// The value of a parameter that may appear only once.
    pub(crate) fn single(&self, name: &str) -> Known<Option<String>> {
        let Values { is_present, mut texts, .. } = self.values(name);
        texts.dedup();
        match (is_present, texts.pop()) {
            (_, None) => Ok(None),
            (true, Some(text)) if texts.is_empty() => Ok(Some(text)),
            _ => Err(Gap::Unreadable(
                "a query parameter that a rule reads is repeated, or is spelled in two ways",
            )),
        }
    }
}

/// ASP.NET ignores a name's case. PHP and Rails read `name[]` as `name`, and PHP reads `a.b` as `a_b`.
fn fold(name: &str) -> String {
    let name = name.trim_start_matches([' ', '[']).split(['[', ']', '\0']).next().unwrap_or_default();
    name.to_lowercase().replace(['.', ' '], "_")
}
