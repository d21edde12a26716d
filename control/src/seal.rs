//! Seals what is secret before it is stored, under a master key that is kept beside the store and not in it.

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

    /// `place` is bound in, so that a sealed value cannot be moved to another row.
    pub(crate) fn seal(&self, place: &str, secret: &Secret) -> Result<Vec<u8>> {
        let mut sealed = secret.expose().as_bytes().to_vec();
        let nonce = self.0.seal_in_place_append_tag(Aad::from(place), &mut sealed)?;
        Ok([&nonce.as_ref()[..], &sealed].concat())
    }

    pub(crate) fn open(&self, place: &str, mut sealed: Vec<u8>) -> Result<Secret> {
        let mut open = || {
            let (nonce, rest) = sealed.split_first_chunk_mut::<NONCE_LEN>()?;
            let plain = self.0.open_in_place(Nonce::from(&*nonce), Aad::from(place), rest).ok()?;
            String::from_utf8(plain.to_vec()).ok()
        };
        open().map(Secret::new).ok_or_else(|| anyhow!("the master key does not open {place}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_value_opens_only_in_its_place_and_under_its_key() {
        let folder = tempfile::tempdir().unwrap();
        let [ours, theirs] = ["ours", "theirs"].map(|name| {
            MasterKey::create(&folder.path().join(name)).unwrap();
            MasterKey::load(&folder.path().join(name)).unwrap()
        });
        let sealed = ours.seal("here", &Secret::new("value".into())).unwrap();
        assert_eq!(ours.open("here", sealed.clone()).unwrap().expose(), "value");
        assert!(ours.open("there", sealed.clone()).is_err());
        assert!(theirs.open("here", sealed).is_err());
    }
}
