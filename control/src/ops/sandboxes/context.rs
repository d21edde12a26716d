//! The state that operations on sandboxes share.

use std::collections::HashSet;
use std::sync::Arc;

use porthole_config::ScopedName;
use tokio::sync::watch;

use crate::error::Result;
use crate::hosts::Hosts;
use crate::log_collector::LogCollector;
use crate::store::SandboxRow;
use crate::write_queue::WriteQueue;

pub(crate) struct Sandboxes {
    pub(crate) queue: Arc<WriteQueue>,
    pub(crate) hosts: Arc<Hosts>,
    pub(crate) collector: Arc<LogCollector>,
    /// The names of the sandboxes that are being created.
    claimed_names: watch::Sender<HashSet<ScopedName>>,
}

/// Releases its names when dropped.
pub(super) struct NameClaim<'a>(&'a Sandboxes, Vec<ScopedName>);

impl Sandboxes {
    pub(crate) fn new(hosts: Arc<Hosts>, collector: Arc<LogCollector>) -> Self {
        Self { queue: Arc::clone(&hosts.queue), hosts, collector, claimed_names: watch::Sender::default() }
    }

    /// Reads a sandbox's row. If the sandbox is being created, first waits for the creation to succeed or fail.
    pub(super) async fn created(&self, name: ScopedName) -> Result<SandboxRow> {
        let _ = self.claimed_names.subscribe().wait_for(|claimed| !claimed.contains(&name)).await;
        self.queue.transact(move |tx| tx.sandbox(&name)).await
    }

    /// Waits until all the names are free and takes them together, so that two creations cannot deadlock.
    pub(super) async fn claim(&self, names: Vec<ScopedName>) -> NameClaim<'_> {
        let mut changes = self.claimed_names.subscribe();
        let take = |claimed: &mut HashSet<_>| {
            let are_free = names.iter().all(|name| !claimed.contains(name));
            claimed.extend(names.iter().filter(|_| are_free).cloned());
            are_free
        };
        while !self.claimed_names.send_if_modified(take) {
            let _ = changes.changed().await;
        }
        NameClaim(self, names)
    }
}

impl Drop for NameClaim<'_> {
    fn drop(&mut self) {
        self.0.claimed_names.send_modify(|claimed| self.1.iter().for_each(|name| _ = claimed.remove(name)));
    }
}
