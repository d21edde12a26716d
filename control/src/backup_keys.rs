//! Encrypts and decrypts backups with age.
//!
//! The installation's own keys are in a file beside the store, so that they outlive a store that is lost or damaged.
//! The last one encrypts, and all of them decrypt.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read, Seek};
use std::path::Path;

use age::pq::{Identity, Recipient};
use age::secrecy::{ExposeSecret, SecretString};
use age::{DecryptError, Decryptor, Encryptor, scrypt};
use anyhow::{Context, anyhow};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use porthole_config::Secret;
use porthole_runtime::write_atomically;

use crate::error::{Error, Result};
use crate::store::MASTER_KEY;

const FILE: &str = "backup-keys";
const KEY_PREFIX: &str = "AGE-SECRET-KEY-PQ-";
const MAX_RECOVERY_KEYS: usize = 64;
/// The least that age allows. The master key has 256 random bits, so stretching it would add nothing.
const WORK_FACTOR: u8 = 1;
const MAX_HEADER_BYTES: u64 = 64 << 10;
/// How the backups of version 0.1.0 begin, which are not encrypted.
const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";

/// What can open a backup.
pub(crate) enum Protection {
    /// The secret half of any of these.
    Recipients(Vec<Recipient>),
    /// For a backup that leaves this key out, and is of no use without it anyway.
    MasterKey(Vec<u8>),
}

/// Secret keys, from the oldest to the newest.
#[derive(Clone, Default)]
pub struct BackupKeys(Vec<Identity>);

impl BackupKeys {
    /// The keys in a file as a person has saved it. Whatever stands around them is passed over.
    pub fn from_saved(saved: &[u8]) -> anyhow::Result<Self> {
        let keys = keys_in(saved).into_iter().collect::<Result<Vec<_>, _>>();
        match keys.map_err(|_| anyhow!("the key in it is cut short or mistyped"))? {
            keys if keys.is_empty() => Err(anyhow!("it holds no key that begins with {KEY_PREFIX}")),
            keys if keys.len() > MAX_RECOVERY_KEYS => Err(anyhow!("it holds over {MAX_RECOVERY_KEYS} keys")),
            keys => Ok(Self(keys)),
        }
    }

    pub(crate) fn generate() -> Self {
        Self(vec![Identity::generate()])
    }

