//! Storage for archived sandboxes, snapshots and images: a shared folder or an S3 bucket. A sandbox's object is named by
//! its id and its migration's. A snapshot or an image has one id, which stands for both.

mod encryption;
mod s3;
mod s3_credentials;

use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;

use porthole_config::{SandboxId, settings};
use porthole_wire::migration::{ArchiveKey, MigrationId};
use tokio::fs::{self, File};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use crate::error::{Context, Result};
use crate::resources::storage::{self, ignore_not_found};
use crate::trust::Roots;

const BUFFER_BYTES: usize = 256 << 10;
const PIPE_BYTES: usize = 1 << 20;
/// How long the archive has to send an object's header, or to take its last bytes.
const TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) type Input = Pin<Box<dyn AsyncRead + Send>>;
pub(crate) type Output = Pin<Box<dyn AsyncWrite + Send>>;

pub(crate) enum Archive {
    /// The host never creates this folder, because a missing folder may be a missing mount.
    Folder(PathBuf),
    S3(Box<s3::Bucket>),
}

impl Archive {
    pub(crate) fn open(settings: &settings::Archive, roots: &Roots) -> anyhow::Result<Self> {
        Ok(match settings {
            settings::Archive::Folder(folder) => Self::Folder(folder.clone()),
            settings::Archive::S3(bucket) => Self::S3(s3::Bucket::open(bucket, roots)?.into()),
        })
    }

    /// `write` produces the contents, and hands its argument back. The object is durable once this succeeds.
    pub(crate) async fn put_encrypted<F: Future<Output = Result<Output>>>(
        &self,
        name: &str,
        key: &ArchiveKey,
        write: impl FnOnce(Output) -> F,
    ) -> Result<()> {
        let (output, input) = tokio::io::duplex(PIPE_BYTES);
        let write = async {
            let mut output = write(Box::pin(encryption::encrypt(key, output).await?)).await?;
            Ok(timeout(TIMEOUT, output.shutdown()).await??)
        };
        tokio::try_join!(self.put(name, input), write).map(drop)
    }

    pub(crate) async fn get_decrypted(&self, name: &str, key: &ArchiveKey) -> Result<Input> {
        Ok(Box::pin(timeout(TIMEOUT, encryption::decrypt(key, self.get(name).await?)).await??))
    }

    async fn put(&self, name: &str, contents: impl AsyncRead + Unpin) -> Result<()> {
        let put = async {
            match self {
                Self::Folder(folder) => {
                    let mut file = File::create(folder.join(name)).await?;
                    tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER_BYTES, contents), &mut file)
                        .await?;
                    file.sync_all().await?;
                    storage::sync(folder).await
                }
                Self::S3(bucket) => bucket.put(name, contents).await,
            }
        };
        put.await.with_context(|| format!("cannot write {name} to the archive"))
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Input> {
        let contents: Result<Input> = match self {
            Self::Folder(folder) => {
                File::open(folder.join(name)).await.map(|file| Box::pin(file) as _).map_err(Into::into)
            }
            Self::S3(bucket) => bucket.get(name).await.map(|object| Box::pin(object) as _),
        };
        contents.with_context(|| format!("cannot read {name} from the archive"))
    }

    /// A missing object is not an error.
    pub(crate) async fn delete(&self, name: &str) -> Result<()> {
        let deleted = match self {
            Self::Folder(folder) => {
                ignore_not_found(fs::remove_file(folder.join(name)).await).map_err(Into::into)
            }
            Self::S3(bucket) => bucket.delete(name).await,
        };
        deleted.with_context(|| format!("cannot delete {name} from the archive"))
    }
}

pub(crate) fn object_name(id: &SandboxId, migration_id: &MigrationId) -> String {
    format!("{id}-{migration_id}.porthole")
}
