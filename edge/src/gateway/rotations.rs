//! Secrets that plugins replace, such as refresh tokens that work only once.
//!
//! A plugin uses one under a lock that control grants to one gateway at a time. The new value is used at once, and
//! offered to control until it is stored. Only then does the next gateway get the lock.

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
use porthole_wire::watch::{Report, Subject};
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio::time::{Instant, timeout, timeout_at};

use crate::proxy::plugins::PluginStore;

/// The old value may be dead by now, so past this the request goes on all the same.
const STORE_TIMEOUT: Duration = Duration::from_secs(5);
/// It leaves a plugin's call the time for one fetch, which must not be cut off once it has spent a token.
const LOCK_TIMEOUT: Duration = Duration::from_secs(12);
/// For a gateway that needs no lock. It asks only so as to have heard what its predecessor stored last.
const SOLE_GATEWAY_TIMEOUT: Duration = Duration::from_secs(1);
/// For so long a refusal is repeated, so that the calls in line do not each wait in vain.
const REFUSAL_KEPT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Rotations {
    /// The kit's secrets change only while this is being modified.
    state: watch::Sender<State>,
    turns: papaya::HashMap<ScopedName, Arc<Mutex<Option<Refusal>>>>,
}

#[derive(Default)]
struct State {
    control: Option<Sender<Report>>,
    away_since: Option<Instant>,
    is_cluster: bool,
    locks: HashMap<ScopedName, Phase>,
    /// A replaced gateway does not end while it has any.
    unstored: HashMap<ScopedName, (StoredSecret, Work)>,
    outstanding: Outstanding,
}

#[derive(Clone, PartialEq)]
enum Phase {
    Requested { tag: u64 },
    Held,
    Refused(String),
}

type Refusal = (Instant, String);

/// Dropping it gives the lock up, or the request for it.
pub(super) struct SecretLock {
    name: ScopedName,
    state: watch::Sender<State>,
    turn: OwnedMutexGuard<Option<Refusal>>,
    _work: Work,
}

impl Rotations {
    /// When this succeeds, the kit has the secret's latest value. The error says why another gateway may be using it.
    pub(super) async fn lock(&self, name: &ScopedName) -> Result<SecretLock, String> {
        let turn = Arc::clone(self.turns.pin().get_or_insert_with(name.clone(), Arc::default));
        let turn = turn.lock_owned().await;
        if let Some((_, reason)) = turn.as_ref().filter(|(when, _)| when.elapsed() < REFUSAL_KEPT) {
            return Err(reason.clone());
        }
        let mut lock =
            SecretLock { name: name.clone(), state: self.state.clone(), turn, _work: drain::work() };
        match self.request(name).await {
            Err(reason) if !self.is_sole_gateway() => {
                Err(lock.turn.insert((Instant::now(), reason)).1.clone())
            }
            _ => {
                self.state.send_modify(|state| state.set_phase(name, Some(Phase::Held)));
                Ok(lock)
            }
        }
    }

    /// What has been set from outside since `read` was read stands.
    pub(super) async fn rotate(&self, kit: &PluginStore, read: &StoredSecret, value: Secret) {
        self.state.send_modify(|state| {
            // The kit has none if its last sandbox here has just left, and other hosts still need the new value.
            let current = kit.secret(&read.name);
            let rotated = StoredSecret { value, ..current.as_deref().unwrap_or(read).clone() };
            if rotated.generation == read.generation {
                current.iter().for_each(|_| kit.put_secret(rotated.clone()));
                state.unstored.insert(read.name.clone(), (rotated, drain::work()));
                state.publish(&read.name);
                state.offer();
            }
        });
        let mut state = self.state.subscribe();
        if timeout(STORE_TIMEOUT, state.wait_for(|state| !state.unstored.contains_key(&read.name)))
            .await
            .is_err()
        {
            tracing::warn!(secret = %read.name.name, "a rotated secret is only in memory until control is back");
        }
    }

    /// Applies what control says, but keeps a value that control has not heard of yet.
    pub(super) fn apply(&self, kit: &PluginStore, change: PluginChange, control: &Sender<Report>) {
        let PluginChange::Secret(mut told) = change else {
            return kit.apply(change, control);
        };
        self.state.send_modify(|state| {
            let name = told.name.clone();
            match state.unstored.get(&name) {
                Some((own, _)) if own.generation == told.generation && !is_same(own, &told) => {
                    told.value = own.value.clone()
                }
                _ => _ = state.unstored.remove(&name),
            }
            kit.put_secret(told);
            state.publish(&name);
        });
    }

