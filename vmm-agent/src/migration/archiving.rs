//! Migration to and from the archive: uploads a hibernated sandbox, and fetches it back.

use porthole_config::lifecycle::State;
use porthole_wire::host::Refusal;
use porthole_wire::migration::{ArchiveKey, ArchiveRecord, MigrationId};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::transfer;
use crate::archive::object_name;
use crate::drivers::transfer_archive::{ArchiveReader, ArchiveWriter, Item, TIMEOUT};
use crate::error::{Context, Result, ensure};
use crate::sandbox::Sandbox;

/// Encrypts and uploads the sandbox, and then prepares. Any command for the sandbox cancels the upload.
pub(super) async fn upload(sandbox: &Sandbox, migration_id: &MigrationId) -> Result<()> {
    let (archive, state) = (sandbox.host.archive()?, sandbox.record.lock().await.status.state);
    if state != State::Hibernated {
        return Err(Refusal::Conflict(format!("a {state} sandbox cannot be archived")).into());
    }
    let (cancelled, key) = (sandbox.command_received.notified(), archive_key(sandbox, migration_id).await?);
    fetch_if_archived(sandbox).await?;
    let write = |mut output| async move {
        let writer = &mut ArchiveWriter(&mut output);
        transfer::write_header_and_files(sandbox, writer).await?;
        writer.add(Item::End, &[]).await.map(|()| output)
    };
    let name = object_name(&sandbox.guest.id, migration_id);
    let conflict = || Refusal::Conflict("the sandbox was asked for while it was being archived".into());
    tokio::select! {
        put = archive.put_encrypted(&name, &key, write) => put?,
        () = cancelled => return Err(conflict().into()),
    };
    sandbox.record.lock().await.encrypted = Some(migration_id.clone());
    transfer::prepare(sandbox, migration_id).await
}

/// Downloads the sandbox's files if they are in the archive. The archived copy is deleted later, when control
/// removes the archive record from the definition.
pub(crate) async fn fetch_if_archived(sandbox: &Sandbox) -> Result<()> {
    let Some(archive_record) = sandbox.record.lock().await.unfetched_archive().cloned() else {
        return Ok(());
    };
    fetch(sandbox, &archive_record).await.context("cannot use the sandbox's file in the archive")?;
    let mut record = sandbox.record.lock().await;
    (record.fetched, record.booted) = (Some(archive_record.migration_id), true);
    record.save(&sandbox.guest.folder).await.inspect_err(|_| record.fetched = None)
}

async fn fetch(sandbox: &Sandbox, archive_record: &ArchiveRecord) -> Result<()> {
    // A visitor would see the text of a `Conflict`, whereas only the sandbox's owner sees that of a `Failed`.
    let archive = sandbox.host.archive().map_err(|refusal| Refusal::Failed(refusal.to_string()))?;
    let name = object_name(&sandbox.guest.id, &archive_record.migration_id);
    // Control says whether the file is encrypted. If the file said so, a forger could skip authentication.
    let mut input = match archive_record.is_encrypted {
        true => {
            archive.get_decrypted(&name, &archive_key(sandbox, &archive_record.migration_id).await?).await?
        }
        false => archive.get(&name).await?,
    };
    let (_, last) = transfer::read_header_and_files(sandbox, &mut ArchiveReader(&mut input)).await?;
    let is_at_end = timeout(TIMEOUT, input.read(&mut [0])).await?? == 0;
    ensure!(matches!(last, Item::End) && is_at_end, "it is damaged");
    Ok(())
}

async fn archive_key(sandbox: &Sandbox, migration_id: &MigrationId) -> Result<ArchiveKey> {
    let key = sandbox.record.lock().await.definition.archive_keys.get(migration_id).cloned();
    key.context("control has sent no key for the archive; upgrade control to this host's version")
}
