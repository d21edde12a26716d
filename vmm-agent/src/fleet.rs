//! All the sandboxes of this host, kept in step with what control says of them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::error::Error;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::Timestamp;
use porthole_cluster::SandboxLoader;
use porthole_cluster::watch_client::Follower;
use porthole_config::SandboxId;
use porthole_config::lifecycle::{Goal, State, Status};
use porthole_runtime::channel::Sender;
use porthole_runtime::users::has_one_user;
use porthole_wire::host::Refusal;
use porthole_wire::migration::MigrationId;
use porthole_wire::watch::{Definition, HostChange, Load, Report, SandboxQuery, Update};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::drivers::Driver;
use crate::guest::{Fate, Guest, rules_of};
use crate::lifecycle::{Ask, Event};
use crate::owner::Sandbox;
use crate::record::Record;
use crate::shelf;
use crate::site::Site;
use crate::storage::remove_folder;

const ARCHIVE_ROUND: Duration = Duration::from_secs(1);
const ARCHIVE_RETRY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Fleet {
    pub(crate) site: Arc<Site>,
    sandboxes: Arc<Mutex<HashMap<SandboxId, Sandbox>>>,
    loader: Arc<SandboxLoader>,
    /// What the control of the moment has been told.
    load: Option<Load>,
}

impl Fleet {
    /// One sandbox that cannot be adopted does not keep the others from being served.
    pub(crate) async fn adopt(site: Arc<Site>) -> Result<Self> {
        let mut sandboxes = HashMap::new();
        for entry in fs::read_dir(site.sandboxes()).context("cannot list the sandboxes")? {
            if let Some(sandbox) = take_over(&site, &entry?.path()).await {
                sandboxes.insert(sandbox.guest.id.clone(), sandbox);
            }
        }
        Ok(Self { site, sandboxes: Arc::new(Mutex::new(sandboxes)), loader: Arc::default(), load: None })
    }

    pub(crate) async fn stop_all(site: Arc<Site>) -> Result<usize> {
        let mut stops = JoinSet::new();
        for sandbox in Self::adopt(site).await?.all() {
            match sandbox.state() {
                // It would wait for a decision that cannot come.
                _ if sandbox.guest.awaits_decision().await => sandbox.guest.clear().await?,
                State::Stopped => {}
                State::Hibernated if !sandbox.guest.cgroup.is_populated() => sandbox.guest.clear().await?,
                _ => drop(stops.spawn(async move {
                    match sandbox.ask(Ask::Reach(Goal::Stopped)).await {
                        // Its slot goes even if its platform does not answer.
                        Err(Refusal::HookFailed(reason)) => {
                            let name = sandbox.guest.definition().await.name;
                            tracing::warn!("{name} is cut off, and may still be running: {reason}");
                            sandbox.ask(Ask::Follow(Goal::Stopped)).await
                        }
                        stopped => stopped,
                    }
                })),
            }
        }
        Ok(stops.join_all().await.into_iter().collect::<Result<Vec<()>, _>>()?.len())
    }

    pub(crate) fn get(&self, id: &SandboxId) -> Option<Sandbox> {
        self.lock().get(id).cloned()
    }

    pub(crate) fn all(&self) -> Vec<Sandbox> {
        self.lock().values().cloned().collect()
    }

    /// Takes it off the shelf if need be.
    pub(crate) async fn find(&self, id: &SandboxId) -> Result<Sandbox, Refusal> {
        if self.get(id).is_none() {
            self.loader.ask(SandboxQuery::Id(id.clone())).await.map_err(|_| Refusal::HostUnavailable)?;
        }
        self.get(id).ok_or(Refusal::NoSandbox)
    }

    pub(crate) async fn keep_offering_for_shelf(self) {
        loop {
            tokio::time::sleep(self.site.shelf.round()).await;
            let now = Timestamp::now();
            let offers = Vec::from_iter(
                self.lock().values().filter_map(|sandbox| self.site.shelf.offer(sandbox, now)),
            );
            for offer in offers {
                self.site.audience.report(offer).await;
            }
        }
    }

