//! Validates and merges the labels of sandboxes and machines.

use std::collections::BTreeMap;

use porthole_api::model::MAX_LABELS;
use porthole_config::Name;

use crate::error::{Error, Result};
use crate::store::{Labels, SandboxRow, Search, Tx};

const MAX_LABEL_BYTES: usize = 256;

pub(crate) fn check(labels: &Labels) -> Result<()> {
    let is_valid = |text: &str| text.len() <= MAX_LABEL_BYTES && !text.contains(char::is_control);
    if labels.len() > MAX_LABELS {
        return Err(Error::Invalid(format!("there can be {MAX_LABELS} labels")));
    }
    let is_valid_key = |key: &str| !key.is_empty() && !key.contains('=') && is_valid(key);
    match labels.iter().find(|(key, value)| !is_valid_key(key) || !is_valid(value)) {
        Some((key, _)) => Err(Error::Invalid(format!(
            "the label {key:?} is not valid: key and value have at most {MAX_LABEL_BYTES} bytes each and no control \
             characters, and the key is not empty and has no ="
        ))),
        None => Ok(()),
    }
}

/// Applies a JSON merge patch to a map: `None` removes its key.
pub(crate) fn merge<K: Ord, V>(map: &mut BTreeMap<K, V>, changes: BTreeMap<K, Option<V>>) {
    for (key, value) in changes {
        match value {
            Some(value) => map.insert(key, value),
            None => map.remove(&key),
        };
    }
}

pub(crate) fn search(tx: &Tx<'_>, tenant: &Name, search: &Search) -> Result<Vec<SandboxRow>> {
    if search.labels.len() > MAX_LABELS {
        return Err(Error::Invalid(format!("a search can name {MAX_LABELS} labels")));
    }
    tx.sandboxes(tenant, search)
}
