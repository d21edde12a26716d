//! The names of sandboxes that are being made. Whatever else is asked of such a name waits for the outcome.

use std::collections::HashSet;

use porthole_config::ScopedName;
use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct Creations(watch::Sender<HashSet<ScopedName>>);

/// Dropping it lets the next one have the names.
pub(crate) struct Claim<'a>(&'a Creations, Vec<ScopedName>);

impl Creations {
    /// Takes all at once, so that no two wait for each other.
    pub(crate) async fn claim(&self, names: Vec<ScopedName>) -> Claim<'_> {
        let mut changes = self.0.subscribe();
        let take = |taken: &mut HashSet<_>| {
            let are_free = names.iter().all(|name| !taken.contains(name));
            taken.extend(names.iter().filter(|_| are_free).cloned());
            are_free
        };
        while !self.0.send_if_modified(take) {
            let _ = changes.changed().await;
        }
        Claim(self, names)
    }

    pub(crate) async fn wait_for(&self, name: &ScopedName) {
        let _ = self.0.subscribe().wait_for(|taken| !taken.contains(name)).await;
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|taken| self.1.iter().for_each(|name| _ = taken.remove(name)));
    }
}
