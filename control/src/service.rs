//! Joins the store to the roles: a change is committed, published, and then waited for.

use std::borrow::Cow;
use std::fs;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use porthole_config::plugin::{Digest, Setup};
use porthole_config::settings::Settings;
use porthole_config::{Host, Name, Port, SandboxId, Secret};
use porthole_plugin_host::{Plugin, Runtime};
use porthole_wire::watch::{EdgeChange, GatewayChange, HostChange, Leads};
use porthole_wire::{HostLink, Notice, Role, StateDir, write_atomically};
use tempfile::TempPath;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::acme::Renewals;
use crate::compiler::Compiler;
use crate::creations::Creations;
use crate::error::{Error, Result};
use crate::feed::{Feed, Pending};
use crate::history::History;
use crate::log::Log;
use crate::model::Applied;
use crate::sources::{self, Followed};
use crate::space::Space;
use crate::store::{Address, Durability, Purpose, Store, Tx, new_api_key};
use crate::views::News;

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
    pub(crate) host_link: HostLink,
    pub(crate) edge: Feed<EdgeChange>,
    pub(crate) gateway: Feed<GatewayChange>,
    pub(crate) host: Feed<HostChange>,
    /// Ticks when the host has cleared a sandbox away, or has left.
    pub(crate) removals: watch::Sender<()>,
    /// Ticks when the store has been written to.
    pub(crate) writes: watch::Sender<u64>,
    pub(crate) creations: Creations,
    /// The gateway's answers, each with the tag of its question.
    pub(crate) resolutions: broadcast::Sender<(u64, Leads)>,
    next_tag: AtomicU64,
    endings: broadcast::Sender<SandboxId>,
    /// The ids of API keys, as they are revoked.
    pub(crate) revocations: broadcast::Sender<String>,
    /// The calls of the API whose answers have not begun.
    pub(crate) calls: TaskTracker,
    pub(crate) slow_calls: TaskTracker,
    pub(crate) history: History,
    pub(crate) space: Space,
    pub(crate) state: StateDir,
    pub(crate) address: Option<Address>,
    /// Cancelled when the store has been left to a successor.
    pub(crate) released: CancellationToken,
    store: Mutex<Option<Store>>,
}

impl Service {
    /// Blocks.
    pub(crate) fn open(
        settings: Settings,
        address: Option<Address>,
        state: &StateDir,
    ) -> anyhow::Result<Self> {
        let space = Space::of(&state.of(Role::Control));
        space.make_room();
        let mut store = Store::open(&state.of(Role::Control), address.as_ref())?;
        store.transact(|tx| make_missing_keys(tx, state))?;
        store.transact(|tx| tx.delete_half_made_sandboxes().and(tx.delete_nameless_snapshots()))?;
        let (endings, host_link) = (broadcast::Sender::new(QUEUED_ENDINGS), HostLink::default());
        host_link.connect({
            let endings = endings.clone();
            move |notice| {
                if let Notice::Unwired { sandbox } = notice {
                    let _ = endings.send(sandbox);
                }
            }
        });
        Ok(Self {
            log: Log::open(&state.of(Role::Control), address.as_ref(), settings.log.max_size)?,
            resolutions: broadcast::Sender::new(QUEUED_RESOLUTIONS),
            next_tag: AtomicU64::new(0),
            settings,
            compiler: Arc::clone(&store.compiler),
            followed: Followed::default(),
            host_link,
            creations: Creations::default(),
            writes: watch::Sender::default(),
            endings,
            renewals: Renewals::default(),
            edge: Feed::new(Role::Edge),
            gateway: Feed::new(Role::Gateway),
            host: Feed::new(Role::Host),
            removals: watch::Sender::default(),
            revocations: broadcast::Sender::new(QUEUED_ENDINGS),
            calls: TaskTracker::new(),
            slow_calls: TaskTracker::new(),
            history: History::default(),
            space,
            state: state.clone(),
            address,
            released: CancellationToken::new(),
            store: Mutex::new(Some(store)),
        })
    }

