//! The control role: serves the HTTP API, is the only user of the store, and sends each change to the other roles.
//!
//! The layers, from the top: `election`, `roles`, `e2b` and `http` are the entry points. They call `ops`, which commits
//! through `write_queue` to `store`, and publishes to the roles through `watch`. An entry point commits only its own
//! bookkeeping directly: authentication and audit entries, snapshots, and the reports that are merely stored.

mod acme;
mod api_certificates;
mod auth;
mod backup_key_file;
mod cluster;
mod credentials;
mod disk_reserve;
mod e2b;
mod election;
mod error;
mod held_requests;
mod host_cache;
mod host_calls;
mod http;
mod images;
mod installation;
mod leader;
mod local_addresses;
mod log;
mod log_collector;
mod metrics_history;
mod name_claims;
mod ops;
mod placement;
mod plugin_loader;
mod random;
mod roles;
mod secrets;
mod status_recorder;
mod store;
mod watch;
mod write_queue;

#[cfg(test)]
mod testing;

use std::io::Read;
use std::net::TcpListener;
use std::sync::{Arc, Once};

use anyhow::{Context, Result};
use futures_util::future::LocalBoxFuture;
use porthole_api::backup_keys::BackupKeys;
use porthole_cluster::{Membership, watch_client};
use porthole_config::settings::Settings;
use porthole_images::registry::Dialer;
use porthole_runtime::channel::Listener;
use porthole_runtime::drain::{self, RoleProcess};
use porthole_runtime::oidc::Provider;
use porthole_runtime::{StateDir, outbound, tls};
use porthole_wire::Role;
use tokio::task::{JoinSet, block_in_place};

use crate::acme::AcmeClient;
use crate::api_certificates::ApiCertificates;
use crate::auth::revocation;
use crate::cluster::registration;
use crate::credentials::provisioning;
use crate::disk_reserve::DiskReserve;
use crate::e2b::E2b;
use crate::election::draining_control::DrainingControl;
use crate::election::standby::Standby;
use crate::election::{heartbeat, leader_port};
use crate::error::Error;
use crate::http::{ApiListener, Server};
use crate::installation::Installation;
use crate::leader::Leader;
use crate::log::export::Exporter;
use crate::ops::{cold_sandboxes, dashboard_sessions, deletion, snapshot_archive};
use crate::store::{PostgresConfig, Store, backup, transfer};

pub struct Control {
    installation: Arc<Installation>,
    listener: ApiListener,
    acme: Option<Arc<AcmeClient>>,
    /// In a cluster: the membership, and the port on which the leader serves the other machines.
    cluster: Option<(Arc<Membership>, TcpListener)>,
}

impl Control {
    /// Reads the operator's files, so call this before dropping privileges. `members` is the cluster port.
    pub fn prepare(
        settings: &Settings,
        state: &StateDir,
        api: TcpListener,
        members: Option<TcpListener>,
    ) -> Result<Self> {
        let cluster = Membership::open(settings, state, Role::Control)?.zip(members);
        let mut postgres = PostgresConfig::of(&settings.store)?;
        postgres.iter_mut().for_each(|postgres| postgres.is_contested = cluster.is_some());
        let acme = settings.acme.as_ref().map(AcmeClient::new).transpose()?.map(Arc::new);
        let api_certificates = ApiCertificates::new(&settings.api, state)?;
        let registry_dialer = Dialer::new(&settings.gateway)?;
        let resolver = outbound::resolver(&settings.gateway)?;
        let approval_webhook = settings.approvals.as_ref().map(|approvals| {
            let roots = tls::roots_with(&settings.gateway.extra_roots)?;
            anyhow::Ok((approvals.webhook.0.0.clone(), tls::http_client(tls::client_config(roots))))
        });
        let approval_webhook = approval_webhook.transpose()?;
        let sign_in = settings.edge.oidc.as_ref().and_then(|oidc| {
            let callback = format!("{}{}", oidc.dashboard.as_ref()?.url, http::sign_in::CALLBACK);
            Some(Provider::new(oidc, settings, callback))
        });
        let sign_in = sign_in.transpose()?;
        let log_exporter = Exporter::new(settings)?;
        let (settings, state) = (settings.clone(), state.clone());
        let installation = Arc::new(Installation {
            settings,
            state,
            postgres,
            api_certificates,
            registry_dialer,
            resolver,
            approval_webhook,
            log_exporter,
            sign_in,
        });
        Ok(Self { listener: ApiListener::new(api, Arc::clone(&installation)), installation, acme, cluster })
    }

