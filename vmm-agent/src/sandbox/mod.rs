//! One sandbox's resources on this host: its folder, record, slot and guest. The submodules change its state.

pub(crate) mod actions;
pub(crate) mod adoption;
pub(crate) mod external;
mod hook;
mod hook_program;
mod start;

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use porthole_config::Port;
use porthole_config::lifecycle::Status;
use porthole_config::link::SlotInfo;
use porthole_netd::{GUEST_DEVICE, Slot};
use porthole_runtime::drain;
use porthole_wire::host::Refusal;
use porthole_wire::migration::MigrationId;
use porthole_wire::watch::{Definition, Report};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, Notify, watch};

use crate::drivers::guest::Guest;
use crate::drivers::{Driver, mounts};
use crate::error::{Context, Result};
use crate::helper;
use crate::host_state::HostState;
use crate::lifecycle::{Idleness, Rules};
use crate::record::Record;
use crate::resources::cgroup::Cgroup;
use crate::resources::memory::Reservation;
use crate::resources::storage::remove_folder;

/// An empty file whose mtime is the sandbox's last use. Touching it is far cheaper than saving the record.
const LAST_USE: &str = "last-use";
const LAZY_SAVE_DELAY: Duration = Duration::from_millis(2);

pub(crate) struct Sandbox {
    pub(crate) guest: Guest,
    pub(crate) host: Arc<HostState>,
    /// Whether the user's platform runs the guest, rather than a driver on this host.
    pub(crate) is_external: bool,
    /// This lock is also held while the slot is created or changed, so that its firewall misses no update.
    pub(crate) record: Mutex<Record>,
    /// Set while the guest is in memory.
    pub(crate) reservation: Mutex<Option<Reservation>>,
    pub(crate) location: watch::Sender<Location>,
    /// The last report about a migration, which is sent again whenever control reconnects.
    pub(crate) migration_report: watch::Sender<Option<Report>>,
    /// Notified when the actor receives a command, which cancels an upload to the archive.
    pub(crate) command_received: Notify,
    pub(crate) slot: watch::Sender<Option<Arc<Slot>>>,
    is_unsaved: AtomicBool,
    /// A connection to the helper that stays open while the VM sleeps, so that the wake need not connect.
    idle_helper: Mutex<Option<TcpStream>>,
}

/// Where the sandbox belongs, according to control's latest update.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Location {
    Here,
    /// Control has neither committed nor aborted this migration.
    Migrating(MigrationId),
    /// The sandbox has been deleted, or has migrated away.
    Gone,
}

impl Location {
    fn of(definition: &Definition) -> Self {
        let migration = definition.migration.as_ref();
        migration.map_or(Self::Here, |migration| Self::Migrating(migration.migration_id.clone()))
    }
}

impl Sandbox {
    pub(crate) fn new(host: &Arc<HostState>, record: Record) -> Self {
        let guest = Guest {
            id: record.definition.id.clone(),
            uid: record.uid,
            folder: host.paths().sandbox(&record.definition.id),
            cgroup: Cgroup::of(&host.cgroups, &record.cgroup_name()),
            host: Arc::clone(&host.resources),
            snapshot_memory: Mutex::default(),
            serves_during_copy: watch::Sender::new(false),
            mount_count: record.definition.spec.mounts.len(),
            console: Default::default(),
            idle_monitor: Default::default(),
        };
        Self {
            guest,
            host: Arc::clone(host),
            is_external: Driver::of(&record.definition).is_none(),
            location: watch::Sender::new(Location::of(&record.definition)),
            record: Mutex::new(record),
            reservation: Mutex::default(),
            migration_report: watch::Sender::new(None),
            command_received: Notify::new(),
            slot: watch::Sender::new(None),
            is_unsaved: AtomicBool::new(false),
            idle_helper: Mutex::default(),
        }
    }

