//! A role's clients for all hosts, each connected on first use.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use porthole_config::Name;
use tokio::task::AbortHandle;

use crate::{HostClient, HostEvent, Membership};

type OnEvent = dyn Fn(&Name, HostEvent) + Send + Sync;

/// Dropping this disconnects from all hosts.
pub struct HostClients {
    membership: Option<Arc<Membership>>,
    clients: Mutex<HashMap<Name, (HostClient, AbortHandle)>>,
    on_event: Arc<OnEvent>,
}

impl HostClients {
    /// `on_event` receives every host's events. Outside a cluster, this connects to the only host at once.
    pub fn new(
        membership: Option<Arc<Membership>>,
        on_event: impl Fn(&Name, HostEvent) + Send + Sync + 'static,
    ) -> Self {
        let hosts = Self { membership, clients: Mutex::default(), on_event: Arc::new(on_event) };
        if hosts.membership.is_none() {
            hosts.link(&Name::first_machine());
        }
        hosts
    }

    /// Returns the client for `host`. A new client's connection runs on the calling task's Tokio runtime.
    pub fn link(&self, host: &Name) -> HostClient {
        let connect = || {
            let (client, on_event, name) = (HostClient::default(), Arc::clone(&self.on_event), host.clone());
            let notify = move |event| on_event(&name, event);
            let task = match self.membership.clone().filter(|membership| membership.name() != *host) {
                Some(membership) => client.connect_remote(membership, host.clone(), notify),
                None => client.connect(notify),
            };
            (client, task)
        };
        self.clients.lock().entry(host.clone()).or_insert_with(connect).0.clone()
    }

    /// Makes calls to `host` wait for it to reconnect instead of failing at once. Use it when the host's machine is
    /// known to be back, which may be shortly before the client has reconnected.
    pub fn expect_reconnect(&self, host: &Name) {
        if let Some((client, _)) = self.clients.lock().get(host) {
            client.activities().host.restart_reconnect_timeout();
        }
    }
}

impl Drop for HostClients {
    fn drop(&mut self) {
        self.clients.lock().values().for_each(|(_, task)| task.abort());
    }
}
