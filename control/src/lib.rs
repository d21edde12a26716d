//! The control role: it serves the HTTP API, is the only user of the store, and tells the other roles
//! what they must know. Also here is the client through which the command line uses that API.

pub mod client;
pub mod model;

mod acme;
mod api;
mod compiler;
mod creations;
mod error;
mod feed;
mod json_stream;
mod log;
mod random;
mod removal;
mod roles;
mod seal;
mod service;
mod shelf;
mod sources;
mod store;
mod vetting;
mod views;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::{Context, Result};
use porthole_config::settings::Settings;
use porthole_wire::channel::Listener;
use porthole_wire::{Role, StateDir, write_atomically};

pub use crate::vetting::vet_injection;

use crate::service::Service;

pub struct Control {
    settings: Settings,
    state: StateDir,
    api: TcpListener,
    roles: Listener,
    acme: Option<acme::Client>,
}

impl Control {
    /// Binds the sockets, while the process is still allowed to.
    pub fn prepare(settings: &Settings, state: &StateDir) -> Result<Self> {
        let address = settings.api.listen.0;
        let api = TcpListener::bind(address).with_context(|| {
            format!("cannot listen on {address}; free that port, or set [api] listen to another")
        })?;
        api.set_nonblocking(true)?;
        let roles = Listener::bind(Role::Control, settings.host.first_uid)?;
        let acme = settings.acme.as_ref().map(acme::Client::new).transpose()?;
        Ok(Self { acme, settings: settings.clone(), state: state.clone(), api, roles })
    }

    pub async fn run(self, ready: impl FnOnce()) -> Result<()> {
        let service = Arc::new(Service::open(self.settings, &self.state)?);
        write_atomically(
            &self.state.api_url(),
            format!("http://{}\n", reachable(self.api.local_addr()?)).as_bytes(),
        )?;
        let api = axum::serve::ListenerExt::tap_io(tokio::net::TcpListener::from_std(self.api)?, |stream| {
            let _ = stream.set_nodelay(true);
        });
        if let Some(client) = self.acme {
            tokio::spawn(acme::keep_renewed(Arc::clone(&service), client));
        }
        tokio::spawn(log::keep_collecting(Arc::clone(&service)));
        tokio::spawn(shelf::keep_recalling_due(Arc::clone(&service)));
        sources::follow_all(&service).await?;
        ready();
        tokio::select! {
            ended = axum::serve(api, api::router(Arc::clone(&service))).into_future() => Ok(ended?),
            ended = self.roles.serve(|caller| drop(tokio::spawn(roles::serve(caller, Arc::clone(&service))))) => Ok(ended?),
        }
    }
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