    pub(super) fn note_receipt(&self, received: &StoredSecret) {
        self.state.send_modify(|state| {
            state.unstored.retain(|_, (own, _)| !is_same(own, received));
            state.publish(&received.name);
        });
    }

    pub(super) fn note_answer(&self, tag: u64, name: &ScopedName, refusal: Option<String>) {
        self.state.send_modify(|state| {
            if state.locks.get(name) == Some(&Phase::Requested { tag }) {
                state.set_phase(name, Some(refusal.map_or(Phase::Held, Phase::Refused)));
            }
        });
    }

    /// For a new watch stream. Open requests are put to the next control, as they must be in a reload.
    pub(super) fn connect(&self, kit: &PluginStore, control: &Sender<Report>, is_cluster: bool) {
        self.state.send_modify(|state| {
            (state.control, state.away_since) = (Some(control.clone()), None);
            (state.outstanding, state.is_cluster) = (kit.outstanding.clone(), is_cluster);
            for name in Vec::from_iter(state.locks.keys().chain(state.unstored.keys()).cloned()) {
                state.publish(&name);
                state.ask(&name);
            }
        });
    }

    pub(super) fn disconnect(&self) {
        self.state.send_modify(|state| {
            state.control = None;
            state.away_since.get_or_insert_with(Instant::now);
        });
    }

    /// Sends control the values that it has not stored yet.
    pub(super) fn offer(&self) {
        self.state.borrow().offer();
    }

    async fn request(&self, name: &ScopedName) -> Result<(), String> {
        // By chance, since every gateway process of this machine hears the answers.
        let requested = Phase::Requested { tag: RandomState::new().hash_one(()) };
        self.state.send_modify(|state| {
            state.set_phase(name, Some(requested.clone()));
            state.ask(name);
        });
        let began = self.state.borrow().away_since.unwrap_or_else(Instant::now);
        let deadline = began + if self.is_sole_gateway() { SOLE_GATEWAY_TIMEOUT } else { LOCK_TIMEOUT };
        let mut state = self.state.subscribe();
        let answered =
            timeout_at(deadline, state.wait_for(|state| state.locks.get(name) != Some(&requested)));
        match answered.await.ok().and_then(|state| state.ok()?.locks.get(name).cloned()) {
            Some(Phase::Held) => Ok(()),
            Some(Phase::Refused(reason)) => Err(reason),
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
    fn ask(&mut self, name: &ScopedName) {
        match (&self.control, self.locks.get(name)) {
            (Some(control), Some(&Phase::Requested { tag })) if control.version() >= Version::V2 => {
                send(control, &Report::LockSecret { tag, name: name.clone() })
            }
            // A control of version 1 has no locks to grant.
            (Some(_), Some(Phase::Requested { .. })) => self.set_phase(name, Some(Phase::Held)),
            _ => {}
        }
    }

    fn offer(&self) {
        if let Some(control) = &self.control {
            self.unstored.values().for_each(|(secret, _)| send(control, &Report::Rotated(secret.clone())));
        }
    }

    fn set_phase(&mut self, name: &ScopedName, phase: Option<Phase>) {
        match phase {
            Some(phase) => self.locks.insert(name.clone(), phase),
            None => self.locks.remove(name),
        };
        self.publish(name);
    }

    /// This is how control learns whether the lock is free.
    fn publish(&self, name: &ScopedName) {
        let is_in_use = self.locks.get(name) == Some(&Phase::Held) || self.unstored.contains_key(name);
        let has_locks = self.control.as_ref().is_none_or(|control| control.version() >= Version::V2);
        self.outstanding.set(Subject::Secret(name.clone()), is_in_use && has_locks);
    }
}

impl Drop for SecretLock {
    fn drop(&mut self) {
        self.state.send_modify(|state| state.set_phase(&self.name, None));
    }
}

/// Without waiting, so that no older value overtakes a newer one. All is sent again on the next stream.
fn send(control: &Sender<Report>, report: &Report) {
    control.try_send(report).unwrap_or_else(|_| control.hang_up());
}

fn is_same(one: &StoredSecret, other: &StoredSecret) -> bool {
    (&one.name, one.generation, one.value.expose()) == (&other.name, other.generation, other.value.expose())
}
