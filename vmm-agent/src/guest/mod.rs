//! A sandbox's things on this machine: its folder, record, slot and cgroup.

mod actions;
mod archive_record;
mod external;
mod hook;
mod hook_program;
mod travel;

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use porthole_config::lifecycle::{Cause, State, Status};
use porthole_config::{Port, SandboxId};
use porthole_netd::Slot;
use porthole_runtime::drain;
use porthole_wire::watch::{Definition, Report};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, Notify, watch};

pub(crate) use self::travel::Fate;
use crate::cgroup::Cgroup;
use crate::drivers::{Driver, SharedMemory};
use crate::helper;
use crate::lifecycle::{Idleness, Rules};
use crate::memory::Promise;
use crate::record::Record;
use crate::site::Site;
use crate::storage::remove_folder;

/// Its time of change is that of the last use. That is far cheaper to keep up than the record.
const LAST_USE: &str = "last-use";
const PAUSE_BETWEEN_SAVES: Duration = Duration::from_millis(2);

pub(crate) struct Guest {
    pub(crate) id: SandboxId,
    pub(crate) uid: u32,
    /// Whether the platform runs it.
    pub(crate) is_external: bool,
    pub(crate) site: Arc<Site>,
    pub(crate) cgroup: Cgroup,
    pub(crate) folder: PathBuf,
    /// Also held while the slot is made or changed, so that its firewall never misses a change.
    record: Mutex<Record>,
    is_unsaved: AtomicBool,
    slot: watch::Sender<Option<Arc<Slot>>>,
    /// A connection that outlasts a sleep, so that the wake need not make one.
    waiting_helper: Mutex<Option<TcpStream>>,
    /// While it is in memory.
    promise: Mutex<Option<Promise>>,
    /// The memory of the snapshot that it runs on, which others made from that can then share.
    pub(crate) shared_memory: Mutex<Option<Arc<SharedMemory>>>,
    /// Whether a copy is being made for which it need not stop answering.
    pub(crate) serves_while_copied: watch::Sender<bool>,
    pub(crate) fate: watch::Sender<Fate>,
    /// What control has been told of its latest transit, and must be told again if it has been away.
    pub(crate) word: watch::Sender<Option<Report>>,
    /// Told when somebody has come to wait for it.
    pub(crate) is_wanted: Notify,
}

impl Guest {
    pub(crate) fn new(site: &Arc<Site>, record: Record) -> Self {
        let id = record.definition.id.clone();
        Self {
            uid: record.uid,
            is_external: Driver::of(&record.definition).is_none(),
            site: Arc::clone(site),
            cgroup: Cgroup::of(&site.cgroups, &record.cgroup_name()),
            folder: site.folder_of(&id),
            fate: watch::Sender::new(Fate::by(&record.definition)),
            word: watch::Sender::new(None),
            is_wanted: Notify::new(),
            record: Mutex::new(record),
            is_unsaved: AtomicBool::new(false),
            slot: watch::Sender::new(None),
            waiting_helper: Mutex::default(),
            promise: Mutex::default(),
            shared_memory: Mutex::default(),
            serves_while_copied: watch::Sender::new(false),
            id,
        }
    }

