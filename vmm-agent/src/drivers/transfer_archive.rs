//! The transfer archive: a sandbox or snapshot serialised as one byte stream, for another host or for the archive.
//!
//! The stream is a sequence of items. Each item is two lengths (4 bytes each, big-endian), then JSON of the
//! first length, then data of the second. The reader is root and the writer may be compromised, so the reader
//! checks all names and sizes.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::Port;
use porthole_config::lifecycle::{Lease, Status};
use rustix::fs::SeekFrom;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::spawn_blocking;

use super::vm::files;
use crate::drivers::guest::{Guest, HostResources};
use crate::error::{Context, Result, ensure, with_timeout};

const MAX_CHUNK_BYTES: usize = 256 << 10;
/// How long the other end has to accept or send one item. It may be busy flushing a large file.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Item {
    /// The first item of a sandbox.
    #[serde(rename = "Label")]
    Header(Header),
    /// Starts a file. A file that was sent earlier under the same name is truncated.
    File {
        name: String,
        size: u64,
        is_writable: bool,
    },
    /// A chunk of the current file. Ranges that are never sent are zeros.
    Data {
        offset: u64,
    },
    /// Marks the end of the files in a live migration. `Memory` items follow.
    Live,
    /// A chunk of QEMU's migration stream.
    Memory,
    End,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) status: Status,
    pub(crate) leases: Vec<Lease>,
    pub(crate) listening: Vec<Port>,
    pub(crate) last_use: Timestamp,
    /// The disk space that the files need.
    pub(crate) bytes: u64,
}

pub(crate) struct ArchiveWriter<'a>(pub(crate) &'a mut (dyn AsyncWrite + Unpin + Send));

pub(crate) struct ArchiveReader<'a>(pub(crate) &'a mut (dyn AsyncRead + Unpin + Send));

impl ArchiveWriter<'_> {
    pub(crate) async fn add(&mut self, item: Item, data: &[u8]) -> Result<()> {
        let json = serde_json::to_vec(&item)?;
        let [json_length, data_length] = [json.len(), data.len()].map(|length| (length as u32).to_be_bytes());
        let bytes = [&json_length[..], &data_length, &json, data].concat();
        let write = async { Ok(self.0.write_all(&bytes).await?) };
        with_timeout(TIMEOUT, write).await.context("cannot send the transfer archive")
    }

    pub(crate) async fn add_files(&mut self, folder: &Path, names: Vec<String>) -> Result<()> {
        for name in names {
            let file = Arc::new(File::open(folder.join(&name))?);
            let metadata = file.metadata()?;
            let is_writable =
                metadata.mode() & 0o020 != 0 || (metadata.uid() != 0 && metadata.mode() & 0o200 != 0);
            self.add(Item::File { name, size: metadata.len(), is_writable }, &[]).await?;
            let mut from = 0;
            loop {
                let file = Arc::clone(&file);
                let Some((offset, data)) = spawn_blocking(move || next_chunk(&file, from)).await?? else {
                    break;
                };
                self.add(Item::Data { offset }, &data).await?;
                from = offset + data.len() as u64;
            }
        }
        Ok(())
    }
}

impl ArchiveReader<'_> {
    /// Writes incoming files to the guest's folder and flushes them. Returns the first item that is not
    /// `File` or `Data`.
    pub(crate) async fn next(&mut self, guest: &Guest) -> Result<(Item, Vec<u8>)> {
        self.next_into(&guest.host, &guest.folder, Some(guest.uid)).await
    }

    /// Like [`Self::next`], for any folder. Without a `writer`'s uid, every file is read-only.
    pub(crate) async fn next_into(
        &mut self,
        host: &HostResources,
        folder: &Path,
        writer: Option<u32>,
    ) -> Result<(Item, Vec<u8>)> {
        let mut open: Option<(Arc<File>, u64)> = None;
        loop {
            let read = with_timeout(TIMEOUT, self.read()).await;
            let (item, data) = read.context("the transfer archive is incomplete or damaged")?;
            if let Item::Data { offset } = item {
                let (file, size) = open.clone().context("there is data for no file")?;
                let end = offset.saturating_add(data.len() as u64);
                ensure!(end <= size, "there is data beyond a file's end");
                let _space = host.reserve_disk(folder, data.len() as u64)?;
                spawn_blocking(move || file.write_all_at(&data, offset)).await??;
                continue;
            }
            if let Some((file, _)) = open.take() {
                spawn_blocking(move || file.sync_all()).await??;
            }
            let Item::File { name, size, is_writable } = item else { return Ok((item, data)) };
            open = Some((create(folder, &name, size, writer.filter(|_| is_writable))?.into(), size));
        }
    }

    async fn read(&mut self) -> Result<(Item, Vec<u8>)> {
        let [json_length, data_length] =
            [self.0.read_u32().await?, self.0.read_u32().await?].map(|length| length as usize);
        ensure!(json_length.max(data_length) <= MAX_CHUNK_BYTES, "an item is too long");
        let (mut json, mut data) = (vec![0; json_length], vec![0; data_length]);
        self.0.read_exact(&mut json).await?;
        self.0.read_exact(&mut data).await?;
        Ok((serde_json::from_slice(&json)?, data))
    }
}

/// Reads the next chunk at or after `from` that is not all zeros, and returns it with its offset.
fn next_chunk(file: &File, mut from: u64) -> io::Result<Option<(u64, Vec<u8>)>> {
    static ZEROS: [u8; MAX_CHUNK_BYTES] = [0; MAX_CHUNK_BYTES];
    loop {
        let start = match rustix::fs::seek(file, SeekFrom::Data(from)) {
            Err(rustix::io::Errno::NXIO) => return Ok(None),
            start => start?,
        };
        from = rustix::fs::seek(file, SeekFrom::Hole(start))?.min(start + MAX_CHUNK_BYTES as u64);
        let mut data = vec![0; (from - start) as usize];
        file.read_exact_at(&mut data, start)?;
        if data != ZEROS[..data.len()] {
            return Ok(Some((start, data)));
        }
    }
}

fn create(folder: &Path, name: &str, size: u64, writer: Option<u32>) -> Result<File> {
    ensure!(files::is_portable(name), "{name:?} is not one of a VM's files");
    let path = folder.join(name);
    let folder = path.parent().unwrap_or(folder);
    fs::create_dir_all(folder)?;
    let file = File::create(&path)?;
    file.set_len(size)?;
    writer.map_or_else(|| files::make_read_only(&path), |uid| files::make_writable(&path, uid))?;
    File::open(folder)?.sync_all()?;
    Ok(file)
}
