//! The sandboxes that this host has in memory. Applies the changes from control's watch stream to them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;
use porthole_cluster::SandboxLoader;
use porthole_cluster::watch_client::Follower;
use porthole_config::SandboxId;
use porthole_config::lifecycle::{Goal, State, Status};
use porthole_runtime::channel::Sender;
use porthole_runtime::users::is_rootless;
use porthole_wire::Version;
use porthole_wire::host::Refusal;
use porthole_wire::migration::MigrationId;
use porthole_wire::watch::{Definition, HostChange, Load, Report, SandboxQuery, Update};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::actor::SandboxHandle;
use crate::cold_store;
use crate::drivers::Driver;
use crate::drivers::vm::kvm;
use crate::error::{Context, Result};
use crate::host_state::HostState;
use crate::lifecycle::{Command, Event, Rules};
use crate::migration::protocol;
use crate::record::Record;
use crate::resources::storage::remove_folder;
use crate::sandbox::{Location, Sandbox, adoption};

const ARCHIVE_SCAN_INTERVAL: Duration = Duration::from_secs(1);
const ARCHIVE_RETRY_DELAY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Registry {
    pub(crate) host: Arc<HostState>,
    sandboxes: Arc<Mutex<HashMap<SandboxId, SandboxHandle>>>,
    loader: Arc<SandboxLoader>,
    /// The load that was last reported on the current watch stream.
    load: Option<Load>,
}

impl Registry {
    /// Loads the sandboxes on disk. A sandbox that cannot be adopted does not stop the others from being
    /// served.
    pub(crate) async fn adopt(host: Arc<HostState>) -> Result<Self> {
        let mut sandboxes = HashMap::new();
        for entry in fs::read_dir(&host.paths().sandboxes).context("cannot list the sandboxes")? {
            if let Some(handle) = adopt_folder(&host, &entry?.path()).await {
                sandboxes.insert(handle.sandbox.guest.id.clone(), handle);
            }
        }
        Ok(Self { host, sandboxes: Arc::new(Mutex::new(sandboxes)), loader: Arc::default(), load: None })
    }

    pub(crate) async fn stop_all(host: Arc<HostState>) -> Result<usize> {
        let mut stops = JoinSet::new();
        for handle in Self::adopt(host).await?.all() {
            match handle.state() {
                // A stop would queue behind the migration, and control is not running to decide it.
                _ if protocol::awaits_decision(&*handle.sandbox.record.lock().await) => {
                    handle.sandbox.tear_down().await?
                }
                State::Stopped => {}
                State::Hibernated if !handle.sandbox.guest.cgroup.is_populated() => {
                    handle.sandbox.tear_down().await?
                }
                _ => drop(stops.spawn(async move {
                    match handle.command(Command::Reach(Goal::Stopped)).await {
                        // Remove the slot even if the platform's hook fails.
                        Err(Refusal::HookFailed(reason)) => {
                            let name = handle.sandbox.definition().await.name;
                            tracing::warn!(
                                "{name} has been disconnected, but may still be running: {reason}"
                            );
                            handle.command(Command::Follow(Goal::Stopped)).await
                        }
                        stopped => stopped,
                    }
                })),
            }
        }
        Ok(stops.join_all().await.into_iter().collect::<Result<Vec<()>, _>>()?.len())
    }

    pub(crate) fn get(&self, id: &SandboxId) -> Option<SandboxHandle> {
        self.sandboxes.lock().get(id).cloned()
    }

    pub(crate) fn all(&self) -> Vec<SandboxHandle> {
        self.sandboxes.lock().values().cloned().collect()
    }

    /// Like [`Self::get`], but asks control to load the sandbox if it is cold.
    pub(crate) async fn find(&self, id: &SandboxId) -> Result<SandboxHandle, Refusal> {
        if self.get(id).is_none() {
            self.loader.ask(SandboxQuery::Id(id.clone())).await.map_err(|_| Refusal::HostUnavailable)?;
        }
        self.get(id).ok_or(Refusal::NoSandbox)
    }

    /// Periodically tells control which sandboxes can be evicted from memory.
    pub(crate) async fn report_evictable(self) {
        loop {
            tokio::time::sleep(self.host.cold_store.scan_interval()).await;
            let now = Timestamp::now();
            let offers = Vec::from_iter(self.sandboxes.lock().values().filter_map(|handle| {
                self.host.cold_store.offer(&handle.sandbox.guest.id, &handle.view.borrow(), now)
            }));
            for offer in offers {
                self.host.notifier.report(offer).await;
            }
        }
    }