    pub fn run(self, roles: Listener, process: &RoleProcess) -> LocalBoxFuture<'_, Result<()>> {
        Box::pin(self.serve(roles, process))
    }

    async fn serve(self, roles: Listener, process: &RoleProcess) -> Result<()> {
        let is_ready = Once::new();
        let ready = || is_ready.call_once(|| process.ready());
        DiskReserve::of(&self.installation.folder()).make_room();
        tokio::spawn(self.listener.connections.clone().keep_sweeping());
        while let Some(store) = self.await_store(&roles, ready).await? {
            match self.lead(store, &roles, ready).await {
                Ok(()) => break,
                Err(error) if self.cluster.is_some() && is_store_unavailable(&error) => {
                    tracing::warn!("{error:#}; this control is no longer the leader")
                }
                Err(error) => return Err(error),
            }
        }
        // Close the roles' socket. A role that connected now would wait in this process's backlog, and miss the
        // successor.
        drop(roles);
        let membership = self.cluster.as_ref().map(|(membership, _)| &**membership);
        tokio::select! {
            () = process.release_and_drain() => Ok(()),
            never = watch_client::follow(DrainingControl, membership, || {}) => never,
        }
    }

    /// Opens the store, and in a cluster serves as a standby until then. Returns `None` if the process drains first.
    async fn await_store(&self, roles: &Listener, ready: impl FnOnce()) -> Result<Option<Store>> {
        let Self { installation, listener, cluster, .. } = self;
        let postgres = &installation.postgres;
        let has_joined = |(membership, _): &&(Arc<Membership>, _)| membership.identity().is_some();
        let Some(((membership, members), postgres)) =
            cluster.as_ref().filter(has_joined).zip(postgres.as_ref())
        else {
            let opened = block_in_place(|| Store::open(&installation.folder(), postgres.as_ref()));
            let advice = "cannot found a cluster (any control but the first needs `porthole join`)";
            return if cluster.is_some() { opened.context(advice) } else { opened }.map(Some);
        };
        let members = tokio::net::TcpListener::from_std(members.try_clone()?)?;
        tokio::select! {
            store = Standby { membership, installation, listener }.serve(postgres, members, ready) => store.map(Some),
            failure = roles.serve(drop) => Ok(failure.map(|()| None)?),
            () = drain::draining() => Ok(None),
        }
    }

    /// Serves as the leader until the process drains or, in a cluster, the store is lost.
    async fn lead(&self, store: Store, roles: &Listener, ready: impl FnOnce()) -> Result<()> {
        let (membership, members) =
            self.cluster.as_ref().map(|(membership, members)| (Arc::clone(membership), members)).unzip();
        let leader = Arc::new(block_in_place(|| self.take_over(store, membership))?);
        let serve = async {
            provisioning::install_roots(&leader.queue, &self.installation).await?;
            let mut tasks = self.spawn_background_tasks(&leader);
            leader.secret_sources.follow_all().await?;
            let e2b = E2b::new(&leader);
            tasks.spawn(e2b::run_background_tasks(Arc::clone(&e2b)));
            let api = Server::new(&leader, &self.listener, |guards| e2b::router(e2b, guards));
            let members =
                members.map(|members| tokio::net::TcpListener::from_std(members.try_clone()?)).transpose()?;
            let serve_members = async {
                let Some(members) = members else { return std::future::pending().await };
                tracing::info!("this control is the leader");
                leader_port::serve(members, &leader, &api).await
            };
            ready();
            tokio::select! {
                served = api.serve(&self.listener, serve_members) => served?,
                ended = roles.serve(|caller| drop(tokio::spawn(roles::serve_local(caller, Arc::clone(&leader))))) => ended?,
                lost = heartbeat::run(&leader.queue, leader.membership.as_ref()), if self.cluster.is_some() => return Err(lost.into()),
            }
            tasks.shutdown().await;
            anyhow::Ok(())
        };
        let served = serve.await;
        // Release explicitly, even after a failure, because closing the store blocks and must not happen in a drop on
        // an async thread.
        block_in_place(|| leader.release());
        served
    }

    /// Prepares a store that this process has opened exclusively. Blocks.
    fn take_over(&self, mut store: Store, membership: Option<Arc<Membership>>) -> Result<Leader> {
        let state = &self.installation.state;
        store.transact(|tx| provisioning::create_missing_keys(tx, state, membership.is_some()))?;
        let machine = store.transact(|tx| registration::register_self(tx, membership.as_deref(), state))?;
        if membership.is_some() {
            store.transact(|tx| tx.keep_positions_of(watch::snapshots::this_build()))?;
        }
        let machines = store.transact(|tx| deletion::delete_half_created(tx).and_then(|()| tx.machines()))?;
        Leader::new(store, machine, machines, Arc::clone(&self.installation), membership)
    }

    fn spawn_background_tasks(&self, leader: &Leader) -> JoinSet<()> {
        let renew = |client| Arc::clone(&leader.renewals).keep_renewed(client);
        let mut tasks = JoinSet::from_iter(self.acme.clone().map(renew));
        tasks.spawn(Arc::clone(&leader.collector.log).keep_trimming());
        if let Some(exporter) = self.installation.log_exporter.clone() {
            tasks.spawn(exporter.keep_exporting(Arc::clone(&leader.collector.log), false));
        }
        tasks.spawn(cold_sandboxes::keep_loading_due(Arc::clone(&leader.hosts)));
        tasks.spawn(images::collector::keep_collecting(
            Arc::clone(&leader.hosts),
            leader.settings().images.keep_unused,
        ));
        tasks.spawn(snapshot_archive::keep_uploading(Arc::clone(&leader.hosts)));
        tasks.spawn(dashboard_sessions::keep_revoking_expired(Arc::clone(&leader.queue)));
        tasks.spawn(metrics_history::keep_recording(Arc::clone(&leader.history)));
        tasks.spawn(revocation::keep_tracking_predecessors(Arc::clone(leader.queue.watchers())));
        tasks
    }
}

/// Restores a backup while control is not running.
pub fn restore(
    state: &StateDir,
    backup: impl Read,
    recovery_keys: BackupKeys,
    delete_newer: bool,
) -> Result<()> {
    let folder = state.of(Role::Control);
    let keys = backup_key_file::load(&folder)?.and(recovery_keys);
    backup::restore_offline(&folder, backup, keys.identities(), delete_newer)
}

/// Moves the store and the log to PostgreSQL while control is not running. Blocks, and returns the store's number of
/// rows.
pub fn move_store(state: &StateDir, settings: &Settings) -> Result<u64> {
    let postgres =
        PostgresConfig::of(&settings.store)?.context("these settings have no [store] url to move it to")?;
    let folder = state.of(Role::Control);
    let rows = transfer::move_to_postgres(&folder, &postgres)?;
    log::open_postgres(&folder, &postgres)
        .context("the store has moved, and the next start moves the log")?;
    Ok(rows)
}

/// Whether the state folder's own SQLite store has any sandbox or snapshot. Control must not be running.
pub fn has_sandboxes(state: &StateDir) -> Result<bool> {
    transfer::has_sandboxes(&state.of(Role::Control))
}

fn is_store_unavailable(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Unavailable(_)))
}
