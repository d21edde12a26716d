//! Rotation of secrets by plugins, such as refresh tokens that work only once.
//!
//! A plugin uses such a secret under a lock that control grants to one gateway at a time. The gateway uses
//! the new value at once, and resends the value until control has stored it. Only then can another gateway
//! get the lock.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use porthole_cluster::watch_client::Outstanding;
use porthole_config::{ScopedName, Secret};
use porthole_runtime::channel::Sender;
use porthole_runtime::drain::Work;
use porthole_runtime::{drain, predecessors};
use porthole_wire::Version;
use porthole_wire::plugins::{PluginChange, StoredSecret};
use porthole_wire::watch::{OutstandingItem, Report};
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio::time::{Instant, timeout, timeout_at};

use crate::proxy::plugins::PluginRegistry;

/// How long a request waits for control to store a new value. The request then continues anyway, since the
/// old value may already be invalid.
const STORE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait for the lock. Short enough to leave the plugin's call time for one fetch, which must not
/// be cancelled after it has used up a token.
const LOCK_TIMEOUT: Duration = Duration::from_secs(12);
/// How long the only gateway waits for the lock. It needs no lock, and asks only to receive the last value
/// that the previous gateway process stored.
const SOLE_GATEWAY_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a refused lock is cached, so that queued calls do not each wait for a timeout.
const REFUSAL_CACHE_TTL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Rotations {
    /// The plugin registry's secrets are changed only inside `send_modify` on this state, which serves as their
    /// mutex.
    state: watch::Sender<State>,
    /// One mutex for each secret, which queues this process's calls and caches the last refusal.
    local_locks: papaya::HashMap<ScopedName, Arc<Mutex<Option<Refusal>>>>,
}

#[derive(Default)]
struct State {
    control: Option<Sender<Report>>,
    disconnected_since: Option<Instant>,
    is_cluster: bool,
    locks: HashMap<ScopedName, LockState>,
    /// Rotated values that control has not stored yet. Each `Work` keeps a draining gateway from exiting.
    unstored: HashMap<ScopedName, (StoredSecret, Work)>,
    outstanding: Outstanding,
}

#[derive(Clone, PartialEq)]
enum LockState {
    Requested { tag: u64 },
    Held,
    Refused(String),
}

type Refusal = (Instant, String);

/// Dropping this guard releases the lock, or cancels the request for the lock.
pub(super) struct SecretLock {
    name: ScopedName,
    state: watch::Sender<State>,
    local_guard: OwnedMutexGuard<Option<Refusal>>,
    _work: Work,
}

impl Rotations {
    /// Locks a secret. On success the plugin registry has the secret's latest value. The error says why another
    /// gateway may be using the secret.
    pub(super) async fn lock(&self, name: &ScopedName) -> Result<SecretLock, String> {
        let local_guard = Arc::clone(self.local_locks.pin().get_or_insert_with(name.clone(), Arc::default));
        let local_guard = local_guard.lock_owned().await;
        if let Some((_, reason)) = local_guard.as_ref().filter(|(when, _)| when.elapsed() < REFUSAL_CACHE_TTL)
        {
            return Err(reason.clone());
        }
        let mut lock =
            SecretLock { name: name.clone(), state: self.state.clone(), local_guard, _work: drain::work() };
        match self.request(name).await {
            Err(reason) if !self.is_sole_gateway() => {
                Err(lock.local_guard.insert((Instant::now(), reason)).1.clone())
            }
            _ => {
                self.state.send_modify(|state| state.set_lock_state(name, Some(LockState::Held)));
                Ok(lock)
            }
        }
    }

    /// Replaces a secret's value, unless a user has set the secret since the plugin read `read`.
    pub(super) async fn rotate(&self, plugins: &PluginRegistry, read: &StoredSecret, value: Secret) {
        self.state.send_modify(|state| {
            // The registry lacks the secret if its last sandbox has just left this host. Other hosts still need
            // the new value.
            let current = plugins.secret(&read.name);
            let rotated = StoredSecret { value, ..current.as_deref().unwrap_or(read).clone() };
            if rotated.generation == read.generation {
                current.iter().for_each(|_| plugins.put_secret(rotated.clone()));
                state.unstored.insert(read.name.clone(), (rotated, drain::work()));
                state.publish(&read.name);
                state.send_unstored();
            }
        });
        let mut state = self.state.subscribe();
        let stored = state.wait_for(|state| !state.unstored.contains_key(&read.name));
        if timeout(STORE_TIMEOUT, stored).await.is_err() {
            tracing::warn!(secret = %read.name.name, "a rotated secret is only in memory until control is back");
        }
    }

    /// Applies a change from control, but keeps a rotated value that control has not stored yet.
    pub(super) fn apply(&self, plugins: &PluginRegistry, change: PluginChange, control: &Sender<Report>) {
        let PluginChange::Secret(mut received) = change else {
            return plugins.apply(change, control);
        };
        self.state.send_modify(|state| {
            let name = received.name.clone();
            let is_newer = |rotated: &StoredSecret| {
                rotated.generation == received.generation && !is_same(rotated, &received)
            };
            match state.unstored.get(&name) {
                Some((rotated, _)) if is_newer(rotated) => received.value = rotated.value.clone(),
                _ => _ = state.unstored.remove(&name),
            }
            plugins.put_secret(received);
            state.publish(&name);
        });
    }

