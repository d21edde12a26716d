//! Encrypts secrets at rest with AES-256-GCM. The master key is a file, and is never in the store.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use porthole_config::Secret;

use crate::random;

pub(crate) struct MasterKey(RandomizedNonceKey);

impl MasterKey {
    pub(crate) fn create(path: &Path) -> Result<()> {
        Ok(porthole_runtime::write_atomically(path, &Self::generate())?)
    }

    pub(crate) fn generate() -> [u8; 32] {
        random::bytes()
    }

    pub(crate) fn load(path: &Path) -> Result<Self> {
        fs::read(path).map_err(Into::into).and_then(|bytes| Self::from_bytes(&bytes)).with_context(|| {
            format!("cannot use the master key {}; restore it from a backup", path.display())
        })
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(Self(RandomizedNonceKey::new(&AES_256_GCM, bytes)?))
    }

    /// `context` is the associated data. It names the row, so that a ciphertext cannot be moved to another row.
    pub(crate) fn encrypt(&self, context: &str, secret: &Secret) -> Result<Vec<u8>> {
        let mut encrypted = secret.expose().as_bytes().to_vec();
        let nonce = self.0.seal_in_place_append_tag(Aad::from(context), &mut encrypted)?;
        Ok([&nonce.as_ref()[..], &encrypted].concat())
    }

    pub(crate) fn decrypt(&self, context: &str, mut encrypted: Vec<u8>) -> Result<Secret> {
        let mut open = || {
            let (nonce, rest) = encrypted.split_first_chunk_mut::<NONCE_LEN>()?;
            let plain = self.0.open_in_place(Nonce::from(&*nonce), Aad::from(context), rest).ok()?;
            String::from_utf8(plain.to_vec()).ok()
        };
        open().map(Secret::new).ok_or_else(|| anyhow!("the master key cannot decrypt {context}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_decrypts_only_with_its_associated_data_and_its_key() {
        let folder = tempfile::tempdir().unwrap();
        let [ours, theirs] = ["ours", "theirs"].map(|name| {
            MasterKey::create(&folder.path().join(name)).unwrap();
            MasterKey::load(&folder.path().join(name)).unwrap()
        });
        let encrypted = ours.encrypt("here", &Secret::new("value".into())).unwrap();
        assert_eq!(ours.decrypt("here", encrypted.clone()).unwrap().expose(), "value");
        assert!(ours.decrypt("there", encrypted.clone()).is_err());
        assert!(theirs.decrypt("here", encrypted).is_err());
    }
}
