//! The values that a request gives a query parameter, a header or a JSON field, however a server reads it.

use http::HeaderMap;

use super::gap::{Gap, Known, require};
use super::json::Json;

const MAX_ITEMS: usize = 1000;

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
        require(!texts.iter().any(|text| text.contains('\0')), "a JSON field that a rule reads holds a NUL")?;
        Ok(Self { is_present: !items.is_empty(), has_structure: texts.len() < items.len(), texts })
    }
}

/// A query string, and a form's fields, which many servers merge with the query.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Parameters {
    query: String,
    form: String,
}

impl Parameters {
    pub(crate) fn new(query: &str, form: &[u8]) -> Self {
        Self { query: query.into(), form: String::from_utf8_lossy(form).into() }
    }

    pub(crate) fn values(&self, name: &str) -> Values {
        let folded = fold(name);
        let readings = [&self.query, &self.form].into_iter().flat_map(|text| {
            // Some servers also split at semicolons.
            let at_semicolons = text.contains(';').then(|| text.split(['&', ';'])).into_iter().flatten();
            text.split('&')
                .chain(at_semicolons)
                .filter_map(|pair| form_urlencoded::parse(pair.as_bytes()).next())
        });
        let texts =
            readings.filter(|(sent, _)| fold(sent) == folded).map(|(_, value)| value.into()).collect();
        let is_present = form_urlencoded::parse(self.query.as_bytes()).any(|(sent, _)| sent == name);
        Values { is_present, texts, has_structure: false }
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
