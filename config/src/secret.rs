//! A string type for credentials, which cannot be printed or serialised by accident.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serializer};
use zeroize::Zeroizing;

/// A key or password. It has no `Display` and no `Serialize`, and is wiped when dropped.
#[derive(Clone, derive_more::Debug)]
#[debug("Secret(..)")]
pub struct Secret(Arc<Zeroizing<String>>);

impl Secret {
    pub fn new(value: String) -> Self {
        Self(Arc::new(Zeroizing::new(value)))
    }

    /// Strips one trailing newline, which files and command output usually have.
    pub fn from_line(mut value: String) -> Self {
        let newline = ["\r\n", "\n"].into_iter().find(|newline| value.ends_with(newline)).unwrap_or_default();
        value.truncate(value.len() - newline.len());
        Self::new(value)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// The value as PEM's parsers want it: without what editors and indented files add around its lines.
    pub fn as_pem(&self) -> Self {
        Self::new(
            Vec::from_iter(self.expose().lines().map(|line| line.trim_start_matches('\u{feff}').trim()))
                .join("\n"),
        )
    }

    /// For `#[serde(serialize_with)]` on the few messages whose job is to carry a secret.
    pub fn serialize_exposed<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.expose())
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // serde's own message would quote the value.
        String::deserialize(deserializer)
            .map(Self::new)
            .map_err(|_| serde::de::Error::custom("a secret's value is a string"))
    }
}
