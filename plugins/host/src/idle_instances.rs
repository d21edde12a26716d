//! The instances that plugins have asked to keep. Each serves only the sandbox and the injection that it began with.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::cached_edits::CachedEdits;
use crate::instance::Instance;
use crate::{Grant, InjectionState, SandboxLimits};

pub(crate) const MAX_IDLE: u32 = 128;
/// An instance's memory never shrinks, so one that has held a large body is dropped.
const MAX_MEMORY_BYTES: usize = 2 << 20;
/// An instance holds copies of secrets, which should not long outlive their deletion or rotation.
const MAX_AGE: Duration = Duration::from_secs(60);
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct IdleInstances(Mutex<Idle>);

#[derive(Default)]
struct Idle {
    /// Oldest first.
    entries: VecDeque<Entry>,
    sweeper: Option<JoinHandle<()>>,
}

/// The weak pointers keep their addresses from being reused. An injection's state is specific to the plugin's version,
/// its settings, and the values that users have given its secrets.
struct Entry {
    sandbox: Weak<SandboxLimits>,
    injection: Weak<InjectionState>,
    instance: Instance,
    since: Instant,
}

impl Entry {
    fn serves(&self, grant: &Grant) -> bool {
        self.sandbox.as_ptr() == Arc::as_ptr(&grant.share)
            && self.injection.as_ptr() == Arc::as_ptr(&grant.memory)
    }
}

impl IdleInstances {
    pub(crate) fn take(&self, grant: &Grant) -> Option<Instance> {
        let entries = &mut self.0.lock().entries;
        let position = entries.iter().rposition(|entry| entry.serves(grant))?;
        entries.remove(position).map(|entry| entry.instance)
    }

    pub(crate) fn cached_edits(&self, grant: &Grant) -> Option<Arc<CachedEdits>> {
        self.0.lock().entries.iter().rfind(|entry| entry.serves(grant))?.instance.cached_edits.clone()
    }

    pub(crate) fn put(&'static self, grant: &Grant, instance: Instance) {
        if instance.memory_bytes() > MAX_MEMORY_BYTES || instance.age() > MAX_AGE {
            return;
        }
        let (sandbox, injection) = (Arc::downgrade(&grant.share), Arc::downgrade(&grant.memory));
        let mut idle = self.0.lock();
        let evicted = (idle.entries.len() == MAX_IDLE as usize).then(|| idle.entries.pop_front());
        idle.entries.push_back(Entry { sandbox, injection, instance, since: Instant::now() });
        if idle.sweeper.as_ref().is_none_or(JoinHandle::is_finished) {
            idle.sweeper = Some(tokio::spawn(self.sweep()));
        }
        // Wiping an instance is slow, so the lock is released first.
        drop((idle, evicted));
    }

    async fn sweep(&self) {
        loop {
            tokio::time::sleep(IDLE_TIMEOUT).await;
            let mut idle = self.0.lock();
            // Dropped under the lock, so that the instances never outnumber the places in wasmtime's pool.
            idle.entries.retain(|entry| entry.since.elapsed() < IDLE_TIMEOUT);
            if idle.entries.is_empty() {
                return idle.sweeper = None;
            }
        }
    }
}
