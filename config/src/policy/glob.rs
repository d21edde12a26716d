//! Patterns in which `*` stands for any text.

use serde::{Deserialize, Deserializer, de};

/// A pattern for a value in a request. A number or a boolean may be written without quotes.
#[derive(Debug, Clone)]
pub(super) struct Glob(String);

impl Glob {
    pub(super) fn new(pattern: String) -> Self {
        Self(pattern)
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn matches(&self, text: &str) -> bool {
        matches(self.0.as_bytes(), text.as_bytes())
    }

    pub(super) fn matches_any_case(&self, text: &str) -> bool {
        matches(self.0.to_lowercase().as_bytes(), text.to_lowercase().as_bytes())
    }
}

impl<'de> Deserialize<'de> for Glob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => text,
            toml::Value::Integer(number) => number.to_string(),
            toml::Value::Float(number) => number.to_string(),
            toml::Value::Boolean(flag) => flag.to_string(),
            toml::Value::Datetime(_) | toml::Value::Array(_) | toml::Value::Table(_) => {
                return Err(de::Error::custom("expected a pattern in quotes, a number, true or false"));
            }
        }))
    }
}

pub(super) fn matches(pattern: &[u8], text: &[u8]) -> bool {
    let mut parts = pattern.split(|byte| *byte == b'*');
    let (first, Some(last)) = (parts.next().unwrap_or_default(), parts.next_back()) else {
        return pattern == text;
    };
    let middle = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    middle
        .and_then(|middle| {
            parts.try_fold(middle, |rest, part| Some(&rest[memchr::memmem::find(rest, part)? + part.len()..]))
        })
        .is_some()
}
