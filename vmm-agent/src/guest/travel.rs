//! A sandbox's transit, at either end. The rules are those of [`porthole_wire::migration`].

use anyhow::{Context, Result, bail, ensure};
use porthole_cluster::HostClients;
use porthole_config::Name;
use porthole_config::lifecycle::{State, Status};
use porthole_wire::host::{Refusal, Request};
use porthole_wire::migration::{Migration, MigrationId, MigrationSide};
use porthole_wire::watch::{Definition, Report};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::Guest;
use crate::drivers::{Driver, Launch, files, migration};
use crate::owner::refusal;
use crate::parcel::{Item, Label, Packer, Unpacker};
use crate::{helper, storage};

/// What control has last said of where a sandbox is to be.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Fate {
    Here,
    Undecided(MigrationId),
    /// Elsewhere, or nowhere.
    Gone,
}

impl Fate {
    pub(super) fn by(definition: &Definition) -> Self {
        definition
            .migration
            .as_ref()
            .map_or(Self::Here, |migration| Self::Undecided(migration.migration_id.clone()))
    }
}

impl Guest {
    /// Fails only if the sandbox is not here afterwards. Otherwise the record has its status.
    pub(super) async fn travel(
        &self,
        migration_id: MigrationId,
        before: Status,
        definition: &Definition,
    ) -> Result<()> {
        let is_pledged = self.record.lock().await.pledge.as_ref() == Some(&migration_id);
        if !is_pledged {
            self.amend(|record| record.status = before).await;
        }
        let migration =
            definition.migration.as_ref().filter(|migration| migration.migration_id == migration_id);
        let Some(side) = migration.map(|migration| &migration.side) else { return Ok(()) };

        let mut fate = self.fate.subscribe();
        tokio::select! {
            biased;
            _ = fate.wait_for(|fate| *fate != Fate::Undecided(migration_id.clone())) => {}
            () = self.do_its_part(side, &migration_id, is_pledged, definition) => {}
        }
        self.serves_while_copied.send_replace(false);
        self.site.dock.send_modify(|dock| _ = dock.remove(&migration_id));
        if *self.fate.borrow() == Fate::Gone {
            self.erase().await?;
            bail!(Refusal::NoSandbox);
        }
        if let Err(error) = self.go_on(definition, *side == MigrationSide::Arrival).await {
            let is_saved = Driver::of(definition).is_some_and(|driver| driver.has_saved_memory(self));
            // A VMM that is still there has the only copy of the memory, and the next wake tries again.
            let state = if !is_saved && self.cgroup.is_populated() {
                State::Paused
            } else {
                let _ = self.clear().await;
                if is_saved { State::Hibernated } else { State::Failed }
            };
            let failure = Some(format!("{error:#}"));
            self.amend(|record| record.status = Status { state, failure, ..record.status }).await;
        }
        if *side == MigrationSide::ToArchive && self.site.archive().is_ok() {
            self.site.drop_from_archive(&self.id, &migration_id).await;
        }
        Ok(())
    }

    pub(crate) async fn is_expected_by(&self, migration_id: &MigrationId) -> bool {
        let record = self.record.lock().await;
        record.definition.migration
            == Some(Migration { migration_id: migration_id.clone(), side: MigrationSide::Arrival })
            && !record.is_pledged()
    }

    /// A source that has not pledged can still give its transit up.
    pub(crate) async fn awaits_decision(&self) -> bool {
        let record = self.record.lock().await;
        record.is_pledged()
            || record
                .definition
                .migration
                .as_ref()
                .is_some_and(|migration| migration.side == MigrationSide::Arrival)
    }

    /// Since its pledge, this machine may have restarted, or the VMM may have ended.
    pub(crate) async fn vouch(&self, migration_id: &MigrationId) -> Result<(), Refusal> {
        let record = self.record.lock().await;
        let has_memory = |driver: Driver| self.cgroup.is_populated() || driver.has_saved_memory(self);
        let is_whole = record.pledge.as_ref() == Some(migration_id)
            && (!is_in_memory(record.status.state) || Driver::of(&record.definition).is_none_or(has_memory));
        is_whole
            .then_some(())
            .ok_or_else(|| Refusal::Failed(format!("`{}` has lost its copy", self.site.name())))
    }

    /// Returns only where a source has failed before its pledge, and so needs no decision.
    async fn do_its_part(
        &self,
        side: &MigrationSide,
        migration_id: &MigrationId,
        is_pledged: bool,
        definition: &Definition,
    ) {
        // Kept open after a failure, so that control hears the reason from here, and not the echo from the source.
        let mut source = None;
        let outcome = match side {
            _ if is_pledged => Ok(()),
            MigrationSide::ToHost(host) => self.leave_for(host, migration_id, definition).await,
            MigrationSide::ToArchive => self.stow(migration_id).await,
            MigrationSide::Arrival => {
                self.arrive(source.insert(self.site.delivery(migration_id).await), migration_id, definition)
                    .await
            }
        };
        let (id, migration_id) = (self.id.clone(), migration_id.clone());
        let is_free = outcome.is_err() && *side != MigrationSide::Arrival;
        let word = match outcome {
            Ok(()) if *side == MigrationSide::Arrival => None,
            Ok(()) => {
                let is_encrypted = self.record.lock().await.encrypted.as_ref() == Some(&migration_id);
                Some(Report::MigrationPrepared {
                    id,
                    migration_id,
                    last_use: self.last_use().await,
                    is_encrypted,
                })
            }
            Err(error) => Some(Report::MigrationFailed { id, migration_id, reason: refusal(error) }),
        };
        self.word.send_replace(word.clone());
        if let Some(word) = word {
            self.site.audience.report(word).await;
        }
        if !is_free {
            std::future::pending::<()>().await;
        }
    }

