//! Encrypts and decrypts backups with age.
//!
//! The installation's own keys are in a file beside the store, so that they outlive a store that is lost or damaged.
//! The last one encrypts, and all of them decrypt.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek};

use age::pq::{Identity, Recipient};
use age::secrecy::SecretString;
use age::{DecryptError, Decryptor, Encryptor, scrypt};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::error::{Error, Result};
use crate::store::MASTER_KEY;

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

pub(crate) fn decrypt(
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
    // age would buffer a header of any length, so it first has to find one in the start alone.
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
