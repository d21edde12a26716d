//! Locks for writable secrets: one gateway at a time may use such a secret, and control stores the value that the
//! gateway's plugin rotates it to.
//!
//! Using a refresh token twice locks its owner out. So a lock never expires: its holder may have the only copy of the
//! next token.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use porthole_config::{Name, ScopedName};
use porthole_wire::Role;
use porthole_wire::plugins::StoredSecret;
use porthole_wire::watch::{GatewayChange, OutstandingItem};
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::watch::{Grant, Watchers, messages, unconfirmed};
use crate::write_queue::WriteQueue;

/// Longer than a gateway waits for a lock.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(12);

pub(crate) struct SecretLocks {
    queue: Arc<WriteQueue>,
    watchers: Arc<Watchers>,
    locks: Mutex<HashMap<ScopedName, Lock>>,
}

#[derive(Default)]
struct Lock {
    waiters: Arc<tokio::sync::Mutex<()>>,
    holder: Holder,
}

#[derive(Clone, Default, PartialEq)]
enum Holder {
    /// A previous leader may have granted the lock.
    #[default]
    Unknown,
    Nobody,
    /// This machine's gateway has not confirmed releasing the lock.
    Machine(Name),
}

impl SecretLocks {
    pub(crate) fn new(queue: &Arc<WriteQueue>) -> Self {
        Self { queue: Arc::clone(queue), watchers: Arc::clone(queue.watchers()), locks: Mutex::default() }
    }

    /// Frees the lock of a secret that has been set through the API. No gateway can then have a newer value.
    pub(crate) fn reset(&self, name: &ScopedName) {
        self.set_holder(name, Holder::Nobody);
    }

    fn holder(&self, name: &ScopedName) -> Holder {
        self.locks.lock().get(name).map(|lock| lock.holder.clone()).unwrap_or_default()
    }

    fn set_holder(&self, name: &ScopedName, holder: Holder) {
        self.locks.lock().entry(name.clone()).or_default().holder = holder;
    }

    /// Grants or refuses a gateway's request for a lock. Other requests wait until that gateway releases the lock.
    pub(crate) async fn grant_lock(self: Arc<Self>, machine: Name, tag: u64, name: ScopedName) {
        let respond = |refusal| {
            self.watchers.send(&machine, &[GatewayChange::SecretLock { tag, name: name.clone(), refusal }])
        };
        if !self.watchers.may_replace(&machine, &name) {
            return drop(respond(Some("no sandbox on this host may replace it".into())));
        }
        let waiters = Arc::clone(&self.locks.lock().entry(name.clone()).or_default().waiters);
        let Ok(_turn) = timeout(QUEUE_TIMEOUT, waiters.lock()).await else { return };
        if let Err(error) = self.await_release(&machine, &name).await {
            return drop(respond(Some(error.to_string())));
        }
        self.set_holder(&name, Holder::Machine(machine.clone()));
        let is_done = unconfirmed(respond(None)).await.is_empty();
        self.set_holder(&name, if is_done { Holder::Nobody } else { Holder::Machine(machine.clone()) });
    }

    /// Stores a rotated value, if a sandbox on the gateway's host may replace the secret, or the gateway holds the lock.
    pub(crate) async fn store(&self, machine: Name, secret: StoredSecret) -> Result<()> {
        if self.watchers.may_replace(&machine, &secret.name)
            || self.holder(&secret.name) == Holder::Machine(machine.clone())
        {
            let secret = secret.clone();
            let stored = self.queue.commit(move |tx, changes| {
                tx.rotate_secret(&secret)?;
                changes.update_secret(tx, &secret.name)
            });
            stored.await?;
        } else {
            tracing::warn!(%machine, secret = %secret.name.name, "ignored a gateway's new value for a secret that it may not replace");
        }
        self.watchers.send(&machine, &[GatewayChange::RotationReceived(secret)]);
        Ok(())
    }

    /// Waits until no gateway holds the lock. Any rotated value has then been stored, and precedes the grant on every
    /// watch stream.
    async fn await_release(&self, requester: &Name, name: &ScopedName) -> Result<()> {
        let mut machines = match self.holder(name) {
            Holder::Unknown => self.possible_holders(name).await?,
            Holder::Nobody => BTreeSet::new(),
            Holder::Machine(machine) => [machine].into(),
        };
        // The requester's draining predecessor may be using the secret: it needed no lock while it was the only gateway.
        machines.insert(requester.clone());
        let gateways = machines.iter().filter_map(|machine| self.watchers.of(machine, Role::Gateway));
        let asked =
            Vec::from_iter(gateways.map(|gateway| gateway.ask_about(OutstandingItem::Secret(name.clone()))));
        match unconfirmed(asked).await.first() {
            None => Ok(()),
            Some(gateway) => Err(Error::Conflict(format!(
                "the {gateway} may have a newer value, and does not respond: bring it back, remove its machine, or set the secret again"
            ))),
        }
    }

    async fn possible_holders(&self, name: &ScopedName) -> Result<BTreeSet<Name>> {
        let mut holders = BTreeSet::new();
        for (machine, gateway) in self.watchers.with_role(Role::Gateway) {
            // The grants of a gateway that is disconnected may be unknown, so read them from the store.
            let may_hold = if gateway.is_ready() {
                self.watchers.may_replace(&machine, name)
            } else {
                let (machine, writable) = (machine.clone(), Grant::Rotation(name.clone()));
                let found = self.queue.transact(move |tx| {
                    let rows = tx.loaded_sandboxes_on(&machine)?;
                    Ok(rows.iter().any(|row| {
                        messages::grants_of(tx, row).is_ok_and(|grants| grants.contains(&writable))
                    }))
                });
                found.await?
            };
            holders.extend(may_hold.then_some(machine));
        }
        Ok(holders)
    }
}
