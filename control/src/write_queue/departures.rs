//! The sandboxes that have just left each host. That host's gateway may still send their last log entries.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use porthole_config::{Name, SandboxId, ScopedName};

use crate::store::SandboxRow;

/// How long a gateway may go on logging the connections that ended with their sandbox.
const GRACE: Duration = Duration::from_secs(60);

/// The sandboxes that have left one host, each with its name and the time at which it left.
type Departures = HashMap<SandboxId, (ScopedName, Instant)>;

#[derive(Default)]
pub(crate) struct RecentDepartures(Mutex<HashMap<Name, Arc<Mutex<Departures>>>>);

impl RecentDepartures {
    pub(crate) fn of(&self, host: &Name) -> Arc<Mutex<Departures>> {
        Arc::clone(self.0.lock().entry(host.clone()).or_default())
    }

    /// Call this only after the host's gateway has sent every entry that it had.
    pub(crate) fn expire(&self, host: &Name) {
        self.of(host).lock().retain(|_, (_, left)| left.elapsed() < GRACE);
    }

    /// Later entries of the tenant's deleted sandboxes are then dropped.
    pub(crate) fn forget(&self, tenant: &Name) {
        self.0
            .lock()
            .values()
            .for_each(|of_host| of_host.lock().retain(|_, (name, _)| name.tenant != *tenant));
    }

    pub(super) fn record(&self, SandboxRow { id, name, host, .. }: SandboxRow) {
        if let Some(host) = host {
            self.of(&host).lock().insert(id, (name, Instant::now()));
        }
    }
}