    /// The installation's own. A damaged line costs only its key.
    pub(crate) fn load(folder: &Path) -> Result<Self> {
        match fs::read(folder.join(FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            read => Ok(Self::from_lines(&read.with_context(|| format!("cannot read control/{FILE}"))?)),
        }
    }

    pub(crate) fn load_or_create(folder: &Path) -> Result<Self> {
        match Self::load(folder)? {
            keys if keys.0.is_empty() => Self::generate().add_to(folder),
            keys => Ok(keys),
        }
    }

    pub(crate) fn from_lines(lines: &[u8]) -> Self {
        Self(keys_in(lines).into_iter().flatten().collect())
    }

    /// Makes these the installation's newest keys, and returns all that it then has.
    pub(crate) fn add_to(self, folder: &Path) -> Result<Self> {
        let (mut all, added) = (Self::load(folder)?, self.join("\n"));
        all.0.retain(|key| !added.expose().contains(key.to_string().expose_secret()));
        let all = all.and(self);
        write_atomically(&folder.join(FILE), format!("{}\n", all.join("\n").expose()).as_bytes())?;
        Ok(all)
    }

    pub(crate) fn and(mut self, newer: Self) -> Self {
        self.0.extend(newer.0);
        self
    }

    pub fn join(&self, separator: &str) -> Secret {
        let keys = Vec::from_iter(self.0.iter().map(Identity::to_string));
        Secret::new(Vec::from_iter(keys.iter().map(ExposeSecret::expose_secret)).join(separator))
    }

    /// The public half of the newest.
    pub(crate) fn recipient(&self) -> Result<Recipient> {
        Ok(self.0.last().context("there is no key for backups")?.to_public())
    }

    pub(crate) fn decrypt(&self, master_key: &[u8], mut backup: impl Read, mut output: &File) -> Result<()> {
        let mut start = Vec::new();
        (&mut backup).take(MAX_HEADER_BYTES).read_to_end(&mut start)?;
        let mut whole = BufReader::new(start.as_slice().chain(backup));
        if start.starts_with(SQLITE_MAGIC) {
            return Ok(io::copy(&mut whole, &mut output).map(drop)?);
        }
        // age would buffer a header of any length, so it first has to find one in the start alone.
        let decryptor = Decryptor::new_buffered(&start[..]).and_then(|_| Decryptor::new_buffered(whole));
        let decryptor = decryptor.map_err(|_| damaged())?;
        let plain = if decryptor.is_scrypt() {
            let mut identity = scrypt::Identity::new(passphrase_of(master_key));
            identity.set_max_work_factor(WORK_FACTOR);
            decryptor.decrypt([&identity as _].into_iter())
        } else {
            decryptor.decrypt(self.0.iter().rev().map(|key| key as _))
        };
        let mut plain = plain.map_err(|error| match error {
            DecryptError::NoMatchingKeys => Error::Invalid(
                "no key here opens this backup: name the file of the recovery key of its time in --recovery-key".into(),
            ),
            DecryptError::DecryptionFailed => lacks_master_key(),
            _ => damaged(),
        })?;
        io::copy(&mut plain, &mut output).map(drop).map_err(|error| match error.kind() {
            ErrorKind::InvalidData | ErrorKind::UnexpectedEof => damaged(),
            _ => error.into(),
        })
    }
}

impl Protection {
    /// Leaves `output` at its start.
    pub(crate) fn encrypt(&self, mut plain: &File, output: &File) -> Result<()> {
        let encryptor = match self {
            Self::Recipients(all) => Encryptor::with_recipients(all.iter().map(|recipient| recipient as _)),
            Self::MasterKey(key) => {
                let mut recipient = scrypt::Recipient::new(passphrase_of(key));
                recipient.set_work_factor(WORK_FACTOR);
                Encryptor::with_recipients([&recipient as _].into_iter())
            }
        };
        let mut writer = encryptor.map_err(anyhow::Error::new)?.wrap_output(output)?;
        io::copy(&mut plain, &mut writer)?;
        Ok(writer.finish()?.rewind()?)
    }
}

pub(crate) fn lacks_master_key() -> Error {
    Error::Invalid(format!(
        "this backup has no master key, and control/{MASTER_KEY} is not its own: put that there, in a state folder with no store"
    ))
}

pub(crate) fn damaged() -> Error {
    Error::Invalid("this is no backup of Porthole's, or a damaged one".into())
}

fn passphrase_of(master_key: &[u8]) -> SecretString {
    BASE64_STANDARD
        .encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, master_key), b"porthole backup"))
        .into()
}

fn keys_in(text: &[u8]) -> Vec<Result<Identity, &'static str>> {
    // A key is ASCII, so without its zero bytes it reads the same in UTF-16, which PowerShell writes.
    let text = String::from_utf8_lossy(text).replace('\0', "").to_ascii_uppercase();
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-');
    words.filter(|word| word.starts_with(KEY_PREFIX)).map(str::parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_saved_key_is_found_in_whatever_surrounds_it() {
        let key = BackupKeys::generate().join("").expose().to_owned();
        let utf16 = format!("\u{feff}{key}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            format!("\u{feff}{key}\r\n"),
            format!("# for the server\r\n\r\n  {key}  # since May"),
            format!("{{\"key\":\"{key}\",\"public_key\":\"age1pq1x\"}}"),
            format!("$ porthole recovery-key new\n{key}\nKeep this key elsewhere."),
            format!("RECOVERY_KEY='{}'", key.to_lowercase()),
        ];
        for saved in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(BackupKeys::from_saved(&saved).unwrap().join(" ").expose(), key);
        }
        for (saved, reason) in
            [("", "holds no key"), (&key[..60], "cut short"), (&format!("{key}\n").repeat(65), "over 64")]
        {
            assert!(BackupKeys::from_saved(saved.as_bytes()).err().unwrap().to_string().contains(reason));
        }
    }

    #[test]
    fn added_keys_become_the_newest_and_none_is_lost_or_repeated() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| BackupKeys::generate());
        first.clone().and(second.clone()).add_to(folder.path()).unwrap();
        first.clone().add_to(folder.path()).unwrap();
        let kept = BackupKeys::load_or_create(folder.path()).unwrap();
        assert_eq!(kept.join(" ").expose(), second.and(first).join(" ").expose());
    }
}
