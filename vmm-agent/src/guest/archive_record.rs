//! Puts a hibernated sandbox in the archive, and takes it out again.

use anyhow::{Context, Result, bail, ensure};
use porthole_config::lifecycle::State;
use porthole_wire::host::Refusal;
use porthole_wire::migration::{ArchiveKey, ArchiveRecord, MigrationId};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::Guest;
use crate::archive::encryption::{decrypt, encrypt};
use crate::parcel::{Item, Packer, TIMEOUT, Unpacker};

const BUFFER_BYTES: usize = 1 << 20;

impl Guest {
    pub(super) async fn stow(&self, migration_id: &MigrationId) -> Result<()> {
        let (archive, state) = (self.site.archive()?, self.record.lock().await.status.state);
        ensure!(
            state == State::Hibernated,
            Refusal::Conflict(format!("a {state} sandbox cannot be archived"))
        );
        let (is_wanted, key) = (self.is_wanted.notified(), self.archive_key(migration_id).await?);
        self.unstow().await?;
        let (writer, reader) = tokio::io::duplex(BUFFER_BYTES);
        let pack = async move {
            let mut writer = encrypt(&key, writer).await?;
            let packer = &mut Packer(&mut writer);
            self.pack(packer).await?;
            packer.add(Item::End, &[]).await?;
            Ok(timeout(TIMEOUT, writer.shutdown()).await??)
        };
        tokio::select! {
            put = async { tokio::try_join!(archive.put(&self.id, migration_id, reader), pack) } => put?,
            () = is_wanted => bail!(Refusal::Conflict("the sandbox was asked for while it was being archived".into())),
        };
        self.record.lock().await.encrypted = Some(migration_id.clone());
        self.pledge(migration_id).await
    }

    /// Does nothing unless the sandbox's files are in the archive. They stay there until control has forgotten them.
    pub(super) async fn unstow(&self) -> Result<()> {
        let Some(archive_record) = self.record.lock().await.in_archive().cloned() else { return Ok(()) };
        self.fetch(&archive_record).await.context("cannot use the sandbox's file in the archive")?;
        let mut record = self.record.lock().await;
        (record.unstowed, record.booted) = (Some(archive_record.migration_id), true);
        record.save(&self.folder).await.inspect_err(|_| record.unstowed = None)
    }

    async fn fetch(&self, archive_record: &ArchiveRecord) -> Result<()> {
        // Visitors read a refusal, and only the owner a failure.
        let archive = self.site.archive().map_err(|refusal| Refusal::Failed(refusal.to_string()))?;
        let mut parcel = archive.get(&self.id, &archive_record.migration_id).await?;
        // Control says whether it is encrypted. If the file did, whoever can write it could opt out.
        if archive_record.is_encrypted {
            let key = self.archive_key(&archive_record.migration_id).await?;
            parcel = Box::pin(timeout(TIMEOUT, decrypt(&key, parcel)).await??);
        }
        let (_, last) = self.unpack(&mut Unpacker(&mut parcel)).await?;
        let is_over = timeout(TIMEOUT, parcel.read(&mut [0])).await?? == 0;
        ensure!(matches!(last, Item::End) && is_over, "it is damaged");
        Ok(())
    }

    async fn archive_key(&self, migration_id: &MigrationId) -> Result<ArchiveKey> {
        let key = self.record.lock().await.definition.archive_keys.get(migration_id).cloned();
        key.context("control has sent no key for the archive; upgrade control to this host's version")
    }
}
