//! The lists in a policy file.

use derive_more::Deref;
use serde::{Deserialize, Deserializer, de};
use smart_default::SmartDefault;

use crate::{PortRange, PortSet};

/// A list that may be omitted but not written as `[]`, which a reader could take for either "all" or "none".
#[derive(Debug, Clone, Deref, SmartDefault)]
pub(super) struct List<T>(pub(super) Vec<T>);

impl List<PortRange> {
    pub(super) fn or(&self, default: fn() -> PortSet) -> PortSet {
        if self.is_empty() { default() } else { self.iter().copied().collect() }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let items = Vec::deserialize(deserializer)?;
        if items.is_empty() {
            return Err(de::Error::custom("expected at least one entry in this list"));
        }
        Ok(Self(items))
    }
}