    pub(crate) async fn keep_offering_for_archive(self) {
        let mut offered = HashMap::<SandboxId, Instant>::new();
        while self.site.archive().is_ok() {
            tokio::time::sleep(ARCHIVE_ROUND).await;
            offered.retain(|_, when| when.elapsed() < ARCHIVE_RETRY);
            let now = Timestamp::now();
            let offer = |(id, sandbox): (&SandboxId, &Sandbox)| {
                let outlook = sandbox.outlook.borrow();
                let is_due =
                    outlook.status.state == State::Hibernated && outlook.idleness.is_due_for_archive(now);
                (is_due && !offered.contains_key(id)).then(|| (id.clone(), outlook.idleness.rules().sleep))
            };
            // One at a time, since each fills the network.
            let is_busy = self.lock().values().any(|sandbox| sandbox.state() == State::Moving);
            let next = self.lock().iter().find_map(offer).filter(|_| !is_busy);
            if let Some((id, sleep)) = next {
                offered.insert(id.clone(), Instant::now());
                self.site.audience.report(Report::Archivable { id, sleep }).await;
            }
        }
    }

    /// One that has been put to use since it was offered stays, and its report takes it off control's shelf.
    async fn shelve(&self, id: SandboxId) {
        let is_idle = |sandbox: &Sandbox| sandbox.is_unattended() && shelf::is_at_rest(sandbox.state());
        let removed = match self.lock().entry(id.clone()) {
            Entry::Occupied(entry) if is_idle(entry.get()) => Ok(entry.remove()),
            Entry::Occupied(entry) => Err(entry.get().report()),
            Entry::Vacant(_) => return,
        };
        match removed {
            Ok(sandbox) => {
                let guest = sandbox.dismiss().await;
                self.site.audience.forget(&id).await;
                let put = async { self.site.shelf.put(&id, guest.uid, &guest.folder) };
                if let Err(error) = guest.with_folder_at_rest(put).await {
                    tracing::warn!(sandbox = %id, %error, "cannot move the sandbox's folder to the shelf");
                    if let Some(sandbox) = take_over(&self.site, &guest.folder).await {
                        let report = sandbox.report();
                        self.lock().insert(id, sandbox);
                        self.site.audience.report(report).await;
                    }
                }
            }
            Err(report) => self.site.audience.report(report).await,
        }
    }

    async fn unshelve(&self, id: &SandboxId) -> Result<()> {
        let folder = self.site.folder_of(id);
        if self.get(id).is_none() && self.site.shelf.take(id, &folder)? {
            let sandbox = take_over(&self.site, &folder).await;
            self.lock().extend(sandbox.map(|sandbox| (id.clone(), sandbox)));
        }
        Ok(())
    }

    async fn define(&self, definition: Definition) -> Result<()> {
        self.unshelve(&definition.id).await?;
        if let Some(sandbox) = self.get(&definition.id) {
            sandbox.tell(Event::Ruled(rules_of(&definition))).await;
            let before = sandbox.guest.fate.borrow().clone();
            sandbox.guest.redefine(definition).await?;
            let after = sandbox.guest.fate.borrow().clone();
            if let (false, Fate::Undecided(migration_id)) = (before == after, after) {
                sandbox.tell(Event::Asked(Ask::Travel(migration_id), oneshot::channel().0)).await;
            }
            return Ok(());
        }
        // Nothing is written until it starts.
        let record = Record::new(definition, self.free_uid()?, self.site.name());
        let status = record.status.clone();
        let sandbox = Sandbox::spawn_owner(Guest::new(&self.site, record), status).await;
        self.lock().insert(sandbox.guest.id.clone(), sandbox);
        Ok(())
    }

    /// Drawn by chance, so that what a deleted sandbox left in a mount is unlikely to pass to the next.
    fn free_uid(&self) -> Result<u32> {
        if has_one_user() {
            return Ok(0);
        }
        let is_in_use = |uid: u32| self.lock().values().any(|sandbox| sandbox.guest.uid == uid);
        let uids = self.site.uids.for_sandboxes();
        let offset = RandomState::new().hash_one(()) as usize % uids.len();
        uids.clone()
            .skip(offset)
            .chain(uids)
            .find(|uid| !is_in_use(*uid) && !self.site.shelf.has_user(*uid))
            .context("every user id is taken")
    }