    pub(super) fn on_stored(&self, received: &StoredSecret) {
        self.state.send_modify(|state| {
            state.unstored.retain(|_, (rotated, _)| !is_same(rotated, received));
            state.publish(&received.name);
        });
    }

    pub(super) fn on_lock_response(&self, tag: u64, name: &ScopedName, refusal: Option<String>) {
        self.state.send_modify(|state| {
            if state.locks.get(name) == Some(&LockState::Requested { tag }) {
                state.set_lock_state(name, Some(refusal.map_or(LockState::Held, LockState::Refused)));
            }
        });
    }

    /// Called for each new watch stream. Pending lock requests are sent again, since a reload replaces
    /// control too.
    pub(super) fn connect(&self, plugins: &PluginRegistry, control: &Sender<Report>, is_cluster: bool) {
        self.state.send_modify(|state| {
            (state.control, state.disconnected_since) = (Some(control.clone()), None);
            (state.outstanding, state.is_cluster) = (plugins.outstanding().clone(), is_cluster);
            for name in Vec::from_iter(state.locks.keys().chain(state.unstored.keys()).cloned()) {
                state.publish(&name);
                state.send_request(&name);
            }
        });
    }

    pub(super) fn disconnect(&self) {
        self.state.send_modify(|state| {
            state.control = None;
            state.disconnected_since.get_or_insert_with(Instant::now);
        });
    }

    /// Sends control the values that it has not stored yet.
    pub(super) fn send_unstored(&self) {
        self.state.borrow().send_unstored();
    }

    async fn request(&self, name: &ScopedName) -> Result<(), String> {
        // The tag is random, since every gateway process on this machine receives the responses.
        let requested = LockState::Requested { tag: RandomState::new().hash_one(()) };
        self.state.send_modify(|state| {
            state.set_lock_state(name, Some(requested.clone()));
            state.send_request(name);
        });
        let start = self.state.borrow().disconnected_since.unwrap_or_else(Instant::now);
        let deadline = start + if self.is_sole_gateway() { SOLE_GATEWAY_TIMEOUT } else { LOCK_TIMEOUT };
        let mut state = self.state.subscribe();
        let responded =
            timeout_at(deadline, state.wait_for(|state| state.locks.get(name) != Some(&requested)));
        match responded.await.ok().and_then(|state| state.ok()?.locks.get(name).cloned()) {
            Some(LockState::Held) => Ok(()),
            Some(LockState::Refused(reason)) => Err(reason),
            _ => Err("control has not granted it in time".into()),
        }
    }

    fn is_sole_gateway(&self) -> bool {
        !self.state.borrow().is_cluster
            && !drain::is_draining()
            && predecessors::running().borrow().is_empty()
    }
}

impl State {
    fn send_request(&mut self, name: &ScopedName) {
        match (&self.control, self.locks.get(name)) {
            (Some(control), Some(&LockState::Requested { tag })) if control.version() >= Version::V2 => {
                send(control, &Report::LockSecret { tag, name: name.clone() })
            }
            // A control of version 1 has no locks to grant.
            (Some(_), Some(LockState::Requested { .. })) => self.set_lock_state(name, Some(LockState::Held)),
            _ => {}
        }
    }

    fn send_unstored(&self) {
        if let Some(control) = &self.control {
            self.unstored.values().for_each(|(secret, _)| send(control, &Report::Rotated(secret.clone())));
        }
    }

    fn set_lock_state(&mut self, name: &ScopedName, lock_state: Option<LockState>) {
        match lock_state {
            Some(lock_state) => self.locks.insert(name.clone(), lock_state),
            None => self.locks.remove(name),
        };
        self.publish(name);
    }

    /// Marks the secret as outstanding while it is locked or unstored, which tells control that the lock is
    /// not free.
    fn publish(&self, name: &ScopedName) {
        let is_in_use = self.locks.get(name) == Some(&LockState::Held) || self.unstored.contains_key(name);
        let has_locks = self.control.as_ref().is_none_or(|control| control.version() >= Version::V2);
        self.outstanding.set(OutstandingItem::Secret(name.clone()), is_in_use && has_locks);
    }
}

impl Drop for SecretLock {
    fn drop(&mut self) {
        self.state.send_modify(|state| state.set_lock_state(&self.name, None));
    }
}

/// Sends without waiting, so that an older value cannot overtake a newer value. If the queue is full, the
/// stream is closed, and everything is sent again on the next stream.
fn send(control: &Sender<Report>, report: &Report) {
    control.try_send(report).unwrap_or_else(|_| control.close());
}

fn is_same(one: &StoredSecret, other: &StoredSecret) -> bool {
    (&one.name, one.generation, one.value.expose()) == (&other.name, other.generation, other.value.expose())
}
