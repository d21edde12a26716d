//! A sandbox as one stream of bytes, for another host or for the archive.
//!
//! It is a series of items. Each is two lengths (4 bytes each, big-endian), that much JSON, and that much data.
//! The reader is root and the writer may have been taken over, so names and sizes are checked.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use porthole_config::Port;
use porthole_config::lifecycle::{Lease, Status};
use rustix::fs::SeekFrom;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::drivers::files;
use crate::guest::Guest;
use crate::storage;

const MAX_PART_BYTES: usize = 256 << 10;
/// For the other end to take an item, or to send the next. It may be writing a large file out.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Item {
    /// The first.
    Label(Label),
    /// Empties the file if it has come before.
    File {
        name: String,
        size: u64,
        is_writable: bool,
    },
    /// Of the last file. What is never sent is zeros.
    Data {
        offset: u64,
    },
    /// All files are there, and the memory of a VM that is alive follows.
    Live,
    /// As the VMM sends it.
    Memory,
    End,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Label {
    pub(crate) status: Status,
    pub(crate) leases: Vec<Lease>,
    pub(crate) listening: Vec<Port>,
    pub(crate) last_use: Timestamp,
    /// What the files take on disk.
    pub(crate) bytes: u64,
}

pub(crate) struct Packer<'a>(pub(crate) &'a mut (dyn AsyncWrite + Unpin + Send));

pub(crate) struct Unpacker<'a>(pub(crate) &'a mut (dyn AsyncRead + Unpin + Send));

impl Packer<'_> {
    pub(crate) async fn add(&mut self, item: Item, data: &[u8]) -> Result<()> {
        let json = serde_json::to_vec(&item)?;
        let [json_length, data_length] = [json.len(), data.len()].map(|length| (length as u32).to_be_bytes());
        let bytes = [&json_length[..], &data_length, &json, data].concat();
        let written =
            timeout(TIMEOUT, self.0.write_all(&bytes)).await.unwrap_or_else(|late| Err(late.into()));
        written.context("the other end has stopped taking the sandbox")
    }

    pub(crate) async fn add_files(
        &mut self,
        guest: &Guest,
        names: impl IntoIterator<Item = String>,
    ) -> Result<()> {
        for name in Vec::from_iter(names) {
            let file = Arc::new(File::open(guest.folder.join(&name))?);
            let about = file.metadata()?;
            let is_writable = about.mode() & 0o020 != 0 || (about.uid() != 0 && about.mode() & 0o200 != 0);
            self.add(Item::File { name, size: about.len(), is_writable }, &[]).await?;
            let mut from = 0;
            loop {
                let file = Arc::clone(&file);
                let Some((offset, data)) = spawn_blocking(move || next_part(&file, from)).await?? else {
                    break;
                };
                self.add(Item::Data { offset }, &data).await?;
                from = offset + data.len() as u64;
            }
        }
        Ok(())
    }
}

impl Unpacker<'_> {
    /// The next item that is not about a file. The files before it are then safe in the sandbox's folder.
    pub(crate) async fn next(&mut self, guest: &Guest) -> Result<(Item, Vec<u8>)> {
        let mut open: Option<(Arc<File>, u64)> = None;
        loop {
            let read = timeout(TIMEOUT, self.read()).await.unwrap_or_else(|late| Err(late.into()));
            let (item, data) = read.context("the sandbox has not come whole")?;
            if let Item::Data { offset } = item {
                let (file, size) = open.clone().context("there is data for no file")?;
                ensure!(
                    offset.saturating_add(data.len() as u64) <= size,
                    "there is data beyond a file's end"
                );
                let _space = storage::reserve_space(guest, data.len() as u64)?;
                spawn_blocking(move || file.write_all_at(&data, offset)).await??;
                continue;
            }
            if let Some((file, _)) = open.take() {
                spawn_blocking(move || file.sync_all()).await??;
            }
            let Item::File { name, size, is_writable } = item else { return Ok((item, data)) };
            open = Some((create(guest, &name, size, is_writable)?.into(), size));
        }
    }

    async fn read(&mut self) -> Result<(Item, Vec<u8>)> {
        let [json_length, data_length] =
            [self.0.read_u32().await?, self.0.read_u32().await?].map(|length| length as usize);
        ensure!(json_length.max(data_length) <= MAX_PART_BYTES, "an item is too long");
        let (mut json, mut data) = (vec![0; json_length], vec![0; data_length]);
        self.0.read_exact(&mut json).await?;
        self.0.read_exact(&mut data).await?;
        Ok((serde_json::from_slice(&json)?, data))
    }
}

/// The next part that is not all zeros, and where it lies.
fn next_part(file: &File, mut from: u64) -> io::Result<Option<(u64, Vec<u8>)>> {
    static ZEROS: [u8; MAX_PART_BYTES] = [0; MAX_PART_BYTES];
    loop {
        let start = match rustix::fs::seek(file, SeekFrom::Data(from)) {
            Err(rustix::io::Errno::NXIO) => return Ok(None),
            start => start?,
        };
        from = rustix::fs::seek(file, SeekFrom::Hole(start))?.min(start + MAX_PART_BYTES as u64);
        let mut data = vec![0; (from - start) as usize];
        file.read_exact_at(&mut data, start)?;
        if data != ZEROS[..data.len()] {
            return Ok(Some((start, data)));
        }
    }
}

fn create(guest: &Guest, name: &str, size: u64, is_writable: bool) -> Result<File> {
    ensure!(files::is_portable(name), "{name:?} is no file of a VM's");
    let path = guest.folder.join(name);
    let folder = path.parent().unwrap_or(&guest.folder);
    fs::create_dir_all(folder)?;
    let file = File::create(&path)?;
    file.set_len(size)?;
    if is_writable { files::make_writable(&path, guest.uid) } else { files::make_read_only(&path) }?;
    File::open(folder)?.sync_all()?;
    Ok(file)
}