    /// Takes over what an earlier host process left running, and clears away what it left half made.
    pub(crate) async fn adopt(&self) -> Result<Status> {
        let record = self.record.lock().await.clone();
        let status = |state| match record.status.clone() {
            last if last.state == state => last,
            last => Status { state, cause: Cause::Crash, failure: None, ..last },
        };
        let definition = &record.definition;
        let Some(driver) = Driver::of(definition) else {
            return self.adopt_external(&record).await.map(status);
        };
        if record.in_archive().is_some() {
            return Ok(status(State::Hibernated));
        }
        let is_hibernated = driver.has_saved_memory(self);
        driver.tidy(self).await?;
        if is_hibernated || (record.booted && self.cgroup.is_populated()) {
            if let Some(slot) = Slot::adopt(&self.slot_path(), None, &definition.openings)? {
                self.announce(slot).await;
            }
            if is_hibernated {
                self.end_processes().await?;
                return Ok(status(State::Hibernated));
            }
            if self.slot().is_some() {
                let promise = self.site.memory.count(driver.memory_held(self, definition));
                *self.promise.lock().await = Some(self.site.memory.meter(promise, &self.cgroup));
                // Taken for paused when in doubt: resuming what runs is harmless.
                let mut is_paused = driver.is_paused(self).await.unwrap_or(true);
                // It was stopped for a copy that nobody is making any more.
                if is_paused && record.status.state == State::Running && !record.is_pledged() {
                    is_paused = self.resume(driver).await.is_err();
                }
                let asleep =
                    if record.status.state == State::Hibernated { State::Hibernated } else { State::Paused };
                return Ok(status(if is_paused { asleep } else { State::Running }));
            }
            tracing::warn!(sandbox = %self.id, "stopping a sandbox that has lost its slot");
        }
        self.clear().await?;
        Ok(status(if record.status.state == State::Failed { State::Failed } else { State::Stopped }))
    }

    pub(crate) fn slot(&self) -> Option<Arc<Slot>> {
        self.slot.borrow().clone()
    }

    pub(crate) async fn definition(&self) -> Definition {
        self.record.lock().await.definition.clone()
    }

    pub(crate) async fn has_helper(&self) -> bool {
        !self.is_external || self.record.lock().await.definition.spec.helper
    }

    /// Puts a changed definition in force. The command and its resources change at the next start.
    pub(crate) async fn redefine(self: &Arc<Self>, definition: Definition) -> Result<()> {
        let mut record = self.record.lock().await;
        if record.definition == definition {
            return Ok(());
        }
        if let Some(slot) = self.slot().filter(|_| record.definition.openings != definition.openings) {
            slot.open(&definition.openings)?;
        }
        record.definition.openings = Arc::clone(&definition.openings);
        if record.definition == definition {
            // Thousands may share these, and stale ones let nothing out: the gateway judges again.
            self.save_soon();
        } else {
            let former = std::mem::replace(&mut record.definition, definition);
            if let Some(archive_record) =
                former.archive_record.filter(|_| record.definition.archive_record.is_none())
            {
                let guest = Arc::clone(self);
                tokio::spawn(drain::as_work(async move {
                    guest.site.drop_from_archive(&guest.id, &archive_record.migration_id).await
                }));
            }
            self.save_or_warn(&record).await;
            self.fate.send_replace(Fate::by(&record.definition));
        }
        Ok(())
    }

    /// For what may be lost in a crash, and that somebody would otherwise wait for.
    pub(crate) async fn amend_soon(self: &Arc<Self>, change: impl FnOnce(&mut Record)) {
        let mut record = self.record.lock().await;
        let before = record.clone();
        change(&mut record);
        if *record != before {
            self.save_soon();
        }
    }

    /// Such saves take turns, with a pause before each, so that thousands hold up nothing else.
    fn save_soon(self: &Arc<Self>) {
        static TURN: Mutex<()> = Mutex::const_new(());
        if self.is_unsaved.swap(true, Ordering::SeqCst) {
            return;
        }
        let guest = Arc::clone(self);
        tokio::spawn(drain::as_work(async move {
            let _turn = TURN.lock().await;
            tokio::time::sleep(PAUSE_BETWEEN_SAVES).await;
            let record = guest.record.lock().await;
            if guest.is_unsaved.swap(false, Ordering::SeqCst) {
                guest.save_or_warn(&record).await;
            }
        }));
    }

    /// For removing or moving the folder, which a record that was being written would make again.
    pub(crate) async fn with_folder_at_rest<T>(&self, work: impl Future<Output = T>) -> T {
        let _record = self.record.lock().await;
        self.is_unsaved.store(false, Ordering::SeqCst);
        work.await
    }

    /// Saves the record if `change` changes it.
    pub(crate) async fn amend(&self, change: impl FnOnce(&mut Record)) {
        let mut record = self.record.lock().await;
        let before = record.clone();
        change(&mut record);
        if *record != before {
            self.save_or_warn(&record).await;
        }
    }

