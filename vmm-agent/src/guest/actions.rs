//! Carries out what the state machine decides. An action that fails undoes itself.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use porthole_config::SnapshotId;
use porthole_config::lifecycle::Limits;
use porthole_netd::Slot;
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;
use tokio::time::timeout;

use super::Guest;
use crate::drivers::{Driver, Launch, Launched, Unloadable};
use crate::helper::{self, Frozen};
use crate::lifecycle::Action;
use crate::memory::Promise;
use crate::storage::remove_folder;

const BOOT_TIMEOUT: Duration = Duration::from_secs(90);

impl Guest {
    pub(crate) async fn perform(&self, action: Action) -> Result<()> {
        let definition = self.definition().await;
        match &action {
            Action::Travel(migration_id, before) => {
                return self.travel(migration_id.clone(), before.clone(), &definition).await;
            }
            Action::Start | Action::Restore | Action::Stop => self.unstow().await?,
            _ => {}
        }
        if matches!(
            action,
            Action::Quiesce | Action::Pause | Action::Hibernate | Action::Stop | Action::Delete
        ) {
            self.site.audience.quiesce(&self.id).await;
        }
        let Some(driver) = Driver::of(&definition) else {
            return self.perform_by_hook(action, &definition).await;
        };
        match action {
            Action::Start => {
                self.clear().await?;
                let started = self.start(driver, &definition).await;
                if started.is_err() {
                    self.clear().await?;
                }
                started
            }
            Action::Quiesce | Action::Travel(..) => Ok(()),
            Action::Follow(_) => {
                Err(Refusal::Conflict("only an external sandbox's state can be reported".into()).into())
            }
            Action::Pause => {
                self.note_ports().await;
                driver.pause(self).await
            }
            Action::Resume => self.resume(driver).await,
            Action::Hibernate => self.hibernate(driver).await,
            Action::Restore => self.restore(driver, &definition).await,
            Action::Snapshot(id) => self.snapshot(driver, &id).await,
            Action::Stop => self.stop(driver, &definition).await,
            Action::Delete => self.erase().await,
        }
    }

    async fn start(&self, driver: Driver, definition: &Definition) -> Result<()> {
        *self.promise.lock().await = Some(self.admit(definition.spec.memory_to_start())?);
        // It would not fit the disk once that has moved on.
        driver.discard_saved_memory(self)?;
        self.set_booted(false).await?;
        let slot = self.wire().await?;
        match driver.launch(Launch { guest: self, definition, slot: &slot }).await? {
            Launched::Booting(console) => tokio::select! {
                biased;
                _ = self.cgroup.emptied() => bail!("the sandbox ended while it was starting: {}", console.last_words().await),
                started = timeout(BOOT_TIMEOUT, helper::start(&slot, definition, self.site.bundle()?)) => match started {
                    Ok(started) => started?,
                    Err(_) => bail!("the sandbox did not come up in {BOOT_TIMEOUT:?}: {}", console.last_words().await),
                },
            },
            Launched::FromSnapshot => helper::renew_copy(&slot, definition).await?,
        }
        self.set_booted(true).await
    }

    pub(super) async fn resume(&self, driver: Driver) -> Result<()> {
        self.resume_within(driver, helper::CLOCK_TIMEOUT).await
    }

    /// `limit` is for a VM's helper to set the clock, which also thaws the programs.
    async fn resume_within(&self, driver: Driver, limit: Duration) -> Result<()> {
        driver.resume(self).await?;
        if let Some(slot) = self.slot().filter(|_| driver.is_vm()) {
            helper::set_clock(&slot, self.waiting_helper.lock().await.take(), limit).await;
        }
        Ok(())
    }

    pub(super) async fn hibernate(&self, driver: Driver) -> Result<()> {
        let is_paused = driver.is_paused(self).await?;
        if !is_paused {
            self.note_ports().await;
        }
        // The saved memory may not load again, so the disk must hold every write without it.
        if driver.is_vm() {
            let flush = self.freeze_programs(true);
            let flushed = if is_paused { self.run_during(driver, flush).await? } else { flush.await };
            match flushed {
                Ok(frozen) => self.thaw_at_resume(frozen).await,
                Err(error) => {
                    tracing::warn!(sandbox = %self.id, "the VM's disk may not be flushed: {error:#}")
                }
            }
        }
        if let Err(error) = driver.hibernate(self).await {
            if !is_paused {
                let _ = self.resume(driver).await;
            }
            return Err(error);
        }
        *self.promise.lock().await = None;
        // What has been saved stands, whether or not its VMM goes quietly.
        if driver.has_saved_memory(self)
            && let Err(error) = self.end_processes().await
        {
            tracing::warn!(sandbox = %self.id, "{error:#}");
        }
        Ok(())
    }

