//! The control role: it serves the HTTP API, is the only user of the store, and tells the other roles
//! what they must know. Also here is the client through which the command line uses that API.

mod acme;
mod addresses;
mod api;
mod backup_key_file;
mod backup_keys;
mod change;
mod cluster;
mod compiler;
mod connections;
mod creations;
mod dashboard;
mod error;
mod feed;
mod feeds;
mod first_key;
mod history;
mod identity;
mod log;
mod migration;
mod news;
mod placement;
mod queue;
mod random;
mod rations;
mod removal;
mod reports;
mod revocation;
mod roles;
mod roots;
mod rotation;
mod seal;
mod server;
mod service;
mod shelf;
mod sources;
mod space;
mod store;
mod views;

use std::io::Read;
use std::net::TcpListener;
use std::sync::{Arc, Once};

use anyhow::{Context, Result};
use porthole_api::backup_keys::BackupKeys;
use porthole_cluster::{Membership, watch_client};
use porthole_config::settings::Settings;
use porthole_runtime::channel::Listener;
use porthole_runtime::drain::RoleProcess;
use porthole_runtime::{StateDir, drain};
use porthole_wire::Role;
use tokio::task::{JoinSet, block_in_place};

use crate::cluster::standby::Standby;
use crate::error::Error;
use crate::server::{Entrance, Server};
use crate::service::Service;
use crate::space::Space;
use crate::store::{Address, Store, backup, transfer};

pub struct Control {
    settings: Settings,
    state: StateDir,
    entrance: Entrance,
    address: Option<Address>,
    acme: Option<Arc<acme::Client>>,
    /// With the port at which the other machines come.
    cluster: Option<(Arc<Membership>, TcpListener)>,
}

impl Control {
    /// Reads the operator's files, while the process is still allowed to. `members` is for a cluster.
    pub fn prepare(
        settings: &Settings,
        state: &StateDir,
        api: TcpListener,
        members: Option<TcpListener>,
    ) -> Result<Self> {
        let (cluster, mut address) =
            (Membership::open(settings, state, Role::Control)?.zip(members), Address::of(&settings.store)?);
        address.iter_mut().for_each(|address| address.is_contested = cluster.is_some());
        Ok(Self {
            acme: settings.acme.as_ref().map(acme::Client::new).transpose()?.map(Arc::new),
            entrance: Entrance::new(api, &settings.api, state)?,
            settings: settings.clone(),
            state: state.clone(),
            address,
            cluster,
        })
    }

    pub async fn run(self, roles: Listener, process: &RoleProcess) -> Result<()> {
        let is_ready = Once::new();
        let ready = || is_ready.call_once(|| process.ready());
        Space::of(&self.state.of(Role::Control)).make_room();
        tokio::spawn(self.entrance.connections.clone().keep_sweeping());
        while let Some(store) = self.await_store(&roles, ready).await? {
            match self.hold_office(store, &roles, ready).await {
                Ok(()) => break,
                Err(error)
                    if self.cluster.is_some()
                        && matches!(error.downcast_ref(), Some(Error::StoreUnavailable(_))) =>
                {
                    tracing::warn!("{error:#}; this control has left office")
                }
                Err(error) => return Err(error),
            }
        }
        // A role that connected now would wait in the backlog, and miss the next control.
        drop(roles);
        let membership = self.cluster.as_ref().map(|(membership, _)| &**membership);
        tokio::select! {
            () = process.release_and_drain() => Ok(()),
            never = watch_client::follow(revocation::ReplacedControl, membership, || {}) => never,
        }
    }

    /// `None` if the process retires first.
    async fn await_store(&self, roles: &Listener, ready: impl FnOnce()) -> Result<Option<Store>> {
        let Self { state, entrance, address, cluster, .. } = self;
        let has_joined = |(membership, _): &&(Arc<Membership>, _)| membership.identity().is_some();
        let Some(((membership, members), address)) =
            cluster.as_ref().filter(has_joined).zip(address.as_ref())
        else {
            let opened = block_in_place(|| Store::open(&state.of(Role::Control), address.as_ref()));
            let advice = "cannot found a cluster (any control but the first needs `porthole join`)";
            return if cluster.is_some() { opened.context(advice) } else { opened }.map(Some);
        };
        let members = tokio::net::TcpListener::from_std(members.try_clone()?)?;
        tokio::select! {
            store = Standby { membership, state, entrance }.serve(address, members, ready) => store.map(Some),
            failure = roles.serve(drop) => Ok(failure.map(|()| None)?),
            () = drain::draining() => Ok(None),
        }
    }

    /// Until the process retires, or, in a cluster, the store is lost.
    async fn hold_office(&self, store: Store, roles: &Listener, ready: impl FnOnce()) -> Result<()> {
        let (membership, members) =
            self.cluster.as_ref().map(|(membership, members)| (Arc::clone(membership), members)).unzip();
        let identity = Arc::clone(&self.entrance.identity);
        let open = || {
            Service::open(
                store,
                self.settings.clone(),
                self.address.clone(),
                &self.state,
                membership,
                identity,
            )
        };
        let service = Arc::new(block_in_place(open)?);
        let serve = async {
            roots::install(&service).await?;
            let mut chores = JoinSet::from_iter(
                self.acme.clone().map(|client| acme::keep_renewed(Arc::clone(&service), client)),
            );
            chores.spawn(log::keep_trimming(Arc::clone(&service)));
            chores.spawn(shelf::keep_recalling_due(Arc::clone(&service)));
            chores.spawn(history::keep_recording(Arc::clone(&service)));
            chores.spawn(revocation::keep_tracking_predecessors(Arc::clone(&service)));
            sources::follow_all(&service).await?;
            let api = Server::new(&service, &self.entrance);
            let members =
                members.map(|members| tokio::net::TcpListener::from_std(members.try_clone()?)).transpose()?;
            let serve_members = async {
                let Some(members) = members else { return std::future::pending().await };
                tracing::info!("this control is in office");
                cluster::port::serve(members, &service, &api).await
            };
            ready();
            tokio::select! {
                served = api.serve(&self.entrance, serve_members) => served?,
                ended = roles.serve(|caller| drop(tokio::spawn(roles::serve_caller(caller, Arc::clone(&service))))) => ended?,
                lost = cluster::keep_office(&service), if service.is_cluster() => return Err(lost.into()),
            }
            chores.shutdown().await;
            anyhow::Ok(())
        };
        let served = serve.await;
        // Also after a failure, since closing the store blocks.
        block_in_place(|| service.release());
        served
    }
}

/// For when control is not running.
pub fn restore(
    state: &StateDir,
    backup: impl Read,
    recovery_keys: BackupKeys,
    delete_newer: bool,
) -> Result<()> {
    let folder = state.of(Role::Control);
    let keys = backup_key_file::load(&folder)?.and(recovery_keys);
    backup::restore_at_rest(&folder, backup, keys.identities(), delete_newer)
}

/// For when control is not running. It blocks, and returns how many rows there were.
pub fn move_store(state: &StateDir, settings: &Settings) -> Result<u64> {
    let address =
        Address::of(&settings.store)?.context("these settings have no [store] url to move it to")?;
    transfer::move_to_postgres(&state.of(Role::Control), &address)
}
