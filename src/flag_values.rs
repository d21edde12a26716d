//! Parsers for the values of command-line flags.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use porthole_config::document::{Document, reword};
use serde_json::{Map, Value};

/// Parses an enum by its serde name, so that a flag accepts the same words as the API.
pub(crate) fn parse_enum<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_value(text.into()).map_err(|error| reword(&error.to_string()))
}

/// Builds the API's patch for a map, in which `None` removes a key.
pub(crate) fn map_patch<K: Ord, V>(removed: Vec<K>, set: Vec<(K, V)>) -> BTreeMap<K, Option<V>> {
    let set = set.into_iter().map(|(key, value)| (key, Some(value)));
    removed.into_iter().map(|key| (key, None)).chain(set).collect()
}

pub(crate) fn parse_pair<K: FromStr<Err: Display>, V: FromStr<Err: Display>>(
    text: &str,
) -> Result<(K, V), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    let key = key.parse().map_err(|error: K::Err| error.to_string())?;
    Ok((key, value.parse().map_err(|error: V::Err| error.to_string())?))
}

/// Parses a plugin's settings from a TOML inline table, as in a policy, or from JSON.
pub(crate) fn parse_plugin_config(text: &str) -> Result<Map<String, Value>, String> {
    #[derive(serde::Deserialize)]
    struct Line {
        config: Map<String, Value>,
    }

    serde_json::from_str(text).or_else(|_| {
        let line = Document { file: String::new(), text: format!("config = {text}") }.parse();
        line.map(|line: Line| line.config)
            .map_err(|error| format!("{}; write it as '{{ key = \"value\" }}'", error.message))
    })
}
