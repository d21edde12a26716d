//! Control's end of one role's watch stream. After a reload, the processes that are retiring follow it too.

use std::collections::BTreeMap;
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
/// For a successor, which may have thousands of sandboxes to adopt first.
const SUCCESSION_TOLERATED: Duration = Duration::from_secs(60);
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Subscribe, and publish changes, only while holding the store, so that the order of updates is that of commits.
pub(crate) struct Feed<C> {
    role: Role,
    outlet: Mutex<Outlet<C>>,
    progress: watch::Sender<Progress>,
}

/// Here and in [`Progress`], a subscriber goes by the revision of its snapshot.
struct Outlet<C> {
    revision: u64,
    subscribers: BTreeMap<u64, Sender<Update<C>>>,
}

#[derive(Default)]
struct Progress {
    subscribers: BTreeMap<u64, Subscriber>,
    /// The latest that any subscriber has acknowledged before it began to retire.
    active: u64,
    /// From an incumbent's retirement until the next one is ready.
    is_changing_hands: bool,
}

struct Subscriber {
    pid: u32,
    active: u64,
    is_retiring: bool,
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
            outlet: Mutex::new(Outlet { revision: 0, subscribers: BTreeMap::new() }),
            progress: watch::Sender::default(),
        }
    }

    /// Returns the snapshot's revision, which names this subscriber.
    pub(crate) fn subscribe(&self, pid: u32, subscriber: Sender<Update<C>>, snapshot: Vec<C>) -> u64 {
        let mut outlet = self.lock();
        outlet.revision += 1;
        let revision = outlet.revision;
        self.progress.send_modify(|progress| {
            progress.subscribers.insert(revision, Subscriber { pid, active: 0, is_retiring: false });
        });
        if deliver(&subscriber, &Update { revision, is_snapshot: true, changes: snapshot }) {
            outlet.subscribers.insert(revision, subscriber);
        }
        revision
    }

    pub(crate) fn unsubscribe(&self, subscription: u64) {
        self.lock().subscribers.remove(&subscription);
        self.progress.send_modify(|progress| _ = progress.subscribers.remove(&subscription));
    }

    /// Has every subscriber start again from a snapshot.
    pub(crate) fn hang_up(&self) {
        std::mem::take(&mut self.lock().subscribers).values().for_each(Sender::hang_up);
        self.progress.send_modify(|progress| progress.subscribers.clear());
    }

    pub(crate) fn publish(&self, changes: Vec<C>) -> Pending {
        let mut outlet = self.lock();
        outlet.revision += 1;
        let update = Update { revision: outlet.revision, is_snapshot: false, changes };
        outlet.subscribers.retain(|_, subscriber| deliver(subscriber, &update));
        Pending { role: self.role, revision: update.revision, progress: self.progress.subscribe() }
    }

    pub(crate) fn acknowledge(&self, subscription: u64, revision: u64) {
        self.progress.send_modify(|Progress { subscribers, active, is_changing_hands }| {
            let Some(subscriber) = subscribers.get_mut(&subscription) else { return };
            subscriber.active = revision;
            if !subscriber.is_retiring {
                (*active, *is_changing_hands) = (revision.max(*active), false);
            }
        });
    }

    pub(crate) fn note_retirement(&self, subscription: u64) {
        self.progress.send_modify(|progress| {
            progress.subscribers.entry(subscription).and_modify(|subscriber| subscriber.is_retiring = true);
            progress.is_changing_hands = !progress.is_ready();
        });
    }

    pub(crate) fn status(&self) -> RoleStatus {
        let progress = self.progress.borrow();
        RoleStatus {
            role: self.role,
            pid: progress.incumbent().map(|one| one.pid),
            ready: progress.is_ready(),
        }
    }

    /// Gives a role that is being started again the time for that.
    pub(crate) async fn is_soon_ready(&self) -> bool {
        let patience = self.progress.borrow().patience();
        holds_within(patience, &mut self.progress.subscribe(), Progress::is_ready).await
    }

    fn lock(&self) -> MutexGuard<'_, Outlet<C>> {
        self.outlet.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress {
    fn incumbent(&self) -> Option<&Subscriber> {
        self.subscribers.values().rfind(|subscriber| !subscriber.is_retiring)
    }

    fn patience(&self) -> Duration {
        if self.is_changing_hands { SUCCESSION_TOLERATED } else { ABSENCE_TOLERATED }
    }

    fn is_ready(&self) -> bool {
        self.incumbent().is_some_and(|incumbent| incumbent.active > 0)
    }
}

impl Pending {
    /// Whether each process of the role says, in time, that the update is in force. A later snapshot counts too.
    pub(crate) async fn confirmed(mut self) -> bool {
        let (revision, patience) = (self.revision, self.progress.borrow().patience());
        let is_there = |progress: &Progress| progress.incumbent().is_some() || progress.active >= revision;
        let is_active = |progress: &Progress| {
            progress.active >= revision && progress.subscribers.values().all(|one| one.active >= revision)
        };
        holds_within(patience, &mut self.progress, is_there).await
            && holds_within(ACKNOWLEDGEMENT_TIMEOUT, &mut self.progress, is_active).await
    }
}

/// A role that has fallen behind is hung up on, and starts again from a snapshot.
fn deliver<C: Serialize>(subscriber: &Sender<Update<C>>, update: &Update<C>) -> bool {
    subscriber.try_send(update).inspect_err(|_| subscriber.hang_up()).is_ok()
}

async fn holds_within(
    patience: Duration,
    progress: &mut watch::Receiver<Progress>,
    condition: impl FnMut(&Progress) -> bool,
) -> bool {
    timeout(patience, progress.wait_for(condition)).await.is_ok_and(|seen| seen.is_ok())
}
