//! Fixtures for unit tests: a write queue over a temporary store, and a mock role that reads a watch stream.

use std::sync::Arc;
use std::time::Duration;

use porthole_config::settings::MachineRole;
use porthole_config::{Name, ScopedName};
use porthole_runtime::channel::{self, MAX_FROM_LISTENER, Receiver, Sender};
use porthole_wire::Version;
use porthole_wire::watch::{Report, Update};
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::store::{Labels, MachineRow, Store};
use crate::watch::{EncodedChange, WatchStream, Watchers};
use crate::write_queue::{Publisher, WriteQueue};

/// Only a failing test waits this long.
const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub(crate) fn scoped(text: &str) -> ScopedName {
    ScopedName { tenant: Name::default_tenant(), name: name(text) }
}

/// The machines `a`, `b` and `c`, each with every role.
pub(crate) fn machines() -> Vec<MachineRow> {
    ["a", "b", "c"]
        .map(|machine| MachineRow::new(name(machine), MachineRole::ALL.into(), Labels::new()))
        .into()
}

/// The write queue of a leader on machine `a`. The store is in SQLite, even with group commit.
pub(crate) fn queue(has_group_commit: bool) -> (Arc<WriteQueue>, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let publisher = Publisher::new(Arc::new(Watchers::new(name("a"), true)), None);
    publisher.set_machines(machines());
    let store = Store::open(folder.path(), None).unwrap();
    (Arc::new(WriteQueue::new(store, None, publisher, has_group_commit)), folder)
}

/// One process of a role, subscribed to a watch stream whose changes are of type `C`.
pub(crate) struct MockRole<C> {
    pub(crate) id: u64,
    updates: Receiver<Update<C>>,
    /// Dropping either of these would close the channel.
    _reports: (Sender<Report>, Receiver<Report>),
}

impl<C: DeserializeOwned> MockRole<C> {
    pub(crate) fn subscribe(
        stream: &WatchStream,
        pid: u32,
        version: Version,
        snapshot: Vec<EncodedChange>,
    ) -> Self {
        let (control, role) = tokio::io::duplex(4096);
        let (sender, reports) = channel::over(control, version, MAX_FROM_LISTENER).unwrap();
        let (reporter, updates) = channel::over(role, version, MAX_FROM_LISTENER).unwrap();
        Self {
            id: stream.subscribe(pid, sender, Update { is_snapshot: true, ..Update::of(snapshot) }),
            updates,
            _reports: (reporter, reports),
        }
    }

    /// A process of the newest version that has read and acknowledged an empty snapshot.
    pub(crate) async fn ready(stream: &WatchStream, pid: u32) -> Self {
        let mut role = Self::subscribe(stream, pid, Version::NEWEST, Vec::new());
        role.acknowledge_next(stream).await;
        role
    }

    /// `None` once control has closed the connection.
    pub(crate) async fn next(&mut self) -> Option<Update<C>> {
        tokio::time::timeout(TIMEOUT, self.updates.receive()).await.unwrap().map(|(update, _)| update)
    }

    pub(crate) async fn acknowledge_next(&mut self, stream: &WatchStream) -> Vec<C> {
        let update = self.next().await.unwrap();
        stream.acknowledge(self.id, update.revision);
        update.changes
    }
}

/// Polls a future once, and returns its output if it is ready.
pub(crate) fn poll_once<F: Future + Unpin>(future: &mut F) -> Option<F::Output> {
    futures_util::FutureExt::now_or_never(tokio::task::unconstrained(future))
}