    /// The programs are frozen in the snapshot, so that none runs in a copy before its kernel is reseeded.
    async fn snapshot(&self, driver: Driver, id: &SnapshotId) -> Result<()> {
        let freeze = async { self.freeze_programs(false).await.context("cannot copy the VM") };
        let is_paused = driver.is_paused(self).await?;
        let taken = if is_paused {
            self.thaw_at_resume(self.run_during(driver, freeze).await??).await;
            driver.snapshot(self, id, async { Ok(Frozen(None)) }).await
        } else {
            driver.snapshot(self, id, freeze).await
        };
        self.serves_while_copied.send_replace(false);
        let resumed = if is_paused { Ok(()) } else { self.resume(driver).await };
        if self.site.is_deleted(id) {
            remove_folder(&self.site.folder_of_snapshot(id)).await?;
        }
        taken.and(resumed)
    }

    /// For a VM that is running.
    async fn freeze_programs(&self, sync: bool) -> Result<Frozen> {
        helper::freeze(&*self.slot().context("the guest has ended")?, sync).await
    }

    async fn thaw_at_resume(&self, Frozen(helper): Frozen) {
        if helper.is_some() {
            *self.waiting_helper.lock().await = helper;
        }
    }

    /// Lets a paused VM run while its helper does `work`.
    async fn run_during<T>(&self, driver: Driver, work: impl Future<Output = T>) -> Result<T> {
        driver.resume(self).await?;
        let outcome = work.await;
        driver.pause(self).await.map(|()| outcome)
    }

    /// The slot, and so the guest's connections, have been kept unless the machine has restarted.
    pub(super) async fn restore(&self, driver: Driver, definition: &Definition) -> Result<()> {
        let kept = self.slot();
        // One that has arrived from another host has its memory set aside.
        self.promise.lock().await.take();
        let promise = self.admit(driver.memory_held(self, definition))?;
        if driver.has_saved_memory(self) {
            let slot = match &kept {
                Some(slot) => slot.clone(),
                None => self.wire().await?,
            };
            if let Err(error) = self.load(driver, definition, &slot).await {
                if kept.is_some() {
                    self.end_processes().await?
                } else {
                    self.clear().await?
                }
                return Err(error);
            }
        }
        *self.promise.lock().await = Some(promise);
        // There is no way back to the saved memory: a guest that will not go on is found to have vanished.
        if let Err(error) = self.resume_within(driver, helper::RENEWAL_TIMEOUT).await {
            tracing::warn!(sandbox = %self.id, "{error:#}");
            return self.end_processes().await;
        }
        if let (None, Some(slot)) = (kept, self.slot()) {
            let _ = helper::renew(&slot, definition).await;
        }
        Ok(())
    }

    async fn load(&self, driver: Driver, definition: &Definition, slot: &Slot) -> Result<()> {
        self.end_processes().await?;
        driver.load_saved_memory(Launch { guest: self, definition, slot }).await
    }

    async fn stop(&self, driver: Driver, definition: &Definition) -> Result<()> {
        // Its programs may hold data that they write only when they are told to end.
        if driver.has_saved_memory(self) {
            match self.restore(driver, definition).await {
                Err(error) if error.is::<Unloadable>() => driver.discard_saved_memory(self)?,
                restored => restored?,
            }
        }
        if let Some(slot) = self.slot().filter(|_| self.cgroup.is_populated())
            && driver.resume(self).await.is_ok()
            && let Err(error) = helper::shut_down(&slot, definition).await
        {
            // A guest gets the chance to flush its disk, but no say.
            tracing::warn!(sandbox = %self.id, "the sandbox's disk may not be flushed: {error:#}");
        }
        self.amend(|record| record.listening.clear()).await;
        self.clear().await
    }

    fn admit(&self, bytes: u64) -> Result<Promise, Refusal> {
        self.site.memory.admit(bytes).map(|promise| self.site.memory.meter(promise, &self.cgroup))
    }

    /// For a sandbox that is starting. They are saved once it has.
    pub(crate) async fn note_limits(&self, limits: Limits) {
        self.record.lock().await.status.limits = Some(limits);
    }

    pub(super) async fn set_booted(&self, booted: bool) -> Result<()> {
        let mut record = self.record.lock().await;
        record.booted = booted;
        record.save(&self.folder).await
    }
}
