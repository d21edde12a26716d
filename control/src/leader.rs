//! The state of control while it is the leader, grouped by concern. Outside a cluster, control is always the leader.
//!
//! The API's operations may take the whole of this state. The layers below them take only the parts that they need.

use std::sync::Arc;

use porthole_cluster::Membership;
use porthole_config::settings::Settings;
use porthole_config::{Name, ScopedName};

use crate::acme::Renewals;
use crate::auth::call_rates::CallRates;
use crate::disk_reserve::DiskReserve;
use crate::error::Result;
use crate::held_requests::HeldRequests;
use crate::host_calls::Hosts;
use crate::images::progress::Pulls;
use crate::installation::Installation;
use crate::log::Log;
use crate::log_collector::LogCollector;
use crate::metrics_history::MetricsHistory;
use crate::name_claims::NameClaims;
use crate::plugin_loader::PluginLoader;
use crate::secrets::locks::SecretLocks;
use crate::secrets::sources::SecretSources;
use crate::status_recorder::StatusRecorder;
use crate::store::{MachineRow, SandboxRow, Store};
use crate::watch::{RecentRequests, Resolver, Watchers};
use crate::write_queue::{Publisher, WriteQueue};

pub(crate) struct Leader {
    pub(crate) installation: Arc<Installation>,
    /// `None` outside a cluster.
    pub(crate) membership: Option<Arc<Membership>>,
    pub(crate) queue: Arc<WriteQueue>,
    pub(crate) reserve: DiskReserve,
    pub(crate) hosts: Arc<Hosts>,
    pub(crate) statuses: StatusRecorder,
    pub(crate) name_claims: NameClaims,
    pub(crate) call_rates: Arc<CallRates>,
    pub(crate) pulls: Pulls,
    pub(crate) held_requests: Arc<HeldRequests>,
    pub(crate) collector: Arc<LogCollector>,
    pub(crate) plugins: PluginLoader,
    pub(crate) resolver: Resolver,
    pub(crate) recent_requests: RecentRequests,
    pub(crate) secret_sources: Arc<SecretSources>,
    pub(crate) secret_locks: Arc<SecretLocks>,
    pub(crate) renewals: Arc<Renewals>,
    pub(crate) history: Arc<MetricsHistory>,
}

impl Leader {
    /// Builds the state around a store in which this control has registered as `machine`. Blocks.
    pub(crate) fn new(
        store: Store,
        machine: Name,
        machines: Vec<MachineRow>,
        installation: Arc<Installation>,
        membership: Option<Arc<Membership>>,
    ) -> anyhow::Result<Self> {
        let Installation { settings, postgres, .. } = &*installation;
        let log = Log::open(&installation.folder(), postgres.as_ref(), settings.log.max_size)?;

        let watchers = Arc::new(Watchers::new(machine, membership.is_some()));
        let publisher = Publisher::new(watchers, membership.clone());
        publisher.set_machines(machines);
        let (compiler, reserve) = (Arc::clone(&store.compiler), DiskReserve::of(&installation.folder()));
        let queue = Arc::new(WriteQueue::new(store, postgres.clone(), publisher, postgres.is_some()));
        let hosts = Arc::new(Hosts::new(&queue, membership.clone(), settings.images.max_size));
        let collector = Arc::new(LogCollector::new(log, Arc::clone(&queue), reserve.clone()));
        Ok(Self {
            statuses: StatusRecorder::start(Arc::clone(&queue)),
            name_claims: NameClaims::default(),
            call_rates: Arc::default(),
            pulls: Pulls::default(),
            held_requests: Arc::default(),
            plugins: PluginLoader { queue: Arc::clone(&queue), compiler },
            resolver: Resolver::new(Arc::clone(queue.watchers())),
            recent_requests: RecentRequests::new(Arc::clone(queue.watchers())),
            secret_sources: Arc::new(SecretSources::new(Arc::clone(&queue))),
            secret_locks: Arc::new(SecretLocks::new(&queue)),
            renewals: Arc::new(Renewals::new(Arc::clone(&queue), Arc::clone(&installation))),
            history: Arc::default(),
            installation,
            membership,
            queue,
            reserve,
            hosts,
            collector,
        })
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.installation.settings
    }

    /// Reads a sandbox's row. If the sandbox is being created, first waits for the creation to succeed or fail.
    pub(crate) async fn created_sandbox(&self, name: ScopedName) -> Result<SandboxRow> {
        self.name_claims.await_free(&name).await;
        self.queue.read(move |tx| tx.sandbox(&name)).await
    }

    /// Releases the store and the roles to the next leader. Blocks.
    pub(crate) fn release(&self) {
        self.queue.close();
        self.secret_sources.stop();
        self.queue.watchers().disconnect_all();
    }
}
