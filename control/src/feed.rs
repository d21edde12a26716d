//! Control's end of the watch stream of one role on one machine.
//! After a reload, the processes that are retiring follow it too.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use porthole_api::model::{Post, RoleStatus};
use porthole_runtime::channel::Sender;
use porthole_wire::Version;
use porthole_wire::cluster::MembershipUpdate;
use porthole_wire::watch::{Subject, Update};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::change::Encoded;

/// Long enough for a role that died to be started again.
const ABSENCE_TOLERATED: Duration = Duration::from_secs(2);
/// The same for one on any machine of a cluster, counted from when it left.
const ABSENCE_TOLERATED_IN_CLUSTER: Duration = Duration::from_secs(5);
/// For a successor, which may have thousands of sandboxes to adopt first.
const SUCCESSION_TOLERATED: Duration = Duration::from_secs(60);
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Subscribe, and publish changes, only while holding the store, so that the order of updates is that of commits.
pub(crate) struct Feed {
    pub(crate) post: Post,
    outlet: Mutex<Outlet>,
    progress: watch::Sender<Progress>,
}

/// Here and in [`Progress`], a subscriber goes by the revision of its snapshot.
struct Outlet {
    revision: u64,
    subscribers: BTreeMap<u64, Sender<Update<Encoded>>>,
}

#[derive(Default)]
struct Progress {
    subscribers: BTreeMap<u64, Subscriber>,
    /// The latest that any subscriber has acknowledged before it began to retire.
    active: u64,
    /// The subscriber that has last reported without retiring. It is kept when that leaves, since its predecessors
    /// may run on.
    last_incumbent: Subscriber,
    /// From an incumbent's retirement until the next one is ready.
    is_changing_hands: bool,
    /// In a cluster: when a subscriber last left, or else when this control took office.
    last_left: Option<Instant>,
}

#[derive(Clone, Default)]
struct Subscriber {
    pid: u32,
    version: Version,
    active: u64,
    is_draining: bool,
    outstanding: Arc<[Subject]>,
    predecessors: Arc<BTreeSet<u32>>,
}

/// An update that is on its way.
pub(crate) struct Pending {
    pub(crate) post: Post,
    revision: u64,
    /// The oldest version in which all of it can be put in force.
    version: Version,
    subjects: Vec<Subject>,
    progress: watch::Receiver<Progress>,
}

impl Feed {
    pub(crate) fn new(post: Post) -> Self {
        let progress =
            Progress { last_left: post.host.as_ref().map(|_| Instant::now()), ..Progress::default() };
        Self {
            post,
            outlet: Mutex::new(Outlet { revision: 0, subscribers: BTreeMap::new() }),
            progress: watch::Sender::new(progress),
        }
    }

    /// For the controls that this one has replaced. This process stands in as their incumbent, and has every update.
    pub(crate) fn for_predecessors(post: Post) -> Self {
        let feed = Self::new(post);
        feed.progress.send_modify(|progress| {
            progress.active = u64::MAX;
            progress.last_incumbent.version = Version::NEWEST;
        });
        feed.set_own_predecessors(&porthole_runtime::predecessors::running().borrow());
        feed
    }

    pub(crate) fn set_own_predecessors(&self, pids: &BTreeSet<u32>) {
        self.progress.send_modify(|progress| progress.last_incumbent.predecessors = pids.clone().into());
    }

    /// Returns the snapshot's revision, which names this subscriber.
    pub(crate) fn subscribe(
        &self,
        pid: u32,
        subscriber: Sender<Update<Encoded>>,
        snapshot: Vec<Encoded>,
        membership_update: Option<MembershipUpdate>,
    ) -> u64 {
        let mut outlet = self.lock();
        outlet.revision += 1;
        let revision = outlet.revision;
        self.progress.send_modify(|progress| {
            progress
                .subscribers
                .insert(revision, Subscriber { pid, version: subscriber.version(), ..Subscriber::default() });
        });
        if deliver(&subscriber, &Update { revision, is_snapshot: true, changes: snapshot, membership_update })
        {
            outlet.subscribers.insert(revision, subscriber);
        }
        revision
    }

    pub(crate) fn unsubscribe(&self, subscription: u64) {
        self.lock().subscribers.remove(&subscription);
        self.progress.send_modify(|progress| {
            progress.subscribers.remove(&subscription);
            progress.last_left = progress.last_left.map(|_| Instant::now());
        });
    }

    /// Has every subscriber start again from a snapshot.
    pub(crate) fn hang_up(&self) {
        std::mem::take(&mut self.lock().subscribers).values().for_each(Sender::hang_up);
        self.progress.send_modify(|progress| progress.subscribers.clear());
    }

    /// Unlike [`Feed::hang_up`], this lets what has been published arrive.
    pub(crate) fn close(&self) {
        self.lock().subscribers.clear();
    }

    pub(crate) fn publish(&self, changes: Vec<Encoded>) -> Pending {
        self.send(changes, None)
    }

    /// An empty update, which is confirmed when no process has `subject` outstanding.
    pub(crate) fn ask_about(&self, subject: Subject) -> Pending {
        Pending { subjects: vec![subject], ..self.publish(Vec::new()) }
    }

    pub(crate) fn announce(&self, membership_update: MembershipUpdate) -> Pending {
        self.send(Vec::new(), Some(membership_update))
    }

