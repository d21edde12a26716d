//! Joins the store to the roles: a change is committed, published, and then waited for.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::future::join_all;
use porthole_api::model::{Applied, Post};
use porthole_cluster::{HostClients, HostEvent, Membership};
use porthole_config::plugin::{Digest, Setup};
use porthole_config::settings::Settings;
use porthole_config::{Host, Name, Port, SandboxId};
use porthole_plugin_host::{Plugin, Runtime};
use porthole_runtime::StateDir;
use porthole_wire::Role;
use porthole_wire::cluster::MembershipUpdate;
use porthole_wire::watch::{GatewayChange, Resolution};
use tempfile::TempPath;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, oneshot, watch};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::acme::Renewals;
use crate::compiler::Compiler;
use crate::creations::Creations;
use crate::error::{Error, Result};
use crate::feed::Pending;
use crate::feeds::{Feeds, unconfirmed};
use crate::history::History;
use crate::identity::Identity;
use crate::log::{Collection, Log};
use crate::migration::Setbacks;
use crate::news::News;
use crate::placement::Placement;
use crate::queue::{self, Queue, Transaction, Turn};
use crate::rotation::SecretLocks;
use crate::sources::{self, Followed};
use crate::space::Space;
use crate::store::{Address, Durability, MachineRow, Purpose, Store, Tx};
use crate::{cluster, first_key, removal, revocation, roots};

const QUEUED_ENDINGS: usize = 4096;
const REPORTS_TIMEOUT: Duration = Duration::from_secs(1);
const QUEUED_RESOLUTIONS: usize = 256;
const RESOLUTION_TIMEOUT: Duration = Duration::from_secs(3);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct Service {
    pub(crate) settings: Settings,
    pub(crate) log: Arc<Log>,
    compiler: Arc<Compiler>,
    pub(crate) followed: Followed,
    pub(crate) renewals: Renewals,
    pub(crate) membership: Option<Arc<Membership>>,
    pub(crate) identity: Arc<Identity>,
    pub(crate) hosts: HostClients,
    pub(crate) feeds: Feeds,
    pub(crate) placement: Placement,
    pub(crate) setbacks: Setbacks,
    pub(crate) collection: Collection,
    /// Ticks when a host has cleared a sandbox away, or has left.
    pub(crate) removals: watch::Sender<()>,
    /// Ticks when the store has been written to.
    pub(crate) writes: watch::Sender<u64>,
    pub(crate) creations: Creations,
    /// The gateways' answers, each with its machine and the tag of its question.
    pub(crate) resolutions: broadcast::Sender<(Name, u64, Resolution)>,
    next_tag: AtomicU64,
    endings: broadcast::Sender<SandboxId>,
    pub(crate) secret_locks: SecretLocks,
    /// The calls of the API whose answers have not begun.
    pub(crate) calls: TaskTracker,
    pub(crate) slow_calls: TaskTracker,
    pub(crate) history: History,
    pub(crate) space: Space,
    pub(crate) state: StateDir,
    pub(crate) address: Option<Address>,
    /// Cancelled when the store has been left to a successor.
    pub(crate) released: CancellationToken,
    pub(crate) queue: Queue,
    store: Mutex<Option<Store>>,
}

impl Service {
    /// Takes office with a store that it has to itself. Blocks.
    pub(crate) fn open(
        mut store: Store,
        settings: Settings,
        address: Option<Address>,
        state: &StateDir,
        membership: Option<Arc<Membership>>,
        identity: Arc<Identity>,
    ) -> anyhow::Result<Self> {
        store.transact(|tx| make_missing_keys(tx, state, membership.is_some()))?;
        let own = store.transact(|tx| cluster::take_seat(tx, membership.as_deref(), state))?;
        let machines = store.transact(|tx| removal::remove_half_made(tx).and_then(|()| tx.machines()))?;
        let endings = broadcast::Sender::new(QUEUED_ENDINGS);
        let hosts = HostClients::new(membership.clone(), {
            let endings = endings.clone();
            move |_, notice| {
                if let HostEvent::Unwired { sandbox } = notice {
                    let _ = endings.send(sandbox);
                }
            }
        });
        let service = Self {
            log: Log::open(&state.of(Role::Control), address.as_ref(), settings.log.max_size)?,
            resolutions: broadcast::Sender::new(QUEUED_RESOLUTIONS),
            next_tag: AtomicU64::new(0),
            settings,
            compiler: Arc::clone(&store.compiler),
            followed: Followed::default(),
            hosts,
            creations: Creations::default(),
            writes: watch::Sender::default(),
            endings,
            renewals: Renewals::default(),
            feeds: Feeds::new(own, membership.is_some()),
            membership,
            identity,
            placement: Placement::default(),
            setbacks: Setbacks::default(),
            collection: Collection::default(),
            removals: watch::Sender::default(),
            secret_locks: SecretLocks::default(),
            calls: TaskTracker::new(),
            slow_calls: TaskTracker::new(),
            history: History::default(),
            space: Space::of(&state.of(Role::Control)),
            state: state.clone(),
            address,
            released: CancellationToken::new(),
            queue: Queue::default(),
            store: Mutex::new(Some(store)),
        };
        service.seat(machines);
        Ok(service)
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.membership.is_some()
    }

