//! A sandbox's things on this machine (folder, slot, cgroup, processes), and the actions that change them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use porthole_config::SandboxId;
use porthole_config::sandbox::{State, Status};
use porthole_guest::{Program, Reply, Request};
use porthole_netd::Slot;
use porthole_wire::watch::Definition;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};

use crate::cgroup::Cgroup;
use crate::drivers::{self, Launch};
use crate::lifecycle::Action;
use crate::record::Record;
use crate::site::Site;

const BOOT_TIMEOUT: Duration = Duration::from_secs(90);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// A VM that is not up yet swallows the SYN, and the kernel would wait a second to send another.
const KNOCK_TIMEOUT: Duration = Duration::from_millis(100);
const KNOCK_PAUSE: Duration = Duration::from_millis(2);

pub(crate) struct Guest {
    pub(crate) id: SandboxId,
    pub(crate) uid: u32,
    pub(crate) site: Arc<Site>,
    pub(crate) cgroup: Cgroup,
    pub(crate) folder: PathBuf,
    /// Also held while the slot is made or changed, so that its firewall never misses a change.
    record: Mutex<Record>,
    slot: watch::Sender<Option<Arc<Slot>>>,
}

impl Guest {
    pub(crate) fn new(site: &Arc<Site>, record: Record) -> Self {
        let id = record.definition.id.clone();
        Self {
            uid: record.uid,
            site: Arc::clone(site),
            cgroup: Cgroup::of(&site.cgroups, &id),
            folder: site.folder_of(&id),
            record: Mutex::new(record),
            slot: watch::Sender::new(None),
            id,
        }
    }

    /// Takes over what an earlier host process left running, and clears away what it left half made.
    pub(crate) async fn adopt(&self) -> Result<Status> {
        let record = self.record.lock().await.clone();
        let status = |state| Status { state, wakes: record.wakes, failure: record.failure.clone() };
        if record.booted && self.cgroup.is_populated() {
            match Slot::adopt(&self.slot_path(), &record.definition.openings).await? {
                Some(slot) => {
                    self.announce(slot).await;
                    // Taken for paused when in doubt: resuming what runs is harmless.
                    let is_paused =
                        drivers::is_paused(record.definition.spec.driver, self).await.unwrap_or(true);
                    return Ok(status(if is_paused { State::Paused } else { State::Running }));
                }
                None => tracing::warn!(sandbox = %self.id, "stopping a sandbox that has lost its slot"),
            }
        }
        self.clear().await?;
        Ok(status(if record.failure.is_some() { State::Failed } else { State::Stopped }))
    }

    pub(crate) fn slot(&self) -> Option<Arc<Slot>> {
        self.slot.borrow().clone()
    }

    pub(crate) async fn is_quarantined(&self) -> bool {
        self.record.lock().await.definition.is_quarantined
    }

    /// Puts a changed definition in force. The command and its variables change at the next start.
    pub(crate) async fn redefine(&self, definition: Definition) -> Result<()> {
        let mut record = self.record.lock().await;
        if record.definition == definition {
            return Ok(());
        }
        if let Some(slot) = self.slot().filter(|_| record.definition.openings != definition.openings) {
            slot.open(&definition.openings).await?;
        }
        record.definition = definition;
        self.save_or_warn(&record).await;
        Ok(())
    }

    pub(crate) async fn remember(&self, status: &Status) {
        let mut record = self.record.lock().await;
        if (record.wakes, &record.failure) != (status.wakes, &status.failure) {
            (record.wakes, record.failure) = (status.wakes, status.failure.clone());
            self.save_or_warn(&record).await;
        }
    }

