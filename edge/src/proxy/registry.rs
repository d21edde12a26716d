//! A registry of open connections, so that a policy change or a revocation can reset those that it forbids.

use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;
use smart_default::SmartDefault;

use super::exchange::Exchange;
use super::socket::ResetHandle;

#[derive(derive_more::From)]
pub(crate) enum Resettable {
    Connection(ResetHandle),
    /// One request on a pooled connection. A reset spares the connection if it has since gone to another request.
    Exchange(Arc<Exchange>),
}

/// One sandbox's open connections, each with its purpose `T`.
///
/// Register a connection before checking that it is allowed. A concurrent change is then either seen by the check, or
/// finds the registration and resets the connection.
#[derive(SmartDefault)]
pub(crate) struct ConnectionRegistry<T>(Arc<Mutex<Slab<(T, Resettable)>>>);

/// Removes the connection from its registry when dropped.
pub(crate) struct Registration<T> {
    registry: ConnectionRegistry<T>,
    key: usize,
}

impl<T> ConnectionRegistry<T> {
    pub(crate) fn register(&self, target: impl Into<Resettable>, purpose: T) -> Registration<T> {
        let key = self.0.lock().insert((purpose, target.into()));
        Registration { key, registry: Self(Arc::clone(&self.0)) }
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub(crate) fn reset_where(&self, is_forbidden: impl Fn(&T) -> bool) {
        for (_, (_, target)) in self.0.lock().iter().filter(|(_, (purpose, _))| is_forbidden(purpose)) {
            match target {
                Resettable::Connection(handle) => handle.reset(),
                Resettable::Exchange(exchange) => exchange.reset(),
            }
        }
    }

    /// Resets every upstream connection, but lets a response that has fully arrived go on to its client.
    pub(crate) fn disconnect_all(&self) {
        for (_, (_, target)) in self.0.lock().iter() {
            match target {
                Resettable::Connection(handle) => handle.reset(),
                Resettable::Exchange(exchange) => exchange.disconnect(),
            }
        }
    }
}

impl<T> Drop for Registration<T> {
    fn drop(&mut self) {
        self.registry.0.lock().remove(self.key);
    }
}