    /// This control's machine.
    pub(crate) fn own_name(&self) -> Name {
        self.membership.as_ref().map_or_else(Name::first_machine, |membership| membership.name())
    }

    /// Runs `work` with the store to itself.
    pub(crate) async fn with_store<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &mut Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, outcome) = oneshot::channel();
        let work = move |service: &Self| _ = reply.send(service.hold_store(|store| work(service, store)));
        queue::join(self, Turn::Alone(Box::new(work)));
        outcome.await.map_err(anyhow::Error::new)?
    }

    /// For the queue's thread.
    pub(crate) fn hold_store<T>(&self, work: impl FnOnce(&mut Store) -> Result<T>) -> Result<T> {
        let mut store = self.store.lock().unwrap_or_else(PoisonError::into_inner);
        let store = store.as_mut().ok_or(Error::Retired)?;
        // An outage may have left it open which of two keys the store is sealed with.
        let result = store.finish_rotation().and_then(|()| work(store));
        if store.is_in_doubt() {
            tracing::info!("PostgreSQL is back");
            self.hang_up_on_roles();
        }
        self.writes.send_if_modified(|writes| std::mem::replace(writes, store.writes()) != *writes);
        result
    }

    /// Leaves the store and the roles to the next control.
    pub(crate) fn release(&self) {
        self.store.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.released.cancel();
        self.followed.stop();
        self.hang_up_on_roles();
    }

    /// Replaces the store with a backup, and returns when the roles go by that.
    pub(crate) async fn restore(
        self: &Arc<Self>,
        backup: TempPath,
        delete_newer: bool,
    ) -> Result<Applied<()>> {
        let restored =
            self.with_store(move |service, store| {
                store.restore(backup, delete_newer)?;
                service.hang_up_on_roles();
                store.transact(|tx| make_missing_keys(tx, &service.state, false))?;
                service.seat(store.transact(|tx| {
                    cluster::take_seat(tx, None, &service.state).and_then(|_| tx.machines())
                })?);
                Ok(Vec::from_iter(service.feeds.all().iter().map(|feed| feed.publish(Vec::new()))))
            });
        let unconfirmed = unconfirmed(restored.await?).await;
        roots::install(self).await?;
        self.renewals.look_again();
        sources::follow_all(self).await.map(|()| Applied { result: (), unconfirmed })
    }

    fn hang_up_on_roles(&self) {
        self.feeds.all_with_replaced_controls().iter().for_each(|feed| feed.hang_up());
    }

    /// Puts a new list of machines in force. One that has been removed is told so, as the last that it hears.
    fn seat(&self, machines: Vec<MachineRow>) -> Vec<Pending> {
        let (members, mut pending) = (cluster::members_of(&machines), Vec::new());
        if let Some(membership) =
            self.membership.as_ref().filter(|membership| membership.members() != members)
        {
            let membership_update = MembershipUpdate { identity: None, members: Some(members.clone()) };
            pending.extend(self.feeds.all().iter().map(|feed| feed.announce(membership_update.clone())));
            pending.retain(|pending| {
                members.iter().any(|member| pending.post.host.as_ref() == Some(&member.name))
            });
            membership
                .adopt(membership_update)
                .unwrap_or_else(|error| tracing::warn!(%error, "cannot keep the list of machines"));
        }
        self.feeds.enrol(&members);
        self.placement.set_machines(machines);
        pending
    }

    /// A transaction of which no role needs to hear.
    pub(crate) async fn transact<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.commit(|tx, _| work(tx)).await.map(|(result, _)| result)
    }

    /// Commits a change and publishes it, but waits for no role.
    pub(crate) async fn commit<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Tx<'_>, &mut News) -> Result<T> + Send + 'static,
    ) -> Result<(T, Vec<Pending>)> {
        self.commit_as(Durability::Now, work).await
    }

    pub(crate) async fn commit_as<T: Send + 'static>(
        self: &Arc<Self>,
        durability: Durability,
        work: impl FnOnce(&Tx<'_>, &mut News) -> Result<T> + Send + 'static,
    ) -> Result<(T, Vec<Pending>)> {
        let ((keep, kept), (reply, outcome)) = (oneshot::channel(), oneshot::channel());
        let work =
            Box::new(|tx: &Tx<'_>, news: &mut News| work(tx, news).map(|result| _ = keep.send(result)));
        queue::join(self, Turn::Together([Transaction { durability, work, reply }].into()));
        let pending = outcome.await.map_err(anyhow::Error::new)??;
        Ok((kept.await.map_err(anyhow::Error::new)?, pending))
    }

    /// After the commit, and while still holding the store.
    pub(crate) fn publish(&self, mut news: News) -> Vec<Pending> {
        let mut pending = news.machines.take().map(|machines| self.seat(machines)).unwrap_or_default();
        news.setbacks.drain(..).for_each(|setback| self.setbacks.announce(setback));
        news.departed.drain(..).for_each(|row| self.collection.note_departure(row));
        pending.extend(news.api_keys.take().into_iter().flat_map(|valid| revocation::announce(self, valid)));
        pending.extend(self.feeds.publish(news));
        pending
    }

    /// Commits a change, and returns when the roles that it concerns have put it in force.
    pub(crate) async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Tx<'_>, &mut News) -> Result<T> + Send + 'static,
    ) -> Result<Applied<T>> {
        let (result, pending) = self.commit(work).await?;
        Ok(Applied { result, unconfirmed: unconfirmed(pending).await })
    }

    /// The plugin that a setup means.
    pub(crate) async fn plugin(self: &Arc<Self>, tenant: Name, setup: Setup) -> Result<Plugin> {
        let found = self.transact(move |tx| {
            tx.digest_for(&tenant, &setup).and_then(|digest| Ok((tx.wasm(&digest)?, digest)))
        });
        let (wasm, digest) = found.await?;
        self.load(digest, wasm).await
    }

    /// Compiles it if need be, and not while holding the store, since that can take long.
    pub(crate) async fn load(&self, digest: Digest, wasm: Cow<'static, [u8]>) -> Result<Plugin> {
        let compiler = Arc::clone(&self.compiler);
        let load = move || Ok(Runtime::get()?.load(&compiler.code(&digest, || Ok(wasm))?)?);
        tokio::task::spawn_blocking(load).await.map_err(anyhow::Error::new)?
    }

    /// Waits until the store has every status that these hosts have reported so far.
    pub(crate) async fn catch_up_with(&self, hosts: impl IntoIterator<Item = Name>) {
        let feeds =
            BTreeSet::from_iter(hosts).into_iter().filter_map(|host| self.feeds.of(&host, Role::Host));
        let asked = Vec::from_iter(feeds.filter(|feed| feed.is_ready()).map(|feed| feed.publish(Vec::new())));
        let _ = timeout(REPORTS_TIMEOUT, unconfirmed(asked)).await;
    }

    /// In a cluster a list or the events may lag by a moment, so that they do not wait for the slowest host.
    pub(crate) async fn catch_up_with_only_host(&self) {
        self.catch_up_with((!self.is_cluster()).then(Name::first_machine)).await;
    }

    /// Where a gateway would find a host: that on `machine`, or any.
    pub(crate) async fn resolve(&self, machine: Option<Name>, host: Host, port: Port) -> Resolution {
        let (tag, mut answers) =
            (self.next_tag.fetch_add(1, Ordering::Relaxed), self.resolutions.subscribe());
        let Some(machine) = machine.or_else(|| self.any_host()) else { return Resolution::default() };
        self.feeds.tell(&machine, &[GatewayChange::Resolve { tag, host, port }]);
        let answer = async {
            while let Ok((speaker, answered, resolution)) = answers.recv().await {
                if speaker == machine && answered == tag {
                    return resolution;
                }
            }
            Resolution::default()
        };
        timeout(RESOLUTION_TIMEOUT, answer).await.unwrap_or_default()
    }

    /// Ready when the sandbox's guest next ends. A VM that is killed resets none of its connections.
    pub(crate) fn ending_of(&self, id: SandboxId) -> impl Future<Output = ()> + use<> {
        let mut endings = self.endings.subscribe();
        async move {
            loop {
                match endings.recv().await {
                    Ok(ended) if ended != id => {}
                    Err(RecvError::Lagged(_)) => {}
                    _ => return,
                }
            }
        }
    }

    /// One that is ready and has the archive, as far as any does.
    pub(crate) fn any_host(&self) -> Option<Name> {
        self.feeds
            .with_role(Role::Host)
            .into_iter()
            .max_by_key(|(name, feed)| {
                (feed.is_ready(), self.placement.load_of(name).is_some_and(|load| load.has_archive))
            })
            .map(|(name, _)| name)
    }

    /// Waits for hosts to clear away what has been deleted or has left them, and returns those that do not in time.
    pub(crate) async fn await_clearing(self: &Arc<Self>, id: &SandboxId) -> Result<Vec<Post>> {
        let (mut removals, deadline) = (self.removals.subscribe(), Instant::now() + REMOVAL_TIMEOUT);
        loop {
            let id = id.clone();
            let hosts = self.transact(move |tx| tx.hosts_clearing(&id)).await?;
            let feeds = Vec::from_iter(hosts.iter().filter_map(|host| self.feeds.of(host, Role::Host)));
            let is_any_there = join_all(feeds.iter().map(|feed| feed.is_soon_ready())).await.contains(&true);
            if !is_any_there || timeout_at(deadline, removals.changed()).await.is_err() {
                return Ok(feeds.iter().map(|feed| feed.post.clone()).collect());
            }
        }
    }
}

fn make_missing_keys(tx: &Tx<'_>, state: &StateDir, is_cluster: bool) -> Result<()> {
    first_key::adopt(tx, state, is_cluster)?;
    tx.authority(Purpose::Previews)?;
    tx.authority(Purpose::Interception)?;
    tx.authority(Purpose::Ssh)?;
    if tx.signing_keys()?.is_empty() {
        tx.sign_with(&tx.add_signing_key()?)?;
    }
    Ok(())
}
