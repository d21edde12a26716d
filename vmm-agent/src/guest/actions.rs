//! Carries out what the state machine decides. An action that fails undoes itself.

use std::time::Duration;

use anyhow::{Result, bail};
use porthole_netd::Slot;
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;
use tokio::time::timeout;

use super::Guest;
use crate::drivers::{Driver, Launch, Launched, Unloadable};
use crate::helper;
use crate::lifecycle::Action;
use crate::storage::remove_folder;

const BOOT_TIMEOUT: Duration = Duration::from_secs(90);

impl Guest {
    pub(crate) async fn perform(&self, action: Action) -> Result<()> {
        let definition = self.definition().await;
        match &action {
            Action::Travel(ticket, before) => {
                return self.travel(ticket.clone(), before.clone(), &definition).await;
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
            Action::Snapshot(id) => {
                let taken = driver.snapshot(self, &id).await;
                self.serves_while_copied.send_replace(false);
                if self.site.is_deleted(&id) {
                    remove_folder(&self.site.folder_of_snapshot(&id)).await?;
                }
                taken?;
                // Its clock has stood still meanwhile.
                if driver.is_paused(self).await? { Ok(()) } else { self.resume(driver).await }
            }
            Action::Stop => self.stop(driver, &definition).await,
            Action::Delete => self.erase().await,
        }
    }

    async fn start(&self, driver: Driver, definition: &Definition) -> Result<()> {
        *self.promise.lock().await = Some(self.site.memory.admit(definition.spec.memory_to_start())?);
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
            Launched::FromSnapshot => helper::renew(&slot, definition).await?,
        }
        self.set_booted(true).await
    }

    pub(super) async fn resume(&self, driver: Driver) -> Result<()> {
        driver.resume(self).await?;
        if let Some(slot) = self.slot().filter(|_| driver.is_vm()) {
            helper::set_clock(&slot, self.waiting_helper.lock().await.take()).await;
        }
        Ok(())
    }

    pub(super) async fn hibernate(&self, driver: Driver) -> Result<()> {
        if !driver.is_paused(self).await? {
            self.note_ports().await;
        }
        driver.hibernate(self).await?;
        *self.promise.lock().await = None;
        // What has been saved stands, whether or not its VMM goes quietly.
        if driver.has_saved_memory(self)
            && let Err(error) = self.end_processes().await
        {
            tracing::warn!(sandbox = %self.id, "{error:#}");
        }
        Ok(())
    }

    /// The slot, and so the guest's connections, have been kept unless the machine has restarted.
    pub(super) async fn restore(&self, driver: Driver, definition: &Definition) -> Result<()> {
        let kept = self.slot();
        // One that has arrived from another host has its memory set aside.
        self.promise.lock().await.take();
        let promise = self.site.memory.admit(driver.memory_held(self, definition))?;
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
        if let Err(error) = self.resume(driver).await {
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
        // Saved memory may hold writes that have yet to reach the disk.
        if driver.has_saved_memory(self) {
            match self.restore(driver, definition).await {
                Err(error) if error.is::<Unloadable>() => driver.discard_saved_memory(self)?,
                restored => restored?,
            }
        }
        if let Some(slot) = self.slot().filter(|_| self.cgroup.is_populated())
            && driver.resume(self).await.is_ok()
        {
            helper::shut_down(&slot).await;
        }
        self.amend(|record| record.listening.clear()).await;
        self.clear().await
    }

    pub(super) async fn set_booted(&self, booted: bool) -> Result<()> {
        let mut record = self.record.lock().await;
        record.booted = booted;
        record.save(&self.folder).await
    }
}