    async fn leave_for(
        &self,
        host: &Name,
        migration_id: &MigrationId,
        definition: &Definition,
    ) -> Result<()> {
        self.unstow().await?;
        let hosts = HostClients::new(
            Some(self.site.membership.clone().context("this host is in no cluster")?),
            |_, _| {},
        );
        let dialled = hosts.link(host).dial(&self.id, Request::Deliver(migration_id.clone())).await;
        let mut destination =
            dialled.map_err(|refusal| Refusal::Failed(format!("cannot reach {host}: {refusal}")))?;

        let (driver, state) = (Driver::of(definition), self.record.lock().await.status.state);
        let is_alive = is_in_memory(state);
        let hold_requests = async {
            self.serves_while_copied.send_replace(false);
            self.site.audience.quiesce_for_parting(&self.id).await;
        };
        let packer = &mut Packer(&mut destination);
        match driver {
            Some(Driver::Qemu) if is_alive => {
                self.pack_label(packer).await?;
                migration::send(self, packer, hold_requests).await?;
            }
            _ => {
                hold_requests.await;
                if let Some(driver) = driver.filter(|driver| is_alive && !driver.has_saved_memory(self)) {
                    self.hibernate(driver).await?;
                }
                self.pack(packer).await?;
            }
        }
        packer.add(Item::End, &[]).await?;
        destination.read_u8().await.with_context(|| format!("{host} has not taken the sandbox"))?;
        if self.is_external {
            // Nothing here can stop the platform's guest, but it can be cut off.
            self.clear().await?;
        }
        self.pledge(migration_id).await
    }

    async fn arrive(
        &self,
        source: &mut UnixStream,
        migration_id: &MigrationId,
        definition: &Definition,
    ) -> Result<()> {
        let unpacker = &mut Unpacker(source);
        let (label, next) = self.unpack(unpacker).await?;
        let driver = Driver::of(definition);
        if let Some(driver) = driver {
            driver.require_vmm(self)?;
            if is_in_memory(label.status.state) {
                *self.promise.lock().await =
                    Some(self.site.memory.admit(driver.memory_held(self, definition))?);
            }
        }
        match (driver, next) {
            (Some(Driver::Qemu), Item::Live) => {
                migration::receive(Launch { guest: self, definition, slot: &*self.wire().await? }, unpacker)
                    .await?;
            }
            (None, Item::End) if !matches!(label.status.state, State::Stopped | State::Failed) => {
                self.wire_for_platform(definition).await?
            }
            (_, next) => ensure!(matches!(next, Item::End), "the sandbox has come out of order"),
        }
        self.remember_use(label.last_use)?;
        self.amend(|record| {
            (record.status, record.leases, record.booted) = (label.status, label.leases, true)
        })
        .await;
        self.pledge(migration_id).await?;
        Ok(source.write_u8(0).await?)
    }

    /// Brings the guest into the state that the record has.
    async fn go_on(&self, definition: &Definition, has_arrived: bool) -> Result<()> {
        let state = self.record.lock().await.status.state;
        let Some(driver) = Driver::of(definition) else {
            return if matches!(state, State::Stopped | State::Failed) {
                Ok(())
            } else {
                self.wire_for_platform(definition).await
            };
        };
        if !is_in_memory(state) {
            return Ok(());
        }
        if driver.has_saved_memory(self) {
            self.restore(driver, definition).await?;
        } else if let Some(slot) = self.slot().filter(|_| has_arrived) {
            // The gateway then waits until it has been told of the sandbox, which is happening just now.
            self.site.audience.pass_sockets(self).await;
            driver.resume(self).await?;
            let _ = helper::renew(&slot, definition).await;
        } else {
            if matches!(driver, Driver::Qemu) {
                migration::call_off(self).await?;
            }
            self.resume(driver).await?;
        }
        if state == State::Paused { driver.pause(self).await } else { Ok(()) }
    }

    pub(super) async fn pledge(&self, migration_id: &MigrationId) -> Result<()> {
        let mut record = self.record.lock().await;
        record.pledge = Some(migration_id.clone());
        // Otherwise a later save would keep the pledge of a sandbox that has gone on here.
        record.save(&self.folder).await.inspect_err(|_| record.pledge = None)
    }

    /// All but the end.
    pub(super) async fn pack(&self, packer: &mut Packer<'_>) -> Result<()> {
        self.pack_label(packer).await?;
        packer.add_files(self, files::portable(&self.folder).0).await
    }

    async fn pack_label(&self, packer: &mut Packer<'_>) -> Result<()> {
        let (last_use, record) = (self.last_use().await, self.record.lock().await.clone());
        let (status, leases, listening) = (record.status, record.leases, record.listening);
        packer
            .add(
                Item::Label(Label {
                    status,
                    leases,
                    listening,
                    last_use,
                    bytes: files::portable(&self.folder).1,
                }),
                &[],
            )
            .await
    }

    /// As far as the first item after the files.
    pub(super) async fn unpack(&self, unpacker: &mut Unpacker<'_>) -> Result<(Label, Item)> {
        // The record comes first, so that a crash leaves nothing of which nobody knows.
        self.set_booted(false).await?;
        let (Item::Label(label), _) = unpacker.next(self).await? else {
            bail!("the sandbox has come without a label")
        };
        storage::reserve_space(self, label.bytes)?;
        let (next, _) = unpacker.next(self).await?;
        self.amend(|record| record.listening = label.listening.clone()).await;
        storage::sync(&self.folder).await.map(|()| (label, next))
    }
}

fn is_in_memory(state: State) -> bool {
    matches!(state, State::Running | State::Paused)
}
