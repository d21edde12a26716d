//! The names of the sandboxes that are being created. A claim keeps other calls from using a half-created sandbox.

use std::collections::HashSet;

use porthole_config::ScopedName;
use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct NameClaims(watch::Sender<HashSet<ScopedName>>);

/// Releases its names when dropped.
pub(crate) struct NameClaim<'a> {
    claims: &'a NameClaims,
    names: Vec<ScopedName>,
}

impl NameClaims {
    /// Waits until no creation claims the name.
    pub(crate) async fn await_free(&self, name: &ScopedName) {
        let _ = self.0.subscribe().wait_for(|claimed| !claimed.contains(name)).await;
    }

    /// Waits until all the names are free and takes them together, so that two creations cannot deadlock.
    pub(crate) async fn claim(&self, names: Vec<ScopedName>) -> NameClaim<'_> {
        let mut changes = self.0.subscribe();
        let take = |claimed: &mut HashSet<_>| {
            let are_free = names.iter().all(|name| !claimed.contains(name));
            claimed.extend(names.iter().filter(|_| are_free).cloned());
            are_free
        };
        while !self.0.send_if_modified(take) {
            let _ = changes.changed().await;
        }
        NameClaim { claims: self, names }
    }
}

impl Drop for NameClaim<'_> {
    fn drop(&mut self) {
        self.claims.0.send_modify(|claimed| self.names.iter().for_each(|name| _ = claimed.remove(name)));
    }
}