    fn send(&self, changes: Vec<Encoded>, membership_update: Option<MembershipUpdate>) -> Pending {
        let mut outlet = self.lock();
        outlet.revision += 1;
        let version = changes.iter().map(|change| change.terms.confirmed_since).max().unwrap_or_default();
        let subjects = changes.iter().filter_map(|change| change.terms.subject.clone()).collect();
        let update = Update { revision: outlet.revision, is_snapshot: false, changes, membership_update };
        outlet.subscribers.retain(|_, subscriber| deliver(subscriber, &update));
        Pending {
            post: self.post.clone(),
            revision: update.revision,
            version,
            subjects,
            progress: self.progress.subscribe(),
        }
    }

    pub(crate) fn acknowledge(&self, subscription: u64, revision: u64) {
        self.note(subscription, |subscriber| subscriber.active = revision);
    }

    pub(crate) fn note_outstanding(&self, subscription: u64, subjects: Vec<Subject>) {
        self.note(subscription, |subscriber| subscriber.outstanding = subjects.into());
    }

    pub(crate) fn note_predecessors(&self, subscription: u64, pids: BTreeSet<u32>) {
        self.note(subscription, |subscriber| subscriber.predecessors = pids.into());
    }

    fn note(&self, subscription: u64, change: impl FnOnce(&mut Subscriber)) {
        self.progress.send_modify(
            |Progress { subscribers, active, last_incumbent, is_changing_hands, .. }| {
                let Some(subscriber) = subscribers.get_mut(&subscription) else { return };
                change(subscriber);
                if !subscriber.is_draining && subscriber.active > 0 {
                    (*active, *is_changing_hands) = (subscriber.active.max(*active), false);
                    last_incumbent.clone_from(subscriber);
                }
            },
        );
    }

    pub(crate) fn note_retirement(&self, subscription: u64) {
        self.progress.send_modify(|progress| {
            progress.subscribers.entry(subscription).and_modify(|subscriber| subscriber.is_draining = true);
            progress.is_changing_hands = !progress.is_ready();
            progress.last_left = progress.last_left.map(|_| Instant::now());
        });
    }

    pub(crate) fn status(&self) -> RoleStatus {
        let progress = self.progress.borrow();
        let lacks_nothing =
            |one: &Subscriber| one.outstanding.iter().all(|subject| matches!(subject, Subject::Secret(_)));
        RoleStatus {
            role: self.post.role,
            host: self.post.host.clone(),
            pid: progress.incumbent().map(|one| one.pid),
            ready: progress.is_ready() && progress.incumbent().is_some_and(lacks_nothing),
        }
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.progress.borrow().is_ready()
    }

    /// Whether it has been away for longer than a start takes.
    pub(crate) fn is_lost(&self) -> bool {
        let progress = self.progress.borrow();
        progress.incumbent().is_none() && progress.time_limit().is_zero()
    }

    /// Gives a role that is being started again the time for that.
    pub(crate) async fn is_soon_ready(&self) -> bool {
        let time_limit = self.progress.borrow().time_limit();
        holds_within(time_limit, &mut self.progress.subscribe(), Progress::is_ready).await
    }

    fn lock(&self) -> MutexGuard<'_, Outlet> {
        self.outlet.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress {
    fn incumbent(&self) -> Option<&Subscriber> {
        self.subscribers.values().rfind(|subscriber| !subscriber.is_draining)
    }

    fn time_limit(&self) -> Duration {
        match (self.last_left, self.is_changing_hands) {
            (None, true) => SUCCESSION_TOLERATED,
            (None, false) => ABSENCE_TOLERATED,
            (Some(left), true) => SUCCESSION_TOLERATED.saturating_sub(left.elapsed()),
            (Some(_), false) if self.incumbent().is_some() => ABSENCE_TOLERATED,
            (Some(left), false) => ABSENCE_TOLERATED_IN_CLUSTER.saturating_sub(left.elapsed()),
        }
    }

    fn is_ready(&self) -> bool {
        self.incumbent().is_some_and(|incumbent| incumbent.active > 0)
    }
}

impl Pending {
    /// Whether each process of the role says, in time, that the update is in force. A later snapshot counts too.
    pub(crate) async fn confirmed(self) -> bool {
        let Self { revision, version, subjects, mut progress, .. } = self;
        let time_limit = progress.borrow().time_limit();
        let is_there = |progress: &Progress| progress.incumbent().is_some() || progress.active >= revision;
        let has_applied = |one: &Subscriber| {
            one.version >= version && !one.outstanding.iter().any(|subject| subjects.contains(subject))
        };
        let is_active = |Progress { subscribers, active, last_incumbent, .. }: &Progress| {
            *active >= revision
                && has_applied(last_incumbent)
                && subscribers.values().all(|one| one.active >= revision && has_applied(one))
                && last_incumbent
                    .predecessors
                    .iter()
                    .all(|pid| subscribers.values().any(|one| one.pid == *pid))
        };
        holds_within(time_limit, &mut progress, is_there).await
            && holds_within(ACKNOWLEDGEMENT_TIMEOUT, &mut progress, is_active).await
    }
}

/// A role that has fallen behind is hung up on, and starts again from a snapshot.
fn deliver(subscriber: &Sender<Update<Encoded>>, update: &Update<Encoded>) -> bool {
    let is_known = |change: &&Encoded| change.terms.sent_since <= subscriber.version();
    let changes = update.changes.iter().filter(is_known).cloned().collect();
    let update = Update { changes, membership_update: update.membership_update.clone(), ..*update };
    subscriber.try_send(&update).inspect_err(|_| subscriber.hang_up()).is_ok()
}

async fn holds_within(
    time_limit: Duration,
    progress: &mut watch::Receiver<Progress>,
    condition: impl FnMut(&Progress) -> bool,
) -> bool {
    timeout(time_limit, progress.wait_for(condition)).await.is_ok_and(|seen| seen.is_ok())
}
