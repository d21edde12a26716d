//! Control's end of one role's watch stream.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use porthole_wire::Role;
use porthole_wire::channel::Sender;
use porthole_wire::watch::Update;
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::model::RoleStatus;

/// Long enough for a role that died to be started again.
const ABSENCE_TOLERATED: Duration = Duration::from_secs(2);
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Subscribe, and publish changes, only while holding the store, so that the order of updates is that of commits.
pub(crate) struct Feed<C> {
    role: Role,
    outlet: Mutex<Outlet<C>>,
    progress: watch::Sender<Progress>,
}

struct Outlet<C> {
    revision: u64,
    subscriber: Option<Sender<Update<C>>>,
}

#[derive(Default)]
struct Progress {
    /// The pid, and the revision of its snapshot.
    subscriber: Option<(u32, u64)>,
    active: u64,
}

/// An update that is on its way.
pub(crate) struct Pending {
    pub(crate) role: Role,
    revision: u64,
    progress: watch::Receiver<Progress>,
}

impl<C: Serialize> Feed<C> {
    pub(crate) fn new(role: Role) -> Self {
        Self {
            role,
            outlet: Mutex::new(Outlet { revision: 0, subscriber: None }),
            progress: watch::Sender::default(),
        }
    }

    /// Takes the place of any earlier subscriber. Returns the snapshot's revision, which names this one.
    pub(crate) fn subscribe(&self, pid: u32, subscriber: Sender<Update<C>>, snapshot: Vec<C>) -> u64 {
        if let Some(former) = self.lock().subscriber.replace(subscriber) {
            former.hang_up();
        }
        let revision = self.send(snapshot, true).revision;
        self.progress.send_modify(|progress| progress.subscriber = Some((pid, revision)));
        revision
    }

    pub(crate) fn unsubscribe(&self, subscription: u64) {
        self.progress.send_modify(|progress| {
            _ = progress.subscriber.take_if(|(_, snapshot)| *snapshot == subscription)
        });
    }

    pub(crate) fn publish(&self, changes: Vec<C>) -> Pending {
        self.send(changes, false)
    }

    pub(crate) fn acknowledge(&self, revision: u64) {
        self.progress.send_modify(|progress| progress.active = progress.active.max(revision));
    }

    pub(crate) fn status(&self) -> RoleStatus {
        let Progress { subscriber, active } = *self.progress.borrow();
        let ready = subscriber.is_some_and(|(_, snapshot)| active >= snapshot);
        RoleStatus { role: self.role, pid: subscriber.map(|(pid, _)| pid), ready }
    }

    fn send(&self, changes: Vec<C>, is_snapshot: bool) -> Pending {
        let mut outlet = self.lock();
        outlet.revision += 1;
        let update = Update { revision: outlet.revision, is_snapshot, changes };
        // A role that has fallen behind starts again from a snapshot.
        if let Some(laggard) = outlet.subscriber.take_if(|subscriber| subscriber.try_send(&update).is_err()) {
            laggard.hang_up();
        }
        Pending { role: self.role, revision: update.revision, progress: self.progress.subscribe() }
    }

    fn lock(&self) -> MutexGuard<'_, Outlet<C>> {
        self.outlet.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pending {
    /// Whether the role says, in time, that the update is in force. A later snapshot counts too.
    pub(crate) async fn confirmed(mut self) -> bool {
        let revision = self.revision;
        let is_there = |progress: &Progress| progress.subscriber.is_some() || progress.active >= revision;
        timeout(ABSENCE_TOLERATED, self.progress.wait_for(is_there)).await.is_ok_and(|seen| seen.is_ok())
            && timeout(
                ACKNOWLEDGEMENT_TIMEOUT,
                self.progress.wait_for(|progress| progress.active >= revision),
            )
            .await
            .is_ok_and(|seen| seen.is_ok())
    }
}
