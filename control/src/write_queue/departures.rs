//! The sandboxes that have just left each host. That host's gateway may still send their last log entries.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use porthole_config::{Name, SandboxId, ScopedName};

use crate::mutex::lock;
use crate::store::SandboxRow;

/// How long a gateway may go on logging the connections that ended with their sandbox.
const GRACE: Duration = Duration::from_secs(60);

/// The sandboxes that have left one host, each with its name and the time at which it left.
type Departures = HashMap<SandboxId, (ScopedName, Instant)>;

#[derive(Default)]
pub(crate) struct RecentDepartures(Mutex<HashMap<Name, Arc<Mutex<Departures>>>>);

impl RecentDepartures {
    pub(crate) fn of(&self, host: &Name) -> Arc<Mutex<Departures>> {
        Arc::clone(lock(&self.0).entry(host.clone()).or_default())
    }

    /// Call this only after the host's gateway has sent every entry that it had.
    pub(crate) fn expire(&self, host: &Name) {
        lock(&self.of(host)).retain(|_, (_, left)| left.elapsed() < GRACE);
    }

    pub(super) fn record(&self, SandboxRow { id, name, host, .. }: SandboxRow) {
        if let Some(host) = host {
            lock(&self.of(&host)).insert(id, (name, Instant::now()));
        }
    }
}
