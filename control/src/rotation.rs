//! Lets one gateway at a time use a writable secret, and stores what its plugin replaces the value with.
//!
//! A refresh token that is spent twice locks its user out. So a lock is never taken from a gateway on a timeout: the
//! gateway may hold the only copy of the next token.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use porthole_config::{Name, ScopedName};
use porthole_wire::Role;
use porthole_wire::plugins::StoredSecret;
use porthole_wire::watch::{GatewayChange, Subject};
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::feeds::unconfirmed;
use crate::service::Service;
use crate::views;

/// A gateway has given up by then.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(12);

#[derive(Default)]
pub(crate) struct SecretLocks(Mutex<HashMap<ScopedName, Lock>>);

#[derive(Default)]
struct Lock {
    queue: Arc<tokio::sync::Mutex<()>>,
    holder: Holder,
}

#[derive(Clone, Default, PartialEq)]
enum Holder {
    /// An earlier control may have granted the lock.
    #[default]
    Unknown,
    Nobody,
    /// Its gateway has not said that it is done.
    Machine(Name),
}

impl SecretLocks {
    /// For a secret that has been set from outside, so that no gateway can have a newer value.
    pub(crate) fn reset(&self, name: &ScopedName) {
        self.set_holder(name, Holder::Nobody);
    }

    fn holder(&self, name: &ScopedName) -> Holder {
        self.lock().get(name).map(|lock| lock.holder.clone()).unwrap_or_default()
    }

    fn set_holder(&self, name: &ScopedName, holder: Holder) {
        self.lock().entry(name.clone()).or_default().holder = holder;
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<ScopedName, Lock>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Answers a gateway's request for a lock, and keeps the others waiting until it is done.
pub(crate) async fn grant_lock(service: Arc<Service>, machine: Name, tag: u64, name: ScopedName) {
    let locks = &service.secret_locks;
    let answer = |refusal| {
        service.feeds.tell(&machine, &[GatewayChange::SecretLock { tag, name: name.clone(), refusal }])
    };
    if !service.feeds.may_replace(&machine, &name) {
        return drop(answer(Some("no sandbox on this host may replace it".into())));
    }
    let queue = Arc::clone(&locks.lock().entry(name.clone()).or_default().queue);
    let Ok(_turn) = timeout(QUEUE_TIMEOUT, queue.lock()).await else { return };
    if let Err(error) = await_release(&service, &machine, &name).await {
        return drop(answer(Some(error.to_string())));
    }
    locks.set_holder(&name, Holder::Machine(machine.clone()));
    let is_done = unconfirmed(answer(None)).await.is_empty();
    locks.set_holder(&name, if is_done { Holder::Nobody } else { Holder::Machine(machine.clone()) });
}

/// A gateway may replace only what a sandbox on its host may, or could when it was granted the lock.
pub(crate) async fn store(service: &Arc<Service>, machine: Name, secret: StoredSecret) -> Result<()> {
    if service.feeds.may_replace(&machine, &secret.name)
        || service.secret_locks.holder(&secret.name) == Holder::Machine(machine.clone())
    {
        let secret = secret.clone();
        service
            .commit(move |tx, news| tx.rotate_secret(&secret).and_then(|()| news.secret(tx, &secret.name)))
            .await?;
    } else {
        tracing::warn!(%machine, secret = %secret.name.name, "ignored a gateway's new value for a secret that it may not replace");
    }
    service.feeds.tell(&machine, &[GatewayChange::RotationReceived(secret)]);
    Ok(())
}

/// By then a new value has been stored, and is ahead of the grant on every watch stream.
async fn await_release(service: &Arc<Service>, asker: &Name, name: &ScopedName) -> Result<()> {
    let mut machines = match service.secret_locks.holder(name) {
        Holder::Unknown => possible_holders(service, name).await?,
        Holder::Nobody => BTreeSet::new(),
        Holder::Machine(machine) => [machine].into(),
    };
    // The gateway that the asker has replaced needed no grant while it was the only one.
    machines.insert(asker.clone());
    let gateways = machines.iter().filter_map(|machine| service.feeds.of(machine, Role::Gateway));
    let asked = Vec::from_iter(gateways.map(|gateway| gateway.ask_about(Subject::Secret(name.clone()))));
    match unconfirmed(asked).await.first() {
        None => Ok(()),
        Some(silent) => Err(Error::Conflict(format!(
            "the {silent} may have a newer value, and does not answer: bring it back, remove its machine, or set the secret again"
        ))),
    }
}

async fn possible_holders(service: &Arc<Service>, name: &ScopedName) -> Result<BTreeSet<Name>> {
    let mut holders = BTreeSet::new();
    for (machine, gateway) in service.feeds.with_role(Role::Gateway) {
        // One that is away has had no snapshot, from which its secrets would be known.
        let may_hold = if gateway.is_ready() {
            service.feeds.may_replace(&machine, name)
        } else {
            let (machine, writable) = (machine.clone(), (name.clone(), true));
            let found = service.transact(move |tx| {
                let rows = tx.sandboxes_in_use_on(&machine)?;
                Ok(rows
                    .iter()
                    .any(|row| views::secrets_of(tx, row).is_ok_and(|secrets| secrets.contains(&writable))))
            });
            found.await?
        };
        holders.extend(may_hold.then_some(machine));
    }
    Ok(holders)
}
