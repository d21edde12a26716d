//! The client of one host's image cache.

use std::io;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use porthole_cluster::{Connection, HostClients};
use porthole_config::Name;
use porthole_runtime::json_lines;
use porthole_wire::host::Refusal;
use porthole_wire::images::{Blob, ImageAnswer, ImageRequest, MAX_LINE_BYTES};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

/// Longer than unpacking the largest image takes.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3600);
/// The longest wait for each part of a blob.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const CHUNK_BYTES: usize = 256 * 1024;

/// The host keeps the images that have been named on this connection, until it is dropped.
pub(crate) struct HostCache(BufReader<Connection>);

impl HostCache {
    pub(crate) async fn open(clients: &HostClients, host: &Name) -> Result<Self, Refusal> {
        Ok(Self(BufReader::new(clients.link(host).dial_images().await?)))
    }

    pub(crate) async fn ask(&mut self, request: ImageRequest) -> Result<ImageAnswer, Refusal> {
        json_lines::write(&mut self.0, &request).await.map_err(|_| Refusal::HostUnavailable)?;
        self.answer().await
    }

    pub(crate) async fn get(
        mut self,
        tenant: Name,
        blob: Blob,
    ) -> Result<impl Stream<Item = io::Result<Bytes>>, Refusal> {
        let size = blob.size;
        self.ask(ImageRequest::Get { tenant, blob }).await?;
        Ok(ReaderStream::with_capacity(self.0.take(size), CHUNK_BYTES))
    }

    /// The host verifies the contents.
    pub(crate) async fn put(
        &mut self,
        tenant: Name,
        blob: Blob,
        contents: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<(), Refusal> {
        let (mut contents, mut left, digest) = (pin!(contents), blob.size, blob.digest.clone());
        let lost = |_| Refusal::HostUnavailable;
        json_lines::write(&mut self.0, &ImageRequest::Put { tenant, blob }).await.map_err(lost)?;
        while left > 0 {
            let Ok(Ok(Some(chunk))) = timeout(STALL_TIMEOUT, contents.try_next()).await else {
                return Err(Refusal::Failed(format!("the download of {digest} broke off")));
            };
            // Extra bytes would reach the host as a request.
            left = left
                .checked_sub(chunk.len() as u64)
                .ok_or_else(|| Refusal::Failed(format!("{digest} is larger than its manifest says")))?;
            self.0.write_all(&chunk).await.map_err(lost)?;
        }
        self.answer().await.map(drop)
    }

    async fn answer(&mut self) -> Result<ImageAnswer, Refusal> {
        let answer = timeout(ANSWER_TIMEOUT, json_lines::read(&mut self.0, MAX_LINE_BYTES)).await;
        answer.map_err(|_| Refusal::Timeout)?.map_err(|_| Refusal::HostUnavailable)?
    }
}