    /// Runs `work` with the store to itself.
    pub(crate) async fn with_store<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &mut Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let service = Arc::clone(self);
        let work = move || {
            let mut store = service.store.lock().unwrap_or_else(PoisonError::into_inner);
            let store = store.as_mut().ok_or(Error::Retired)?;
            // An outage may have left it open which of two keys the store is sealed with.
            let result = store.finish_rotation().and_then(|()| work(&service, store));
            if store.is_in_doubt() {
                tracing::info!("PostgreSQL is back");
                service.hang_up_on_roles();
            }
            service.writes.send_if_modified(|writes| std::mem::replace(writes, store.writes()) != *writes);
            result
        };
        tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::new)?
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
        let restored = self.with_store(move |service, store| {
            store.restore(backup, delete_newer)?;
            service.hang_up_on_roles();
            store.transact(|tx| make_missing_keys(tx, &service.state))?;
            Ok([
                service.edge.publish(Vec::new()),
                service.gateway.publish(Vec::new()),
                service.host.publish(Vec::new()),
            ])
        });
        let unconfirmed = unconfirmed(restored.await?).await;
        self.renewals.look_again();
        sources::follow_all(self).await.map(|()| Applied { result: (), unconfirmed })
    }

    fn hang_up_on_roles(&self) {
        self.edge.hang_up();
        self.gateway.hang_up();
        self.host.hang_up();
    }

    /// A transaction of which no role needs to hear.
    pub(crate) async fn transact<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.with_store(|_, store| store.transact(work)).await
    }

    /// Commits a change and publishes it, but waits for no role.
    pub(crate) async fn commit<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Tx<'_>, &mut News) -> Result<T> + Send + 'static,
    ) -> Result<(T, [Option<Pending>; 3])> {
        self.commit_as(Durability::Now, work).await
    }

    pub(crate) async fn commit_as<T: Send + 'static>(
        self: &Arc<Self>,
        durability: Durability,
        work: impl FnOnce(&Tx<'_>, &mut News) -> Result<T> + Send + 'static,
    ) -> Result<(T, [Option<Pending>; 3])> {
        let publish = move |service: &Self, store: &mut Store| {
            let mut news = News::default();
            let result = store.transact_as(durability, |tx| work(tx, &mut news))?;
            let News { edge, gateway, host } = news;
            let pending = [
                (!edge.is_empty()).then(|| service.edge.publish(edge)),
                (!gateway.is_empty()).then(|| service.gateway.publish(gateway)),
                (!host.is_empty()).then(|| service.host.publish(host)),
            ];
            Ok((result, pending))
        };
        self.with_store(publish).await
    }

    /// Commits a change, and returns when the roles that it concerns have put it in force.
    pub(crate) async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Tx<'_>, &mut News) -> Result<T> + Send + 'static,
    ) -> Result<Applied<T>> {
        let (result, pending) = self.commit(work).await?;
        Ok(Applied { result, unconfirmed: unconfirmed(pending.into_iter().flatten()).await })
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

    /// Waits until the store has every status that the host has reported so far.
    pub(crate) async fn catch_up_with_host(&self) {
        if self.host.status().ready {
            let _ = timeout(REPORTS_TIMEOUT, self.host.publish(Vec::new()).confirmed()).await;
        }
    }

    /// Where the gateway would find a host.
    pub(crate) async fn resolve(&self, host: Host, port: Port) -> Leads {
        let (tag, mut answers) =
            (self.next_tag.fetch_add(1, Ordering::Relaxed), self.resolutions.subscribe());
        self.gateway.publish(vec![GatewayChange::Resolve { tag, host, port }]);
        let answer = async {
            while let Ok((answered, leads)) = answers.recv().await {
                if answered == tag {
                    return leads;
                }
            }
            Leads::default()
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

    /// Whether the host clears a deleted sandbox away in time.
    pub(crate) async fn is_removed(self: &Arc<Self>, id: &SandboxId) -> Result<bool> {
        let mut removals = self.removals.subscribe();
        let wait = async {
            while self.transact(|tx| tx.departing_sandboxes()).await?.contains(id) {
                if !self.host.is_soon_ready().await || removals.changed().await.is_err() {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        timeout(REMOVAL_TIMEOUT, wait).await.unwrap_or(Ok(false))
    }
}

/// The roles that do not confirm these in time.
async fn unconfirmed(updates: impl IntoIterator<Item = Pending>) -> Vec<Role> {
    let silences = updates.into_iter().map(|pending| async move {
        let role = pending.role;
        (!pending.confirmed().await).then_some(role)
    });
    futures_util::future::join_all(silences).await.into_iter().flatten().collect()
}

/// The file is the truth about the first API key: deleting it gets a new key, and ends the old one.
fn make_missing_keys(tx: &Tx<'_>, state: &StateDir) -> Result<()> {
    let key = match fs::read_to_string(state.api_key()).unwrap_or_default().trim() {
        "" => {
            let key = new_api_key();
            write_atomically(&state.api_key(), format!("{}\n", key.expose()).as_bytes()).map(|()| key)?
        }
        key => Secret::new(key.into()),
    };
    tx.put_first_key(&key)?;

    tx.authority(Purpose::Previews)?;
    tx.authority(Purpose::Interception)?;
    tx.authority(Purpose::Ssh)?;
    if tx.signing_keys()?.is_empty() {
        tx.sign_with(&tx.add_signing_key()?)?;
    }
    Ok(())
}