    /// Periodically tells control about a sandbox that is due to be archived.
    pub(crate) async fn report_archivable(self) {
        let mut offered = HashMap::<SandboxId, Instant>::new();
        while self.host.archive().is_ok() {
            tokio::time::sleep(ARCHIVE_SCAN_INTERVAL).await;
            offered.retain(|_, when| when.elapsed() < ARCHIVE_RETRY_DELAY);
            let now = Timestamp::now();
            let offer = |(id, handle): (&SandboxId, &SandboxHandle)| {
                let view = handle.view.borrow();
                let is_due = view.status.state == State::Hibernated && view.idleness.is_due_for_archive(now);
                (is_due && !offered.contains_key(id)).then(|| (id.clone(), view.idleness.rules().sleep))
            };
            // Archive one sandbox at a time, since an upload saturates the network.
            let is_busy = self.sandboxes.lock().values().any(|handle| handle.state() == State::Moving);
            let next = self.sandboxes.lock().iter().find_map(offer).filter(|_| !is_busy);
            if let Some((id, sleep)) = next {
                offered.insert(id.clone(), Instant::now());
                self.host.notifier.report(Report::Archivable { id, sleep }).await;
            }
        }
    }

    /// A sandbox that has been used since it was offered for eviction stays in memory. Its status report then
    /// makes control load it again.
    async fn evict(&self, id: SandboxId) {
        let is_idle =
            |handle: &SandboxHandle| handle.is_unused() && cold_store::is_evictable_state(handle.state());
        let removed = match self.sandboxes.lock().entry(id.clone()) {
            Entry::Occupied(entry) if is_idle(entry.get()) => Ok(entry.remove()),
            Entry::Occupied(entry) => Err(entry.get().status_report()),
            Entry::Vacant(_) => return,
        };
        match removed {
            Ok(handle) => {
                let sandbox = handle.shut_down().await;
                self.host.notifier.unsubscribe_all(&id).await;
                let put = async { self.host.cold_store.put(&id, sandbox.guest.uid, &sandbox.guest.folder) };
                if let Err(error) = sandbox.without_saves(put).await {
                    tracing::warn!(sandbox = %id, %error, "cannot evict the sandbox's folder");
                    if let Some(handle) = adopt_folder(&self.host, &sandbox.guest.folder).await {
                        let report = handle.status_report();
                        self.sandboxes.lock().insert(id, handle);
                        self.host.notifier.report(report).await;
                    }
                }
            }
            Err(report) => self.host.notifier.report(report).await,
        }
    }

    async fn load_if_cold(&self, id: &SandboxId) -> Result<()> {
        let folder = self.host.paths().sandbox(id);
        if self.get(id).is_none() && self.host.cold_store.take(id, &folder)? {
            let handle = adopt_folder(&self.host, &folder).await;
            self.sandboxes.lock().extend(handle.map(|handle| (id.clone(), handle)));
        }
        Ok(())
    }

    /// Creates a sandbox, or updates its definition.
    async fn define(&self, definition: Definition) -> Result<()> {
        self.load_if_cold(&definition.id).await?;
        if let Some(handle) = self.get(&definition.id) {
            handle.send(Event::RulesChanged(Rules::of(&definition))).await;
            let before = handle.sandbox.location.borrow().clone();
            handle.sandbox.redefine(definition).await?;
            let after = handle.sandbox.location.borrow().clone();
            if let (false, Location::Migrating(migration_id)) = (before == after, after) {
                handle.send(Event::Command(Command::Migrate(migration_id), oneshot::channel().0)).await;
            }
            return Ok(());
        }
        // The record is first saved when the sandbox starts.
        let record = Record::new(definition, self.free_uid()?, self.host.name());
        let status = record.status.clone();
        let handle = SandboxHandle::spawn(Sandbox::new(&self.host, record), status).await;
        self.sandboxes.lock().insert(handle.sandbox.guest.id.clone(), handle);
        Ok(())
    }

    /// Picks a random uid, so that a new sandbox is unlikely to own files that a deleted sandbox left in a
    /// mount.
    fn free_uid(&self) -> Result<u32> {
        if is_rootless() {
            return Ok(0);
        }

        let uids = self.host.uids.for_sandboxes();
        let offset = RandomState::new().hash_one(()) as usize % uids.len();
        let is_free = |uid: &u32| {
            let is_in_use = self.sandboxes.lock().values().any(|handle| handle.sandbox.guest.uid == *uid);
            !is_in_use && !self.host.cold_store.has_uid(*uid)
        };
        uids.clone().skip(offset).chain(uids).find(is_free).context("every user id is taken")
    }

