//! The gateway: each sandbox's DNS server, and the transparent proxy that is its only route out.
//!
//! The gateway identifies a sandbox by the slot whose socket the traffic arrives on (`slots`), and hands the
//! traffic to `dns`, `udp` or `tcp`. HTTP goes on to `requests`. A host that is allowed by name is dialled by
//! name (`upstream`), never at the address that the guest chose.

mod approval_queue;
mod approvals;
mod connection;
mod dhcp;
mod dns;
mod egress_attempt;
mod firewall_log;
mod injection;
mod log_sender;
mod logins;
mod requests;
mod sandbox;
mod secret_rotation;
mod shared;
mod slots;
mod state_files;
mod tcp;
mod token_ledger;
mod tokens;
mod udp;
mod updater;
mod upstream;

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;
use porthole_cluster::{HostClient, LogClient, Membership, watch_client};
use porthole_config::HostName;
use porthole_config::settings::Settings;
use porthole_runtime::drain::RoleProcess;
use porthole_runtime::{StateDir, drain};
use porthole_wire::Role;
use tokio::sync::Notify;

use self::log_sender::LogSender;
use self::secret_rotation::Rotations;
use self::shared::SharedState;
use self::slots::Slots;
use self::state_files::StateFiles;
use self::updater::Updater;
use self::upstream::Dialer;
use crate::proxy::Workers;
use crate::proxy::plugins::PluginRegistry;

pub struct Gateway {
    dialer: Dialer,
    state_files: StateFiles,
    preview_domain: HostName,
    membership: Option<Arc<Membership>>,
}

impl Gateway {
    /// Reads the root certificates and the resolver configuration, before the process drops its privileges.
    pub fn prepare(settings: &Settings, state: &StateDir) -> Result<Self> {
        porthole_plugin_host::Runtime::prepare();
        Ok(Self {
            dialer: Dialer::new(settings)?,
            state_files: StateFiles::new(state.of(Role::Gateway)),
            preview_domain: settings.edge.domain.clone(),
            membership: Membership::open(settings, state, Role::Gateway)?,
        })
    }

    pub fn run(self, process: &RoleProcess) -> LocalBoxFuture<'_, Result<()>> {
        Box::pin(self.serve(process))
    }

    async fn serve(self, process: &RoleProcess) -> Result<()> {
        let Self { dialer, state_files, preview_domain, membership } = self;
        let shared = Arc::new(SharedState {
            dialer,
            sandboxes: Default::default(),
            issuer: Default::default(),
            host: HostClient::default(),
            plugins: PluginRegistry::default(),
            rotations: Rotations::default(),
            approvals: Arc::default(),
            tokens: Arc::default(),
            workers: Workers::start(None)?,
            log_collected: Notify::new(),
        });
        let (synced, is_synced) = tokio::sync::watch::channel(false);
        let slots = Slots::new(Arc::clone(&shared), is_synced);
        shared.host.connect({
            let slots = slots.clone();
            move |event| slots.handle(event)
        });
        let standby = LogClient::default();
        membership.clone().map(|membership| tokio::spawn(standby.clone().keep_connected(membership)));
        let log = LogSender::new(Arc::clone(&shared), standby);
        let updater =
            Updater::new(Arc::clone(&shared), slots.clone(), state_files, log, preview_domain, synced);
        let drained = async {
            drain::draining().await;
            slots.finish_dns_queries().await;
            process.release_and_drain().await;
            shared.log_collected.notified().await;
        };
        tokio::select! {
            never = watch_client::follow(updater, membership.as_deref(), || process.ready()) => never,
            () = drained => Ok(()),
        }
    }
}
