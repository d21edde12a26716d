//! The steps that every kind of migration shares: writing or reading the transfer archive, and preparing.

use porthole_wire::migration::MigrationId;

use crate::drivers::transfer_archive::{ArchiveReader, ArchiveWriter, Header, Item};
use crate::drivers::vm::files;
use crate::error::{Result, bail};
use crate::record::Record;
use crate::resources::storage;
use crate::sandbox::Sandbox;

pub(super) async fn write_header(sandbox: &Sandbox, writer: &mut ArchiveWriter<'_>) -> Result<()> {
    let last_use = sandbox.last_use().await;
    let Record { status, leases, listening, .. } = sandbox.record.lock().await.clone();
    let (_, bytes) = files::portable(&sandbox.guest.folder);
    writer.add(Item::Header(Header { status, leases, listening, last_use, bytes }), &[]).await
}

pub(super) async fn write_header_and_files(sandbox: &Sandbox, writer: &mut ArchiveWriter<'_>) -> Result<()> {
    write_header(sandbox, writer).await?;
    writer.add_files(&sandbox.guest.folder, files::portable(&sandbox.guest.folder).0).await
}

/// Stores the files in the sandbox's folder. Returns the header, and the first item after the files.
pub(super) async fn read_header_and_files(
    sandbox: &Sandbox,
    reader: &mut ArchiveReader<'_>,
) -> Result<(Header, Item)> {
    let guest = &sandbox.guest;
    // Save the record first, so that a crash cannot leave files that belong to no sandbox.
    sandbox.set_booted(false).await?;
    let (Item::Header(header), _) = reader.next(guest).await? else {
        bail!("the transfer archive has no header")
    };
    guest.reserve_disk(header.bytes)?;
    let (next, _) = reader.next(guest).await?;
    sandbox.update_record(|record| record.listening = header.listening.clone()).await;
    storage::sync(&guest.folder).await.map(|()| (header, next))
}

/// Saves the prepare record, which binds this host to control's decision.
pub(super) async fn prepare(sandbox: &Sandbox, migration_id: &MigrationId) -> Result<()> {
    let mut record = sandbox.record.lock().await;
    record.prepared = Some(migration_id.clone());
    // Undo on failure, or a later save would mark a guest as prepared that has resumed here.
    record.save(&sandbox.guest.folder).await.inspect_err(|_| record.prepared = None)
}