    pub(crate) fn remember_use(&self, time: Timestamp) -> io::Result<()> {
        File::create(self.folder.join(LAST_USE))
            .and_then(|file| file.set_modified(time.try_into().map_err(io::Error::other)?))
    }

    async fn last_use(&self) -> Timestamp {
        let kept = fs::metadata(self.folder.join(LAST_USE)).and_then(|file| file.modified());
        let stowed = self
            .record
            .lock()
            .await
            .definition
            .archive_record
            .as_ref()
            .map(|archive_record| archive_record.last_use);
        kept.ok().and_then(|time| time.try_into().ok()).or(stowed).unwrap_or_else(Timestamp::now)
    }

    pub(crate) async fn recall_idleness(&self) -> Idleness {
        let (since, record) = (self.last_use().await, self.record.lock().await);
        Idleness::new(rules_of(&record.definition), since, record.leases.clone())
    }

    /// The last that was no transition.
    pub(crate) async fn recall_status(&self) -> Status {
        self.record.lock().await.status.clone()
    }

    /// Of a guest that is running, now; of one that is not, as they were when it fell asleep.
    pub(crate) async fn listening_ports(&self, is_running: bool) -> Vec<Port> {
        match if is_running { self.ask_for_ports().await } else { None } {
            Some((ports, _)) => ports,
            None => self.record.lock().await.listening.clone(),
        }
    }

    /// For a guest that is about to sleep.
    async fn note_ports(&self) {
        let Some((ports, helper)) = self.ask_for_ports().await else { return };
        let is_own_vm = Driver::of(&self.definition().await).is_some_and(Driver::is_vm);
        *self.waiting_helper.lock().await = is_own_vm.then_some(helper);
        self.amend(|record| record.listening = ports).await;
    }

    async fn ask_for_ports(&self) -> Option<(Vec<Port>, TcpStream)> {
        if self.has_helper().await { helper::list_ports(&*self.slot()?).await } else { None }
    }

    /// Leaves only files. It is safe to repeat.
    pub(crate) async fn clear(&self) -> Result<()> {
        self.end_processes().await?;
        *self.waiting_helper.lock().await = None;
        if self.slot.send_replace(None).is_some() {
            self.site.audience.guest_has_ended(&self.id).await;
        }
        Slot::remove(&self.containers_namespace())?;
        Ok(Slot::remove(&self.slot_path())?)
    }

    /// Leaves nothing.
    async fn erase(&self) -> Result<()> {
        self.clear().await?;
        self.with_folder_at_rest(remove_folder(&self.folder))
            .await
            .context("cannot remove the sandbox's files")
    }

    async fn end_processes(&self) -> Result<()> {
        self.cgroup.destroy().await?;
        *self.promise.lock().await = None;
        *self.shared_memory.lock().await = None;
        Ok(())
    }

    async fn wire(&self) -> Result<Arc<Slot>> {
        let record = self.record.lock().await;
        Ok(self
            .announce(
                Slot::create(
                    &self.slot_path(),
                    record.definition.spec.link.as_ref(),
                    &record.definition.openings,
                )
                .await?,
            )
            .await)
    }

    /// Hands a slot's sockets to the gateway.
    async fn announce(&self, slot: Slot) -> Arc<Slot> {
        let slot = Arc::new(slot);
        self.slot.send_replace(Some(Arc::clone(&slot)));
        self.site.audience.pass_sockets(self).await;
        slot
    }

    /// For changes that can be done without, or that control repeats: a full disk must not hold them up.
    async fn save_or_warn(&self, record: &Record) {
        if let Err(error) = record.save(&self.folder).await {
            tracing::warn!(sandbox = %self.id, "{error:#}");
        }
    }

    pub(crate) fn slot_path(&self) -> PathBuf {
        self.site.slots().join(self.id.as_str())
    }
}

pub(crate) fn rules_of(definition: &Definition) -> Rules {
    Rules {
        sleep: definition.sleep,
        created_at: definition.created_at,
        is_quarantined: definition.is_quarantined,
    }
}