    /// Deletes a sandbox or snapshot in the background, so that a slow deletion does not delay other changes.
    async fn delete(&self, id: SandboxId, archived: Option<MigrationId>) -> Result<()> {
        self.load_if_cold(&id).await?;
        let registry = self.clone();
        registry.host.record_deletion(&id);
        registry.get(&id).iter().for_each(|handle| _ = handle.sandbox.location.send_replace(Location::Gone));
        tokio::spawn(async move {
            if let Some(handle) = registry.get(&id)
                && let Err(error) = handle.command(Command::Delete).await
                && error != Refusal::NoSandbox
            {
                return tracing::warn!(sandbox = %id, %error, "cannot delete the sandbox");
            }
            // Also covers a folder that a crash left without a record, and so without an actor.
            for folder in [registry.host.paths().sandbox(&id), registry.host.paths().snapshot(&id)] {
                if let Err(error) = remove_folder(&folder).await {
                    return tracing::warn!(%id, %error, "cannot remove the files of a deleted sandbox or snapshot");
                }
            }
            registry.sandboxes.lock().remove(&id);
            registry.host.notifier.unsubscribe_all(&id).await;
            if let Some(migration_id) = archived
                && !registry.host.delete_from_archive(&id, &migration_id).await
            {
                return;
            }
            registry.host.notifier.report(Report::Removed { id }).await;
        });
        Ok(())
    }

    fn load(&self) -> Load {
        let (memory, reserved) = self.host.resources.memory.total_and_used();
        let sandboxes = self.sandboxes.lock().len() as u64;
        Load { memory, reserved, sandboxes, has_archive: self.host.archive().is_ok() }
    }
}

/// A sandbox that is missing from a watch snapshot is not deleted, so that losing the store does not destroy
/// the disks too. Control repeats each deletion until the host confirms it.
impl Follower for Registry {
    type Change = HostChange;
    const SERVES_WHILE_DRAINING: bool = false;

    async fn apply(
        &mut self,
        update: Update<HostChange>,
        reports: &Sender<Report>,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        // Report the load again at each heartbeat: control adds each sandbox that it places to its own copy
        // of the load, and the placement may have failed.
        self.load.take_if(|_| update.is_first() || update.changes.is_empty());
        if update.is_first() {
            self.loader.set_control(Some(reports));
            let current = self.all().into_iter().flat_map(current_reports);
            self.host.notifier.control_connected(reports, current).await?;
            if reports.version() >= Version::V2 {
                reports.send(Report::Accelerator(kvm::accelerator().clone())).await?;
            }
        }
        for change in update.changes {
            match change {
                HostChange::InterceptionRoot(root) => self.host.set_interception_root(&root),
                HostChange::HookSecret(secret) => self.host.set_hook_secret(&secret),
                HostChange::Sandbox(definition) => self.define(*definition).await?,
                HostChange::SandboxDeleted(id) => self.delete(id, None).await?,
                HostChange::ArchivedSandboxDeleted(id, migration_id) => {
                    self.delete(id, Some(migration_id)).await?
                }
                HostChange::Evicted(id) => self.evict(id).await,
                HostChange::Loaded { tag, has_failed } => self.loader.answer(tag, has_failed),
            }
        }
        let load = self.load();
        if self.host.membership.is_some() && self.load.replace(load) != Some(load) {
            reports.send(Report::Load(load)).await?;
        }
        Ok(())
    }

    fn on_disconnect(&mut self) {
        self.loader.set_control(None);
    }

    /// Stops all guests, because this host has been removed from the cluster. Hooks are not called: they
    /// would act on guests that other hosts now own.
    async fn on_removed(&mut self) {
        let sandboxes = std::mem::take(&mut *self.sandboxes.lock());
        for handle in sandboxes.into_values() {
            if let Err(error) = handle.sandbox.tear_down().await {
                tracing::error!(sandbox = %handle.sandbox.guest.id, "cannot stop the sandbox: {error}");
            }
        }
    }
}

/// What control must be told about a sandbox when it reconnects.
fn current_reports(handle: SandboxHandle) -> Vec<Report> {
    [handle.status_report()].into_iter().chain(handle.sandbox.migration_report.borrow().clone()).collect()
}

async fn adopt_folder(host: &Arc<HostState>, folder: &Path) -> Option<SandboxHandle> {
    let sandbox =
        Sandbox::new(host, Record::load(folder).inspect_err(|error| tracing::warn!("{error}")).ok()?);
    let is_saved =
        Driver::of(&sandbox.definition().await).is_some_and(|driver| driver.has_saved_memory(&sandbox.guest));
    let status = adoption::adopt(&sandbox).await.unwrap_or_else(|error| Status {
        state: if is_saved { State::Hibernated } else { State::Failed },
        failure: Some(format!("cannot adopt the sandbox: {error}")),
        ..Status::default()
    });
    Some(SandboxHandle::spawn(sandbox, status).await)
}
