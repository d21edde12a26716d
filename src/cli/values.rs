//! Reads the values of flags.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

/// Reads a flag's value as the API would read it.
pub(crate) fn as_in_json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_value(text.into()).map_err(|error| porthole_config::document::reword(&error.to_string()))
}

pub(crate) fn changes<K: Ord, V>(removed: Vec<K>, set: Vec<(K, V)>) -> BTreeMap<K, Option<V>> {
    removed
        .into_iter()
        .map(|key| (key, None))
        .chain(set.into_iter().map(|(key, value)| (key, Some(value))))
        .collect()
}

pub(crate) fn pair<K: FromStr<Err: Display>, V: FromStr<Err: Display>>(text: &str) -> Result<(K, V), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((
        key.parse().map_err(|error: K::Err| error.to_string())?,
        value.parse().map_err(|error: V::Err| error.to_string())?,
    ))
}