    /// In the background, so that a slow deletion does not hold up changes to other sandboxes.
    async fn delete(&self, id: SandboxId, archived: Option<MigrationId>) -> Result<()> {
        self.unshelve(&id).await?;
        let fleet = self.clone();
        fleet.site.note_deletion(&id);
        fleet.get(&id).iter().for_each(|sandbox| _ = sandbox.guest.fate.send_replace(Fate::Gone));
        tokio::spawn(async move {
            if let Some(sandbox) = fleet.get(&id)
                && let Err(error) = sandbox.ask(Ask::Delete).await
                && error != Refusal::NoSandbox
            {
                return tracing::warn!(sandbox = %id, %error, "cannot delete the sandbox");
            }
            // A crash can leave a sandbox's folder with no record, and so with no owner.
            for folder in [fleet.site.folder_of(&id), fleet.site.folder_of_snapshot(&id)] {
                if let Err(error) = remove_folder(&folder).await {
                    return tracing::warn!(%id, %error, "cannot remove the files of what is deleted");
                }
            }
            fleet.lock().remove(&id);
            fleet.site.audience.forget(&id).await;
            if let Some(migration_id) = archived
                && !fleet.site.drop_from_archive(&id, &migration_id).await
            {
                return;
            }
            fleet.site.audience.report(Report::Removed { id }).await;
        });
        Ok(())
    }

    fn load(&self) -> Load {
        let (memory, promised) = self.site.memory.extent();
        Load {
            memory,
            promised,
            sandboxes: self.lock().len() as u64,
            has_archive: self.site.archive().is_ok(),
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<SandboxId, Sandbox>> {
        self.sandboxes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A sandbox that a snapshot leaves out is not deleted: control names deletions until they are done,
/// and a lost store must not cost the disks as well.
impl Follower for Fleet {
    type Change = HostChange;
    const OVERLAPS: bool = false;

    async fn apply(
        &mut self,
        update: Update<HostChange>,
        reports: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        // Also at each heartbeat, since control adds what it places, and that may have failed.
        self.load.take_if(|_| update.is_snapshot || update.changes.is_empty());
        if update.is_snapshot {
            self.loader.set_control(Some(reports));
            self.site.audience.control_is_back(reports, self.all()).await?;
        }
        for change in update.changes {
            match change {
                HostChange::InterceptionRoot(root) => self.site.trust(&root),
                HostChange::HookSecret(secret) => self.site.keep_hook_secret(&secret),
                HostChange::Sandbox(definition) => self.define(*definition).await?,
                HostChange::SandboxDeleted(id) => self.delete(id, None).await?,
                HostChange::ArchivedSandboxDeleted(id, migration_id) => {
                    self.delete(id, Some(migration_id)).await?
                }
                HostChange::Evicted(id) => self.shelve(id).await,
                HostChange::Loaded { tag, has_failed } => self.loader.answer(tag, has_failed),
            }
        }
        let load = self.load();
        if self.site.membership.is_some() && self.load.replace(load) != Some(load) {
            reports.send(Report::Load(load)).await?;
        }
        Ok(())
    }

    fn control_has_left(&mut self) {
        self.loader.set_control(None);
    }

    /// Its sandboxes belong to other hosts now. No hook is called, since that would reach their guests there.
    async fn dismiss(&mut self) {
        let sandboxes = std::mem::take(&mut *self.lock());
        for sandbox in sandboxes.into_values() {
            if let Err(error) = sandbox.guest.clear().await {
                tracing::error!(sandbox = %sandbox.guest.id, "cannot stop the sandbox: {error:#}");
            }
        }
    }
}

async fn take_over(site: &Arc<Site>, folder: &Path) -> Option<Sandbox> {
    let guest = Guest::new(site, Record::load(folder).inspect_err(|error| tracing::warn!("{error:#}")).ok()?);
    let is_saved =
        Driver::of(&guest.definition().await).is_some_and(|driver| driver.has_saved_memory(&guest));
    let status = guest.adopt().await.unwrap_or_else(|error| Status {
        state: if is_saved { State::Hibernated } else { State::Failed },
        failure: Some(format!("cannot adopt the sandbox: {error:#}")),
        ..Status::default()
    });
    Some(Sandbox::spawn_owner(guest, status).await)
}
