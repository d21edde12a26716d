//! The control role: it serves the HTTP API, is the only user of the store, and tells the other roles
//! what they must know. Also here is the client through which the command line uses that API.

pub mod client;
pub mod model;

mod acme;
mod api;
mod compiler;
mod creations;
mod dashboard;
mod error;
mod feed;
mod history;
mod identity;
mod json_stream;
mod log;
mod random;
mod removal;
mod roles;
mod seal;
mod server;
mod service;
mod shelf;
mod sources;
mod space;
mod store;
mod vetting;
mod views;

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::{Context, Result};
use porthole_config::settings::Settings;
use porthole_wire::channel::Listener;
use porthole_wire::tenure::Tenure;
use porthole_wire::{Role, StateDir, tls, write_atomically};
use rustls::sign::CertifiedKey;
use tokio::task::{JoinSet, block_in_place};

pub use crate::vetting::vet_injection;

use crate::service::Service;
use crate::store::{Address, Purpose, backup, transfer};

pub struct Control {
    settings: Settings,
    state: StateDir,
    api: TcpListener,
    address: Option<Address>,
    certificate: Option<Arc<CertifiedKey>>,
    acme: Option<acme::Client>,
}

impl Control {
    /// Reads the operator's files, while the process is still allowed to.
    pub fn prepare(settings: &Settings, state: &StateDir, api: TcpListener) -> Result<Self> {
        Ok(Self {
            acme: settings.acme.as_ref().map(acme::Client::new).transpose()?,
            certificate: settings
                .api
                .certificate
                .as_ref()
                .map(|files| tls::read_certificate(&files.chain, &files.key))
                .transpose()?,
            address: Address::of(&settings.store)?,
            settings: settings.clone(),
            state: state.clone(),
            api,
        })
    }

    pub async fn run(self, roles: Listener, tenure: &Tenure) -> Result<()> {
        let Self { settings, state, api, address, certificate, acme } = self;
        let service = Arc::new(block_in_place(|| Service::open(settings, address, &state))?);
        let serve = async {
            let (settings, authority) =
                (&service.settings.api, service.transact(|tx| tx.authority(Purpose::Previews)).await?);
            write_atomically(&state.api_root(), authority.certificate.as_bytes())?;
            let tls = settings.has_tls().then(|| identity::acceptor(settings, certificate, authority));
            let url = format!(
                "{}://{}\n",
                if tls.is_some() { "https" } else { "http" },
                reachable(settings.listen.0)
            );
            write_atomically(&state.api_url(), url.as_bytes())?;

            let mut chores =
                JoinSet::from_iter(acme.map(|client| acme::keep_renewed(Arc::clone(&service), client)));
            chores.spawn(log::keep_collecting(Arc::clone(&service)));
            chores.spawn(shelf::keep_recalling_due(Arc::clone(&service)));
            chores.spawn(history::keep_recording(Arc::clone(&service)));
            sources::follow_all(&service).await?;
            tenure.ready();
            tokio::select! {
                () = server::serve(tokio::net::TcpListener::from_std(api)?, tls, &service) => {}
                ended = roles.serve(|caller| drop(tokio::spawn(roles::serve(caller, Arc::clone(&service))))) => ended?,
            }
            chores.shutdown().await;
            anyhow::Ok(())
        };
        let served = serve.await;
        // Also after a failure, since closing the store blocks.
        block_in_place(|| service.release());
        served?;
        tenure.make_way().await;
        Ok(())
    }
}

/// For when control is not running.
pub fn restore(state: &StateDir, backup: impl Read, delete_newer: bool) -> Result<()> {
    backup::restore_at_rest(&state.of(Role::Control), backup, delete_newer)
}

/// For when control is not running. It blocks, and returns how many rows there were.
pub fn move_store(state: &StateDir, settings: &Settings) -> Result<u64> {
    let address =
        Address::of(&settings.store)?.context("these settings have no [store] url to move it to")?;
    transfer::move_to_postgres(&state.of(Role::Control), &address)
}

fn own_addresses() -> Vec<IpAddr> {
    if_addrs::get_if_addrs().unwrap_or_default().iter().map(if_addrs::Interface::ip).collect()
}

/// Where a client on this machine finds a listener.
pub(crate) fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    address
}