    pub(crate) async fn perform(&self, action: Action) -> Result<()> {
        let driver = self.record.lock().await.definition.spec.driver;
        if matches!(action, Action::Pause | Action::Stop | Action::Delete) {
            self.site.audience.quiesce(&self.id).await;
        }
        match action {
            Action::Start => {
                self.clear().await?;
                let started = self.start().await;
                if started.is_err() {
                    self.clear().await?;
                }
                started
            }
            Action::Pause => drivers::pause(driver, self).await,
            Action::Resume => drivers::resume(driver, self).await,
            Action::Stop => {
                // A guest gets the chance to flush its disk, but no say.
                if self.cgroup.is_populated() && drivers::resume(driver, self).await.is_ok() {
                    let _ = timeout(SHUTDOWN_TIMEOUT, self.ask_to_shut_down()).await;
                }
                self.clear().await
            }
            Action::Delete => {
                self.clear().await?;
                match tokio::fs::remove_dir_all(&self.folder).await {
                    Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                        Err(error).context("cannot remove the sandbox's files")
                    }
                    _ => Ok(()),
                }
            }
        }
    }

    async fn start(&self) -> Result<()> {
        let (definition, slot) = {
            let mut record = self.record.lock().await;
            record.booted = false;
            record.save(&self.folder).await?;
            let slot = Slot::create(&self.slot_path(), &record.definition.openings).await?;
            (record.definition.clone(), self.announce(slot).await)
        };
        let launch = Launch { guest: self, definition: &definition, slot: &slot };
        let console = drivers::launch(launch).await?;

        tokio::select! {
            biased;
            _ = self.cgroup.emptied() => bail!("the sandbox ended while it was starting: {}", console.last_words().await),
            greeted = timeout(BOOT_TIMEOUT, self.greet_helper(&slot, definition)) => match greeted {
                Ok(greeted) => greeted?,
                Err(_) => bail!("the sandbox did not come up in {BOOT_TIMEOUT:?}: {}", console.last_words().await),
            },
        }
        let mut record = self.record.lock().await;
        record.booted = true;
        record.save(&self.folder).await
    }

    async fn greet_helper(&self, slot: &Slot, definition: Definition) -> Result<()> {
        let mut helper = knock(slot).await;
        let env = definition.spec.env.into_iter().map(|(name, value)| (name.to_string(), value)).collect();
        let start = Request::Start {
            hostname: definition.name.to_string(),
            trust: self.site.bundle()?,
            unix_millis: SystemTime::UNIX_EPOCH.elapsed()?.as_millis().try_into()?,
            program: Program { command: definition.spec.command, env },
        };
        match start.ask(&mut helper).await.context("the guest's helper did not answer")? {
            Reply::Failed(reason) => Err(anyhow!(reason)),
            _ => Ok(()),
        }
    }

    async fn ask_to_shut_down(&self) -> Result<Reply> {
        let mut helper = self.slot().context("no slot")?.connect(porthole_guest::PORT).await?;
        Ok(Request::Shutdown.ask(&mut helper).await?)
    }

    /// Hands a slot's sockets to the gateway.
    async fn announce(&self, slot: Slot) -> Arc<Slot> {
        let slot = Arc::new(slot);
        self.slot.send_replace(Some(Arc::clone(&slot)));
        self.site.audience.update_gateway(self).await;
        slot
    }

    /// Leaves only files. It is safe to repeat.
    async fn clear(&self) -> Result<()> {
        self.cgroup.destroy().await?;
        if self.slot.send_replace(None).is_some() {
            self.site.audience.update_gateway(self).await;
            self.site.audience.guest_has_ended(&self.id).await;
        }
        Ok(Slot::remove(&self.slot_path())?)
    }

    /// For changes that control repeats whenever it reconnects: a full disk must not hold them up.
    async fn save_or_warn(&self, record: &Record) {
        if let Err(error) = record.save(&self.folder).await {
            tracing::warn!(sandbox = %self.id, "{error:#}");
        }
    }

    fn slot_path(&self) -> PathBuf {
        self.folder.join("netns")
    }
}

async fn knock(slot: &Slot) -> TcpStream {
    loop {
        match timeout(KNOCK_TIMEOUT, slot.connect(porthole_guest::PORT)).await {
            Ok(Ok(helper)) => return helper,
            _ => sleep(KNOCK_PAUSE).await,
        }
    }
}
