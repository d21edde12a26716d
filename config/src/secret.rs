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

    /// Strips what editors and commands add: a byte order mark, and the last newline. Blank lines after a value of
    /// one line go too.
    pub fn from_line(value: String) -> Self {
        let value = Zeroizing::new(value);
        let value = value.trim_start_matches('\u{feff}');
        let line = Some(value.trim_end_matches(['\r', '\n'])).filter(|line| !line.contains('\n'));
        Self::new(line.or(value.strip_suffix("\r\n")).or(value.strip_suffix('\n')).unwrap_or(value).into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// The value as PEM's parsers want it: without what editors and indented files add around its lines.
    pub fn as_pem(&self) -> Self {
        // `cat` joins two lines if the first file has no final newline.
        let text = Self::new(self.expose().replace('\u{feff}', ""));
        let text = Self::new(text.expose().replace("----------BEGIN", "-----\n-----BEGIN"));
        Self::new(Vec::from_iter(text.expose().lines().map(str::trim)).join("\n"))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_editors_add_is_not_part_of_the_value() {
        for (saved, value) in [
            ("key", "key"),
            ("\u{feff}key\r\n", "key"),
            ("key\n\n", "key"),
            (" key \n", " key "),
            ("two\nlines\n\n", "two\nlines\n"),
        ] {
            assert_eq!(Secret::from_line(saved.into()).expose(), value);
        }
    }

    #[test]
    fn pem_files_may_be_joined_without_a_newline() {
        let joined = Secret::new("  -----END A-----\u{feff}-----BEGIN B-----\r\n".into());
        assert_eq!(joined.as_pem().expose(), "-----END A-----\n-----BEGIN B-----");
    }
}
