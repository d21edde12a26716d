//! Encrypts the objects in the archive with age, using the archive key as the passphrase. Unlike a public key, a
//! passphrase also authenticates the writer.

use std::io::Cursor;
use std::iter::once;

use age::{Decryptor, Encryptor, scrypt};
use porthole_wire::migration::ArchiveKey;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_util::compat::{
    FuturesAsyncReadCompatExt, FuturesAsyncWriteCompatExt, TokioAsyncReadCompatExt, TokioAsyncWriteCompatExt,
};

use crate::error::{Context, Result};

/// The lowest scrypt work factor that age allows. A key has 256 random bits, so stretching adds nothing.
const WORK_FACTOR: u8 = 1;
const MAX_HEADER_BYTES: u64 = 1 << 10;

/// The caller must shut the returned writer down, which writes the final chunk.
pub(super) async fn encrypt<W: AsyncWrite + Unpin>(
    key: &ArchiveKey,
    output: W,
) -> Result<impl AsyncWrite + Unpin + use<W>> {
    let mut recipient = scrypt::Recipient::new(key.0.expose().into());
    recipient.set_work_factor(WORK_FACTOR);
    let encryptor = Encryptor::with_recipients(once(&recipient as _))?;
    Ok(encryptor.wrap_async_output(output.compat_write()).await?.compat_write())
}

/// The returned reader yields only authenticated bytes, and fails if the file was modified or truncated.
pub(super) async fn decrypt<R: AsyncRead + Unpin>(
    key: &ArchiveKey,
    mut input: R,
) -> Result<impl AsyncRead + Unpin + use<R>> {
    // Check that the header fits in a bounded prefix, since age would buffer a header of any length.
    let mut start = Vec::new();
    (&mut input).take(MAX_HEADER_BYTES).read_to_end(&mut start).await?;
    Decryptor::new_buffered(&start[..]).ok().context("it is not encrypted, or its header is damaged")?;

    let decryptor = Decryptor::new_async(Cursor::new(start).chain(input).compat()).await?;
    let mut identity = scrypt::Identity::new(key.0.expose().into());
    identity.set_max_work_factor(WORK_FACTOR);
    let plain = decryptor.decrypt_async(once(&identity as _));
    Ok(plain.ok().context("it was not encrypted with this sandbox's key")?.compat())
}
