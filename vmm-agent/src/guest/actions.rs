//! Carries out what the state machine decides. An action that fails undoes itself.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use porthole_config::sandbox::Driver;
use porthole_netd::Slot;
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;
use tokio::time::timeout;

use super::Guest;
use crate::drivers::{self, Launch, Launched};
use crate::helper;
use crate::lifecycle::Action;
use crate::site::remove_folder;

const BOOT_TIMEOUT: Duration = Duration::from_secs(90);

impl Guest {
    pub(crate) async fn perform(&self, action: Action) -> Result<()> {
        let definition = self.definition().await;
        let driver = definition.spec.driver;
        if matches!(
            action,
            Action::Quiesce | Action::Pause | Action::Hibernate | Action::Stop | Action::Delete
        ) {
            self.site.audience.quiesce(&self.id).await;
        }
        match action {
            Action::Start => {
                self.clear().await?;
                let started = self.start(&definition).await;
                if started.is_err() {
                    self.clear().await?;
                }
                started
            }
            Action::Quiesce => Ok(()),
            Action::Pause => {
                self.note_ports().await;
                drivers::pause(driver, self).await
            }
            Action::Resume => self.resume(driver).await,
            Action::Hibernate => self.hibernate(driver).await,
            Action::Restore => self.restore(&definition).await,
            Action::Snapshot(id) => {
                drivers::snapshot(driver, self, &id).await?;
                // Its clock has stood still meanwhile.
                if drivers::is_paused(driver, self).await? { Ok(()) } else { self.resume(driver).await }
            }
            Action::Stop => self.stop(&definition).await,
            Action::Delete => {
                self.clear().await?;
                remove_folder(&self.folder).await.context("cannot remove the sandbox's files")
            }
        }
    }

    async fn start(&self, definition: &Definition) -> Result<()> {
        *self.promise.lock().await = Some(self.site.memory.admit(drivers::memory_to_start(definition))?);
        self.set_booted(false).await?;
        let slot = self.wire().await?;
        match drivers::launch(Launch { guest: self, definition, slot: &slot }).await? {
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

    async fn resume(&self, driver: Driver) -> Result<()> {
        drivers::resume(driver, self).await?;
        if let Some(slot) = self.slot().filter(|_| drivers::has_own_clock(driver)) {
            helper::set_clock(&slot).await;
        }
        Ok(())
    }

    async fn hibernate(&self, driver: Driver) -> Result<()> {
        if !drivers::is_paused(driver, self).await? {
            self.note_ports().await;
        }
        drivers::hibernate(driver, self).await?;
        *self.promise.lock().await = None;
        // What has been saved stands, whether or not its VMM goes quietly.
        if drivers::has_saved_memory(self)
            && let Err(error) = self.end_processes().await
        {
            tracing::warn!(sandbox = %self.id, "{error:#}");
        }
        Ok(())
    }

    /// The slot, and so the guest's connections, have been kept unless the machine has restarted.
    async fn restore(&self, definition: &Definition) -> Result<()> {
        let (driver, kept) = (definition.spec.driver, self.slot());
        let promise = self.site.memory.admit(drivers::memory_held(self, definition))?;
        if drivers::has_saved_memory(self) {
            let slot = match &kept {
                Some(slot) => slot.clone(),
                None => self.wire().await?,
            };
            if let Err(error) = self.load(definition, &slot).await {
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

    async fn load(&self, definition: &Definition, slot: &Slot) -> Result<()> {
        self.end_processes().await?;
        drivers::load_saved_memory(Launch { guest: self, definition, slot }).await
    }

    async fn stop(&self, definition: &Definition) -> Result<()> {
        // Saved memory may hold writes that have yet to reach the disk.
        if drivers::has_saved_memory(self) {
            match self.restore(definition).await {
                Err(error) if matches!(error.downcast_ref(), Some(Refusal::NoRoom(_))) => return Err(error),
                _ => drivers::discard_saved_memory(self)?,
            }
        }
        if let Some(slot) = self.slot().filter(|_| self.cgroup.is_populated())
            && drivers::resume(definition.spec.driver, self).await.is_ok()
        {
            helper::shut_down(&slot).await;
        }
        self.amend(|record| record.listening.clear()).await;
        self.clear().await
    }

    async fn note_ports(&self) {
        let ports = self.listening_ports(true).await;
        self.amend(|record| record.listening = ports).await;
    }

    async fn set_booted(&self, booted: bool) -> Result<()> {
        let mut record = self.record.lock().await;
        record.booted = booted;
        record.save(&self.folder).await
    }
}
