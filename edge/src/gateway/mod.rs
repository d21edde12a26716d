//! The gateway: a sandbox's DNS server and its only way out.
//!
//! A sandbox is known by the slot whose socket its traffic arrives on. What is allowed by name is
//! dialled by name, never at the address that the guest chose.

mod book;
mod budgets;
mod connection;
mod credentials;
mod datagrams;
mod dhcp;
mod directory;
mod dns;
mod half_close;
mod hello;
mod inject;
mod interception;
mod internal;
mod internet;
mod link;
mod opening;
mod outbound_proxy;
mod rejections;
mod requests;
mod rotations;
mod sandbox;
mod services;
mod slots;
mod synthetic_addresses;
mod trip;

use std::sync::Arc;

use anyhow::Result;
use porthole_cluster::{HostClient, Membership, watch_client};
use porthole_config::settings::Settings;
use porthole_runtime::drain::RoleProcess;
use porthole_runtime::{StateDir, drain};
use porthole_wire::Role;
use tokio::sync::Notify;

use self::directory::Directory;
use self::internet::Internet;
use self::rotations::Rotations;
use self::slots::Slots;
use crate::proxy::Workers;
use crate::proxy::plugins::PluginStore;

pub struct Gateway {
    internet: Internet,
    directory: Directory,
    membership: Option<Arc<Membership>>,
}

/// What every connection can reach.
struct Shared {
    internet: Internet,
    directory: Directory,
    host: HostClient,
    kit: PluginStore,
    rotations: Rotations,
    workers: Workers,
    /// Told each time that control asks for the log and has it all.
    is_collected: Notify,
}

impl Gateway {
    /// Reads the roots and resolvers, while the process can still read anything.
    pub fn prepare(settings: &Settings, state: &StateDir) -> Result<Self> {
        porthole_plugin_host::Runtime::prepare();
        Ok(Self {
            internet: Internet::new(settings)?,
            directory: Directory::new(state.of(Role::Gateway), settings.edge.domain.clone()),
            membership: Membership::open(settings, state, Role::Gateway)?,
        })
    }

    pub async fn run(self, process: &RoleProcess) -> Result<()> {
        let Self { internet, directory, membership } = self;
        let shared = Arc::new(Shared {
            internet,
            directory,
            host: HostClient::default(),
            kit: PluginStore::default(),
            rotations: Rotations::default(),
            workers: Workers::start(None)?,
            is_collected: Notify::new(),
        });
        let (informed, is_informed) = tokio::sync::watch::channel(false);
        let slots = Slots::new(Arc::clone(&shared), is_informed);
        shared.host.connect({
            let slots = slots.clone();
            move |notice| slots.heed(notice)
        });
        let updater = directory::Updater::new(Arc::clone(&shared), slots.clone(), informed);
        let begin = async {
            drain::draining().await;
            slots.finish_look_ups().await;
            process.release_and_drain().await;
            shared.is_collected.notified().await;
        };
        tokio::select! {
            never = watch_client::follow(updater, membership.as_deref(), || process.ready()) => never,
            () = begin => Ok(()),
        }
    }
}
