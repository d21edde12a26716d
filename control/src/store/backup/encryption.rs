//! Encrypts and decrypts backups with age.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek};

use age::pq::{Identity, Recipient};
use age::secrecy::SecretString;
use age::{DecryptError, Decryptor, Encryptor, scrypt};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::error::{Error, Result};
use crate::store::files::MASTER_KEY;

/// The lowest scrypt cost that age allows. The master key has 256 random bits, so stretching would add nothing.
const WORK_FACTOR: u8 = 1;
const MAX_HEADER_BYTES: u64 = 64 << 10;
/// The first bytes of a backup from version 0.1.0, which is not encrypted.
const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";

/// The keys to which a backup is encrypted.
pub(crate) enum Protection {
    /// The secret key of any recipient decrypts the backup.
    Recipients(Vec<Recipient>),
    /// For a backup that leaves the master key out, and so is useless without the master key anyway.
    MasterKey(Vec<u8>),
}

pub(super) fn decrypt(
    keys: &[Identity],
    master_key: &[u8],
    mut backup: impl Read,
    mut output: &File,
) -> Result<()> {
    let mut start = Vec::new();
    (&mut backup).take(MAX_HEADER_BYTES).read_to_end(&mut start)?;
    let mut whole = BufReader::new(start.as_slice().chain(backup));
    if start.starts_with(SQLITE_MAGIC) {
        return Ok(io::copy(&mut whole, &mut output).map(drop)?);
    }
    // age would buffer a header of any length, so first check that the header ends within the limit.
    let decryptor = Decryptor::new_buffered(&start[..]).and_then(|_| Decryptor::new_buffered(whole));
    let decryptor = decryptor.map_err(|_| damaged())?;
    let plain = if decryptor.is_scrypt() {
        let mut identity = scrypt::Identity::new(passphrase_of(master_key));
        identity.set_max_work_factor(WORK_FACTOR);
        decryptor.decrypt([&identity as _].into_iter())
    } else {
        decryptor.decrypt(keys.iter().rev().map(|key| key as _))
    };
    let mut plain = plain.map_err(|error| match error {
        DecryptError::NoMatchingKeys => Error::Invalid(
            "no key here opens this backup: name the file of the recovery key of its time in --recovery-key"
                .into(),
        ),
        DecryptError::DecryptionFailed => lacks_master_key(),
        _ => damaged(),
    })?;
    io::copy(&mut plain, &mut output).map(drop).map_err(|error| match error.kind() {
        ErrorKind::InvalidData | ErrorKind::UnexpectedEof => damaged(),
        _ => error.into(),
    })
}

impl Protection {
    /// Encrypts `plain` into `output`, and rewinds `output`.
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
    Error::Invalid("this is not a Porthole backup, or it is damaged".into())
}

fn passphrase_of(master_key: &[u8]) -> SecretString {
    let key = hmac::Key::new(hmac::HMAC_SHA256, master_key);
    BASE64_STANDARD.encode(hmac::sign(&key, b"porthole backup")).into()
}
