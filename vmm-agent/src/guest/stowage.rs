//! Puts a hibernated sandbox in the archive, and takes it out again.

use anyhow::{Result, bail, ensure};
use porthole_config::life::State;
use porthole_wire::host::Refusal;
use porthole_wire::transit::Ticket;

use super::Guest;
use crate::parcel::{Item, Packer, Unpacker};

const BUFFER_BYTES: usize = 1 << 20;

impl Guest {
    pub(super) async fn stow(&self, ticket: &Ticket) -> Result<()> {
        let (archive, state) = (self.site.archive()?, self.record.lock().await.status.state);
        ensure!(
            state == State::Hibernated,
            Refusal::Conflict(format!("a {state} sandbox cannot be archived"))
        );
        let is_wanted = self.is_wanted.notified();
        self.unstow().await?;
        let (mut writer, reader) = tokio::io::duplex(BUFFER_BYTES);
        let pack = async move {
            let packer = &mut Packer(&mut writer);
            self.pack(packer).await?;
            packer.add(Item::End, &[]).await
        };
        tokio::select! {
            put = async { tokio::try_join!(archive.put(&self.id, ticket, reader), pack) } => put?,
            () = is_wanted => bail!(Refusal::Conflict("the sandbox was asked for while it was being archived".into())),
        };
        self.pledge(ticket).await
    }

    /// Does nothing unless the sandbox's files are in the archive. They stay there until control has forgotten them.
    pub(super) async fn unstow(&self) -> Result<()> {
        let Some(ticket) = self.record.lock().await.in_archive().cloned() else { return Ok(()) };
        // Visitors read a refusal, and only the owner a failure.
        let archive = self.site.archive().map_err(|refusal| Refusal::Failed(refusal.to_string()))?;
        let mut parcel = archive.get(&self.id, &ticket).await?;
        let (_, last) = self.unpack(&mut Unpacker(&mut parcel)).await?;
        ensure!(matches!(last, Item::End), "what the archive has of the sandbox is damaged");
        let mut record = self.record.lock().await;
        (record.unstowed, record.booted) = (Some(ticket.clone()), true);
        record.save(&self.folder).await.inspect_err(|_| record.unstowed = None)
    }
}
