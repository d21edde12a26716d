//! A role's links to the hosts that it has needed so far.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use porthole_config::Name;
use tokio::task::AbortHandle;

use crate::{HostClient, HostEvent, Membership};

type Heed = dyn Fn(&Name, HostEvent) + Send + Sync;

/// Dropping it hangs up on all.
pub struct HostClients {
    membership: Option<Arc<Membership>>,
    links: Mutex<HashMap<Name, (HostClient, AbortHandle)>>,
    heed: Arc<Heed>,
}

impl HostClients {
    pub fn new(
        membership: Option<Arc<Membership>>,
        heed: impl Fn(&Name, HostEvent) + Send + Sync + 'static,
    ) -> Self {
        let hosts = Self { membership, links: Mutex::default(), heed: Arc::new(heed) };
        if hosts.membership.is_none() {
            hosts.link(&Name::first_machine());
        }
        hosts
    }

    /// A new link is carried by the caller's runtime.
    pub fn link(&self, host: &Name) -> HostClient {
        let connect = || {
            let (link, heed, name) = (HostClient::default(), Arc::clone(&self.heed), host.clone());
            let notify = move |notice| heed(&name, notice);
            let task = match self.membership.clone().filter(|membership| membership.name() != *host) {
                Some(membership) => link.connect_to(membership, host.clone(), notify),
                None => link.connect(notify),
            };
            (link, task)
        };
        self.lock().entry(host.clone()).or_insert_with(connect).0.clone()
    }

    /// For when its machine has been heard from another way, which can be a little before the link is up again.
    pub fn expect_return(&self, host: &Name) {
        if let Some((link, _)) = self.lock().get(host) {
            link.expect_return();
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Name, (HostClient, AbortHandle)>> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for HostClients {
    fn drop(&mut self) {
        self.lock().values().for_each(|(_, task)| task.abort());
    }
}
