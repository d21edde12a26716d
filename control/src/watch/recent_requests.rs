//! Asks the edges for the requests that they have served for a sandbox.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use porthole_config::preview::RecentRequest;
use porthole_config::{Name, SandboxId};
use porthole_wire::Role;
use porthole_wire::watch::EdgeChange;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::watchers::Watchers;

const TIMEOUT: Duration = Duration::from_secs(2);

/// An edge's machine, and its requests.
type Answer = (Name, Vec<RecentRequest>);

pub(crate) struct RecentRequests {
    watchers: Arc<Watchers>,
    next_tag: AtomicU64,
    queries: Mutex<Vec<(u64, mpsc::Sender<Answer>)>>,
}

impl RecentRequests {
    pub(crate) fn new(watchers: Arc<Watchers>) -> Self {
        Self { watchers, next_tag: AtomicU64::new(0), queries: Mutex::default() }
    }

    /// Oldest first. Leaves out an edge that does not answer in time.
    pub(crate) async fn collect(&self, id: SandboxId) -> Vec<RecentRequest> {
        let edges = self.watchers.with_role(Role::Edge).into_iter().map(|(machine, _)| machine);
        let mut awaited: HashSet<_> =
            edges.filter(|machine| self.watchers.is_ready(machine, [Role::Edge])).collect();
        let (tag, (sender, mut answers)) =
            (self.next_tag.fetch_add(1, Ordering::Relaxed), mpsc::channel(awaited.len() + 1));
        self.queries.lock().push((tag, sender));
        self.watchers.broadcast(&[EdgeChange::ListRequests { tag, id }]);

        let mut all = Vec::new();
        let receive = async {
            while !awaited.is_empty()
                && let Some((machine, requests)) = answers.recv().await
            {
                awaited.remove(&machine);
                all.extend(requests);
            }
        };
        let _ = timeout(TIMEOUT, receive).await;
        drop(answers);
        self.queries.lock().retain(|(_, sender)| !sender.is_closed());
        all.sort_by_key(|request: &RecentRequest| request.time);
        all.split_off(all.len().saturating_sub(RecentRequest::KEPT))
    }

    pub(crate) fn on_answer(&self, machine: Name, tag: u64, requests: Vec<RecentRequest>) {
        if let Some((_, sender)) = self.queries.lock().iter().find(|(own, _)| *own == tag) {
            let _ = sender.try_send((machine, requests));
        }
    }
}
