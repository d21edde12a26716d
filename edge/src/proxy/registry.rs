//! Keeps what is open, so that a change of policy or a revocation can cut it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use slab::Slab;

use super::exchange::Exchange;
use super::socket::ResetHandle;

pub(crate) enum Resettable {
    Connection(ResetHandle),
    /// A request on a pooled connection, which may serve another request by the time of the cut.
    Exchange(Arc<Exchange>),
}

impl From<ResetHandle> for Resettable {
    fn from(cord: ResetHandle) -> Self {
        Self::Connection(cord)
    }
}

/// One sandbox's connections, each with what it is being used for.
///
/// Enter a connection first and judge it afterwards: then a change either is seen by that judgement
/// or finds the entry.
pub(crate) struct ConnectionRegistry<T>(Arc<Mutex<Slab<(T, Resettable)>>>);

/// Dropping it strikes the connection from the ledger.
pub(crate) struct Registration<T> {
    ledger: ConnectionRegistry<T>,
    key: usize,
}

impl<T> Default for ConnectionRegistry<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> ConnectionRegistry<T> {
    pub(crate) fn register(&self, target: impl Into<Resettable>, purpose: T) -> Registration<T> {
        Registration { key: self.lock().insert((purpose, target.into())), ledger: Self(Arc::clone(&self.0)) }
    }

    pub(crate) fn len(&self) -> usize {
        self.lock().len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.lock().is_empty()
    }

    pub(crate) fn reset_where(&self, is_forbidden: impl Fn(&T) -> bool) {
        for (_, (_, target)) in self.lock().iter().filter(|(_, (purpose, _))| is_forbidden(purpose)) {
            match target {
                Resettable::Connection(cord) => cord.reset(),
                Resettable::Exchange(exchange) => exchange.cut(),
            }
        }
    }

    /// Resets every connection, but lets a response that has already arrived whole go on to its client.
    pub(crate) fn disconnect_all(&self) {
        for (_, (_, target)) in self.lock().iter() {
            match target {
                Resettable::Connection(cord) => cord.reset(),
                Resettable::Exchange(exchange) => exchange.disconnect(),
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Slab<(T, Resettable)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Drop for Registration<T> {
    fn drop(&mut self) {
        self.ledger.lock().remove(self.key);
    }
}