    pub(crate) async fn describe_slot(&self, with_bundle: bool) -> SlotInfo {
        let definition = self.definition().await;
        let link = definition.spec.link.clone().unwrap_or_default();
        SlotInfo {
            netns: if link.veth { self.container_namespace() } else { self.guest.slot_path() },
            tap: (!link.veth).then_some(link.tap),
            veth: link.veth.then(|| GUEST_DEVICE.into()),
            mac: link.mac,
            address: link.address,
            prefix: link.prefix,
            gateway: link.gateway,
            gateway_mac: link.gateway_mac,
            bundle: with_bundle.then(|| self.host.bundle().ok()).flatten().map(|trust| trust.bundle.clone()),
            env: helper::environment(&definition),
        }
    }

    /// The path of an `external` container's own network namespace. If the container ran in the slot's namespace, it
    /// could change the firewall.
    fn container_namespace(&self) -> PathBuf {
        self.guest.slot_path().with_extension("container")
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

    /// Applies a changed definition. A new command or new resources take effect at the next start.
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
            // Only the firewall openings changed. A policy change can affect thousands of sandboxes, so save
            // lazily. Stale openings let nothing out, since the gateway evaluates the policy too.
            self.save_lazily();
        } else {
            let former = std::mem::replace(&mut record.definition, definition);
            if let (Some(archived), None) = (former.archive_record, &record.definition.archive_record) {
                let sandbox = Arc::clone(self);
                tokio::spawn(drain::as_work(async move {
                    sandbox.host.delete_from_archive(&sandbox.guest.id, &archived.migration_id).await
                }));
            }
            self.save_or_warn(&record).await;
            self.location.send_replace(Location::of(&record.definition));
        }
        Ok(())
    }

    /// Changes the record and saves it in the background, for changes that may be lost in a crash.
    pub(crate) async fn update_record_lazily(self: &Arc<Self>, change: impl FnOnce(&mut Record)) {
        let mut record = self.record.lock().await;
        let before = record.clone();
        change(&mut record);
        if *record != before {
            self.save_lazily();
        }
    }

    /// Background saves run one at a time with a delay, so that thousands of them do not starve other disk
    /// writes.
    fn save_lazily(self: &Arc<Self>) {
        static LAZY_SAVES: Mutex<()> = Mutex::const_new(());
        if self.is_unsaved.swap(true, Ordering::SeqCst) {
            return;
        }
        let sandbox = Arc::clone(self);
        tokio::spawn(drain::as_work(async move {
            let _permit = LAZY_SAVES.lock().await;
            tokio::time::sleep(LAZY_SAVE_DELAY).await;
            let record = sandbox.record.lock().await;
            if sandbox.is_unsaved.swap(false, Ordering::SeqCst) {
                sandbox.save_or_warn(&record).await;
            }
        }));
    }

    /// Runs `work` with saves blocked. A save would recreate a folder that `work` removes or moves.
    pub(crate) async fn without_saves<T>(&self, work: impl Future<Output = T>) -> T {
        let _record = self.record.lock().await;
        self.is_unsaved.store(false, Ordering::SeqCst);
        work.await
    }

    /// Changes the record and saves it. A failed save is only logged.
    pub(crate) async fn update_record(&self, change: impl FnOnce(&mut Record)) {
        let mut record = self.record.lock().await;
        let before = record.clone();
        change(&mut record);
        if *record != before {
            self.save_or_warn(&record).await;
        }
    }

    pub(crate) fn save_last_use(&self, time: Timestamp) -> io::Result<()> {
        File::create(self.guest.folder.join(LAST_USE))
            .and_then(|file| file.set_modified(time.try_into().map_err(io::Error::other)?))
    }

    pub(crate) async fn last_use(&self) -> Timestamp {
        let saved = fs::metadata(self.guest.folder.join(LAST_USE)).and_then(|file| file.modified());
        let archived =
            self.record.lock().await.definition.archive_record.as_ref().map(|archived| archived.last_use);
        saved.ok().and_then(|time| time.try_into().ok()).or(archived).unwrap_or_else(Timestamp::now)
    }

    pub(crate) async fn saved_idleness(&self) -> Idleness {
        let (since, record) = (self.last_use().await, self.record.lock().await);
        Idleness::new(Rules::of(&record.definition), since, record.leases.clone())
    }

    /// The last settled status, as in the record.
    pub(crate) async fn saved_status(&self) -> Status {
        self.record.lock().await.status.clone()
    }

    /// Asks a running guest for its listening ports. Otherwise returns the ports recorded when it went to
    /// sleep.
    pub(crate) async fn listening_ports(&self, is_running: bool) -> Vec<Port> {
        match if is_running { self.query_ports().await } else { None } {
            Some((ports, _)) => ports,
            None => self.record.lock().await.listening.clone(),
        }
    }

    /// Records the listening ports of a guest that is about to sleep.
    async fn record_ports(&self) {
        let Some((ports, helper)) = self.query_ports().await else { return };
        let is_own_vm = Driver::of(&self.definition().await).is_some_and(Driver::is_vm);
        *self.idle_helper.lock().await = is_own_vm.then_some(helper);
        self.update_record(|record| record.listening = ports).await;
    }

    async fn query_ports(&self) -> Option<(Vec<Port>, TcpStream)> {
        if self.has_helper().await { helper::list_ports(&*self.slot()?).await } else { None }
    }

    /// Kills the guest and removes its slot, but keeps its files. Idempotent.
    pub(crate) async fn tear_down(&self) -> Result<()> {
        self.kill_processes().await?;
        mounts::stop_servers(&self.guest).await?;
        *self.idle_helper.lock().await = None;
        if self.slot.send_replace(None).is_some() {
            self.host.notifier.notify_ended(&self.guest.id).await;
        }
        Slot::remove(&self.container_namespace())?;
        Ok(Slot::remove(&self.guest.slot_path())?)
    }

    /// Kills the guest, and removes its slot and its files.
    pub(crate) async fn erase(&self) -> Result<()> {
        self.tear_down().await?;
        let removed = self.without_saves(remove_folder(&self.guest.folder)).await;
        removed.context("cannot remove the sandbox's files")
    }

    fn admit(&self, bytes: u64) -> Result<Reservation, Refusal> {
        let Guest { host, cgroup, .. } = &self.guest;
        Ok(host.memory.measure(host.memory.admit(bytes)?, cgroup))
    }

    async fn kill_processes(&self) -> Result<()> {
        self.guest.kill().await?;
        *self.reservation.lock().await = None;
        Ok(())
    }

    pub(crate) async fn create_slot(&self) -> Result<Arc<Slot>> {
        let record = self.record.lock().await;
        let Definition { spec, openings, .. } = &record.definition;
        let slot = Slot::create(&self.guest.slot_path(), spec.link.as_ref(), openings).await?;
        Ok(self.publish_slot(slot).await)
    }

    async fn slot_or_new(&self) -> Result<Arc<Slot>> {
        match self.slot() {
            Some(slot) => Ok(slot),
            None => self.create_slot().await,
        }
    }

    pub(crate) async fn set_booted(&self, booted: bool) -> Result<()> {
        let mut record = self.record.lock().await;
        record.booted = booted;
        record.save(&self.guest.folder).await
    }

    /// Stores the slot, and passes its sockets to the gateway.
    async fn publish_slot(&self, slot: Slot) -> Arc<Slot> {
        let slot = Arc::new(slot);
        self.slot.send_replace(Some(Arc::clone(&slot)));
        self.host.notifier.send_sockets(&self.guest.id, &self.slot).await;
        slot
    }

    /// Only logs a failed save, so that a full disk does not block a change that is optional or that control resends.
    async fn save_or_warn(&self, record: &Record) {
        if let Err(error) = record.save(&self.guest.folder).await {
            tracing::warn!(sandbox = %self.guest.id, "{error}");
        }
    }
}
