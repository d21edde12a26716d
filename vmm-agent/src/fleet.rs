//! All the sandboxes of this host, kept in step with what control says of them.

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use porthole_config::SandboxId;
use porthole_config::life::{Goal, State, Status};
use porthole_wire::channel::Sender;
use porthole_wire::host::Refusal;
use porthole_wire::watch::{Definition, Follower, HostChange, Report, Update};
use tokio::task::JoinSet;

use crate::drivers::Driver;
use crate::guest::{Guest, rules_of};
use crate::lifecycle::{Ask, Event};
use crate::owner::Sandbox;
use crate::record::Record;
use crate::site::{Site, remove_folder};

#[derive(Clone)]
pub(crate) struct Fleet {
    pub(crate) site: Arc<Site>,
    sandboxes: Arc<Mutex<HashMap<SandboxId, Sandbox>>>,
}

impl Fleet {
    /// One sandbox that cannot be adopted does not keep the others from being served.
    pub(crate) async fn adopt(site: Arc<Site>) -> Result<Self> {
        let mut sandboxes = HashMap::new();
        for entry in fs::read_dir(site.sandboxes()).context("cannot list the sandboxes")? {
            let guest = match Record::load(&entry?.path()) {
                Ok(record) => Guest::new(&site, record),
                Err(error) => {
                    tracing::warn!("{error:#}");
                    continue;
                }
            };
            let is_saved =
                Driver::of(&guest.definition().await).is_some_and(|driver| driver.has_saved_memory(&guest));
            let status = guest.adopt().await.unwrap_or_else(|error| Status {
                state: if is_saved { State::Hibernated } else { State::Failed },
                failure: Some(format!("cannot adopt the sandbox: {error:#}")),
                ..Status::default()
            });
            sandboxes.insert(guest.id.clone(), Sandbox::spawn_owner(guest, status).await);
        }
        Ok(Self { site, sandboxes: Arc::new(Mutex::new(sandboxes)) })
    }

    pub(crate) async fn stop_all(site: Arc<Site>) -> Result<usize> {
        let mut stops = JoinSet::new();
        for sandbox in Self::adopt(site).await?.all() {
            match sandbox.state() {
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

    async fn define(&self, definition: Definition) -> Result<()> {
        if let Some(sandbox) = self.get(&definition.id) {
            sandbox.tell(Event::Ruled(rules_of(&definition))).await;
            return sandbox.guest.redefine(definition).await;
        }
        // Nothing is written until it starts.
        let guest = Guest::new(&self.site, Record::new(definition, self.free_uid()?));
        let sandbox = Sandbox::spawn_owner(guest, Status::default()).await;
        self.lock().insert(sandbox.guest.id.clone(), sandbox);
        Ok(())
    }

    /// Drawn by chance, so that what a deleted sandbox left in a mount is unlikely to pass to the next.
    fn free_uid(&self) -> Result<u32> {
        let taken: HashSet<u32> = self.lock().values().map(|sandbox| sandbox.guest.uid).collect();
        let uids = self.site.uids.for_sandboxes();
        let offset = RandomState::new().hash_one(()) as usize % uids.len();
        uids.clone()
            .skip(offset)
            .chain(uids)
            .find(|uid| !taken.contains(uid))
            .context("every user id is taken")
    }

    /// In the background, so that a slow deletion does not hold up changes to other sandboxes.
    fn delete(&self, id: SandboxId) {
        let fleet = self.clone();
        tokio::spawn(async move {
            if let Some(sandbox) = fleet.get(&id)
                && let Err(error) = sandbox.ask(Ask::Delete).await
            {
                return tracing::warn!(sandbox = %id, %error, "cannot delete the sandbox");
            }
            if let Err(error) = remove_folder(&fleet.site.folder_of_snapshot(&id)).await {
                return tracing::warn!(snapshot = %id, %error, "cannot delete the snapshot");
            }
            fleet.lock().remove(&id);
            fleet.site.audience.report(Report::Removed { id }).await;
        });
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<SandboxId, Sandbox>> {
        self.sandboxes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A sandbox that a snapshot leaves out is not deleted: control names deletions until they are done,
/// and a lost store must not cost the disks as well.
impl Follower for Fleet {
    type Change = HostChange;

    async fn apply(
        &mut self,
        update: Update<HostChange>,
        reports: &Sender<Report>,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        if update.is_snapshot {
            self.site.audience.control_is_back(reports, self.all()).await?;
        }
        for change in update.changes {
            match change {
                HostChange::InterceptionRoot(root) => self.site.trust(&root),
                HostChange::HookSecret(secret) => self.site.keep_hook_secret(&secret),
                HostChange::Sandbox(definition) => self.define(*definition).await?,
                HostChange::SandboxDeleted(id) => self.delete(id),
            }
        }
        Ok(())
    }
}
