//! Copies snapshots to and from the archive, through which other hosts use them.

use std::fs;

use porthole_config::SnapshotId;
use porthole_wire::migration::ArchiveKey;
use tokio::io::AsyncReadExt;
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::archive::{Archive, object_name};
use crate::drivers::guest::HostResources;
use crate::drivers::transfer_archive::{ArchiveReader, ArchiveWriter, Item, TIMEOUT};
use crate::drivers::vm::files;
use crate::error::{Result, ensure};
use crate::resources::storage;

/// Marks a snapshot whose object is complete. Writing that again would break a fetch by another host.
const UPLOADED: &str = "uploaded";

/// One transfer in each direction at a time, since one saturates the network. A repeated request finds its work done.
#[derive(Default)]
pub(crate) struct SnapshotTransfers {
    uploading: Mutex<()>,
    fetching: Mutex<()>,
}

impl SnapshotTransfers {
    pub(crate) async fn upload(
        &self,
        host: &HostResources,
        archive: &Archive,
        id: &SnapshotId,
        key: &ArchiveKey,
    ) -> Result<()> {
        let (_turn, folder) = (self.uploading.lock().await, &host.paths.snapshot(id));
        if folder.join(UPLOADED).exists() {
            return Ok(());
        }
        let (names, _) = files::portable(folder);
        ensure!(!names.is_empty(), "this host does not have the snapshot");
        let write = |mut output| async move {
            let writer = &mut ArchiveWriter(&mut output);
            writer.add_files(folder, names).await?;
            writer.add(Item::End, &[]).await.map(|()| output)
        };
        archive.put_encrypted(&object_name(id, id), key, write).await?;
        Ok(porthole_runtime::write_atomically(&folder.join(UPLOADED), &[])?)
    }

    pub(crate) async fn fetch(
        &self,
        host: &HostResources,
        archive: &Archive,
        id: &SnapshotId,
        key: &ArchiveKey,
    ) -> Result<()> {
        let folder = host.paths.snapshot(id);
        let _turn = if folder.exists() { None } else { Some(self.fetching.lock().await) };
        if folder.exists() {
            return Ok(());
        }
        let (scratch, mut input) =
            (host.images.scratch()?, archive.get_decrypted(&object_name(id, id), key).await?);
        let draft = scratch.path().join(id.as_str());
        let (last, _) = ArchiveReader(&mut input).next_into(host, &draft, None).await?;
        let is_at_end = timeout(TIMEOUT, input.read(&mut [0])).await?? == 0;
        ensure!(matches!(last, Item::End) && is_at_end, "the snapshot's file in the archive is damaged");
        fs::create_dir_all(&host.paths.snapshots)?;
        fs::rename(draft, folder)?;
        storage::sync(&host.paths.snapshots).await
    }
}
