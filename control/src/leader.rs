//! The state of control while it is the leader, grouped by concern. Outside a cluster, control is always the leader.
//!
//! Only the entry points see the whole of this state: the API's handlers, and the sessions of roles. They pass each
//! operation the parts that it needs.

use std::sync::Arc;

use porthole_cluster::Membership;
use tokio::task::JoinSet;

use crate::acme::{AcmeClient, Renewals};
use crate::cluster::registration;
use crate::credentials::provisioning;
use crate::disk_reserve::DiskReserve;
use crate::hosts::Hosts;
use crate::installation::Installation;
use crate::log::Log;
use crate::log_collector::LogCollector;
use crate::metrics_history::{self, MetricsHistory};
use crate::ops::sandboxes::Sandboxes;
use crate::ops::{cold_sandboxes, deletion};
use crate::plugin_loader::PluginLoader;
use crate::resolver::Resolver;
use crate::revocation;
use crate::secrets::rotation::SecretLocks;
use crate::secrets::sources::SecretSources;
use crate::store::Store;
use crate::watch::Watchers;
use crate::write_queue::{Publisher, WriteQueue};

pub(crate) struct Leader {
    pub(crate) installation: Arc<Installation>,
    /// `None` outside a cluster.
    pub(crate) membership: Option<Arc<Membership>>,
    pub(crate) queue: Arc<WriteQueue>,
    pub(crate) reserve: DiskReserve,
    pub(crate) hosts: Arc<Hosts>,
    pub(crate) sandboxes: Sandboxes,
    pub(crate) collector: Arc<LogCollector>,
    pub(crate) plugins: PluginLoader,
    pub(crate) resolver: Resolver,
    pub(crate) secret_sources: Arc<SecretSources>,
    pub(crate) secret_locks: Arc<SecretLocks>,
    pub(crate) renewals: Arc<Renewals>,
    pub(crate) history: Arc<MetricsHistory>,
}

impl Leader {
    /// Takes over a store that this process has opened exclusively. Blocks.
    pub(crate) fn open(
        mut store: Store,
        installation: Arc<Installation>,
        membership: Option<Arc<Membership>>,
    ) -> anyhow::Result<Self> {
        let Installation { settings, state, postgres, .. } = &*installation;
        let is_cluster = membership.is_some();
        store.transact(|tx| provisioning::create_missing_keys(tx, state, is_cluster))?;
        let machine = store.transact(|tx| registration::register_self(tx, membership.as_deref(), state))?;
        let machines = store.transact(|tx| deletion::delete_half_created(tx).and_then(|()| tx.machines()))?;
        let log = Log::open(&installation.folder(), postgres.as_ref(), settings.log.max_size)?;

        let publisher = Publisher::new(Arc::new(Watchers::new(machine, is_cluster)), membership.clone());
        publisher.set_machines(machines);
        let (compiler, reserve) = (Arc::clone(&store.compiler), DiskReserve::of(&installation.folder()));
        let queue = Arc::new(WriteQueue::new(store, publisher, postgres.is_some()));
        let hosts = Arc::new(Hosts::new(&queue, membership.clone()));
        let collector = Arc::new(LogCollector::new(log, Arc::clone(&queue), reserve.clone()));
        Ok(Self {
            sandboxes: Sandboxes::new(Arc::clone(&hosts), Arc::clone(&collector)),
            plugins: PluginLoader { queue: Arc::clone(&queue), compiler },
            resolver: Resolver::new(Arc::clone(queue.watchers())),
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

    pub(crate) fn spawn_background_tasks(&self, acme: Option<Arc<AcmeClient>>) -> JoinSet<()> {
        let mut tasks =
            JoinSet::from_iter(acme.map(|client| Arc::clone(&self.renewals).keep_renewed(client)));
        tasks.spawn(Arc::clone(&self.collector.log).keep_trimming());
        tasks.spawn(cold_sandboxes::keep_loading_due(Arc::clone(&self.hosts)));
        tasks.spawn(metrics_history::keep_recording(Arc::clone(&self.history)));
        tasks.spawn(revocation::keep_tracking_predecessors(Arc::clone(self.queue.watchers())));
        tasks
    }

    /// Releases the store and the roles to the next leader. Blocks.
    pub(crate) fn release(&self) {
        self.queue.close();
        self.secret_sources.stop();
        self.queue.watchers().disconnect_all();
    }
}
