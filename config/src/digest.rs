//! SHA-256 digests, which identify plugins, images and their layers.

use std::str::FromStr;

use crate::Invalid;

checked_string! {
    /// A SHA-256 hash.
    pub Digest, "a digest: \"sha256:\" and 64 hexadecimal digits"
}

impl Digest {
    pub fn from_sha256(hash: &[u8]) -> Self {
        Self(hash.iter().fold("sha256:".to_owned(), |text, byte| format!("{text}{byte:02x}")).into())
    }

    pub fn from_hex(hex: &str) -> Option<Self> {
        format!("sha256:{hex}").parse().ok()
    }

    /// The digits alone.
    pub fn hex(&self) -> &str {
        self.0.trim_start_matches("sha256:")
    }
}

impl FromStr for Digest {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.strip_prefix("sha256:") {
            Some(hash) if hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
                Ok(Self(text.to_ascii_lowercase().into()))
            }
            _ => bail!("{text:?} is not a digest: write sha256: and 64 hexadecimal digits"),
        }
    }
}
