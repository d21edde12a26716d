//! Control's end of the watch stream of one role on one machine, with the acknowledgements of that role.
//!
//! A stream can have several subscribers: after a reload, the draining processes subscribe beside their successor.
//! The newest subscriber that is not draining is the *current* process.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use porthole_api::model::{RoleInstance, RoleStatus};
use porthole_config::lifecycle::Accelerator;
use porthole_runtime::channel::Sender;
use porthole_wire::Version;
use porthole_wire::cluster::MembershipUpdate;
use porthole_wire::watch::{OutstandingItem, Update};
use tokio::sync::watch;
use tokio::time::timeout;

use super::encoding::EncodedChange;

/// How long to wait for a role that is not connected: long enough for the supervisor to restart the role.
const RESTART_TIMEOUT: Duration = Duration::from_secs(2);
/// How long to wait for a role in a cluster that is not connected, counted from its disconnection.
const CLUSTER_RESTART_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait for the successor of a draining process. The successor may have thousands of sandboxes to adopt.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(60);
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Subscribe and publish changes only from the write queue's thread, so that updates are in the order of commits.
pub(crate) struct WatchStream {
    pub(crate) role_instance: RoleInstance,
    senders: Mutex<Senders>,
    progress: watch::Sender<Progress>,
}

/// A subscriber's id, here and in [`Progress`], is the revision of its first update.
#[derive(Default)]
struct Senders {
    revision: u64,
    subscribers: BTreeMap<u64, Sender<Update<EncodedChange>>>,
}

#[derive(Default)]
struct Progress {
    subscribers: BTreeMap<u64, Subscriber>,
    /// The highest revision that any subscriber acknowledged while it was not draining.
    active: u64,
    /// The last report of a process that was not draining. It outlives the connection, because that process's
    /// predecessors may still be running.
    last_current: Subscriber,
    /// True from when the current process begins to drain until its successor is ready.
    is_handing_over: bool,
    /// Only in a cluster: when a subscriber last disconnected, or else when this control became the leader.
    last_left: Option<Instant>,
}

#[derive(Clone, Default)]
struct Subscriber {
    pid: u32,
    version: Version,
    /// The highest revision that the process has acknowledged.
    active: u64,
    is_draining: bool,
    outstanding: Arc<[OutstandingItem]>,
    predecessors: Arc<BTreeSet<u32>>,
    accelerator: Option<Accelerator>,
}

/// An update that has been sent, and may not have been acknowledged yet.
pub(crate) struct PendingAck {
    pub(crate) role_instance: RoleInstance,
    revision: u64,
    /// The oldest protocol version that can apply the whole update.
    version: Version,
    subjects: Vec<OutstandingItem>,
    progress: watch::Receiver<Progress>,
}

impl WatchStream {
    pub(crate) fn new(role_instance: RoleInstance) -> Self {
        let last_left = role_instance.host.as_ref().map(|_| Instant::now());
        let progress = watch::Sender::new(Progress { last_left, ..Progress::default() });
        Self { role_instance, senders: Mutex::default(), progress }
    }

    /// The stream for the draining controls that this process has replaced. This process counts as the stream's
    /// current process, and as having applied every update.
    pub(crate) fn for_predecessors(role_instance: RoleInstance) -> Self {
        let stream = Self::new(role_instance);
        stream.progress.send_modify(|progress| {
            progress.active = u64::MAX;
            progress.last_current.version = Version::NEWEST;
        });
        stream.set_own_predecessors(&porthole_runtime::predecessors::running().borrow());
        stream
    }

    pub(crate) fn set_own_predecessors(&self, pids: &BTreeSet<u32>) {
        self.progress.send_modify(|progress| progress.last_current.predecessors = pids.clone().into());
    }

    /// Sends the first update, and returns the subscriber's id.
    pub(crate) fn subscribe(
        &self,
        pid: u32,
        subscriber: Sender<Update<EncodedChange>>,
        first: Update<EncodedChange>,
    ) -> u64 {
        let mut senders = self.senders.lock();
        senders.revision += 1;
        let revision = senders.revision;
        let process = Subscriber { pid, version: subscriber.version(), ..Subscriber::default() };
        self.progress.send_modify(|progress| _ = progress.subscribers.insert(revision, process));
        if deliver(&subscriber, &Update { revision, ..first }) {
            senders.subscribers.insert(revision, subscriber);
        }
        revision
    }

    pub(crate) fn unsubscribe(&self, subscription: u64) {
        self.senders.lock().subscribers.remove(&subscription);
        self.progress.send_modify(|progress| {
            progress.subscribers.remove(&subscription);
            progress.last_left = progress.last_left.map(|_| Instant::now());
        });
    }

    /// Closes every connection, so that each subscriber reconnects and catches up.
    pub(crate) fn disconnect(&self) {
        std::mem::take(&mut self.senders.lock().subscribers).values().for_each(Sender::close);
        self.progress.send_modify(|progress| progress.subscribers.clear());
    }

    /// Closes every connection, but only after the published updates have been delivered.
    pub(crate) fn close(&self) {
        self.senders.lock().subscribers.clear();
    }

    pub(crate) fn publish(&self, changes: Vec<EncodedChange>) -> PendingAck {
        self.send(Update::of(changes))
    }

    /// Sends an empty update, which is confirmed once no process has `subject` outstanding.
    pub(crate) fn ask_about(&self, subject: OutstandingItem) -> PendingAck {
        PendingAck { subjects: vec![subject], ..self.publish(Vec::new()) }
    }

    pub(crate) fn announce(&self, membership_update: MembershipUpdate) -> PendingAck {
        self.send(Update { membership_update: Some(membership_update), ..Update::of(Vec::new()) })
    }

    pub(super) fn send(&self, update: Update<EncodedChange>) -> PendingAck {
        let mut senders = self.senders.lock();
        senders.revision += 1;
        let update = Update { revision: senders.revision, ..update };
        let changes = &update.changes;
        let version =
            changes.iter().map(|change| change.requirements.confirmed_since).max().unwrap_or_default();
        let subjects = changes.iter().filter_map(|change| change.requirements.subject.clone()).collect();
        senders.subscribers.retain(|_, subscriber| deliver(subscriber, &update));
        let (role_instance, progress) = (self.role_instance.clone(), self.progress.subscribe());
        PendingAck { role_instance, revision: update.revision, version, subjects, progress }
    }

    pub(crate) fn acknowledge(&self, subscription: u64, revision: u64) {
        self.update_subscriber(subscription, |subscriber| subscriber.active = revision);
    }

    pub(crate) fn note_outstanding(&self, subscription: u64, subjects: Vec<OutstandingItem>) {
        self.update_subscriber(subscription, |subscriber| subscriber.outstanding = subjects.into());
    }

    pub(crate) fn note_predecessors(&self, subscription: u64, pids: BTreeSet<u32>) {
        self.update_subscriber(subscription, |subscriber| subscriber.predecessors = pids.into());
    }

    pub(crate) fn note_accelerator(&self, subscription: u64, accelerator: Accelerator) {
        self.update_subscriber(subscription, |subscriber| subscriber.accelerator = Some(accelerator));
    }

    fn update_subscriber(&self, subscription: u64, change: impl FnOnce(&mut Subscriber)) {
        self.progress.send_modify(|progress| {
            let Some(subscriber) = progress.subscribers.get_mut(&subscription) else { return };
            change(subscriber);
            if !subscriber.is_draining && subscriber.active > 0 {
                (progress.active, progress.is_handing_over) = (subscriber.active.max(progress.active), false);
                progress.last_current.clone_from(subscriber);
            }
        });
    }

    pub(crate) fn note_draining(&self, subscription: u64) {
        self.progress.send_modify(|progress| {
            progress.subscribers.entry(subscription).and_modify(|subscriber| subscriber.is_draining = true);
            progress.is_handing_over = !progress.is_ready();
            progress.last_left = progress.last_left.map(|_| Instant::now());
        });
    }

    pub(crate) fn status(&self) -> RoleStatus {
        let progress = self.progress.borrow();
        let has_applied_all =
            |process: &Subscriber| !process.outstanding.iter().any(OutstandingItem::is_unapplied);
        RoleStatus {
            role: self.role_instance.role,
            host: self.role_instance.host.clone(),
            pid: progress.current().map(|process| process.pid),
            ready: progress.is_ready() && progress.current().is_some_and(has_applied_all),
            accelerator: progress.current().and_then(|process| process.accelerator.clone()),
        }
    }

    /// The protocol version of the role's current process, if that is connected.
    pub(crate) fn version(&self) -> Option<Version> {
        self.progress.borrow().current().map(|process| process.version)
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.progress.borrow().is_ready()
    }

    /// Whether the role has been disconnected for longer than a restart takes.
    pub(crate) fn is_lost(&self) -> bool {
        let progress = self.progress.borrow();
        progress.current().is_none() && progress.absence_timeout().is_zero()
    }

    /// Waits for the role to be ready, for as long as a restart may take.
    pub(crate) async fn becomes_ready(&self) -> bool {
        let absence_timeout = self.progress.borrow().absence_timeout();
        holds_within(absence_timeout, &mut self.progress.subscribe(), Progress::is_ready).await
    }
}

impl Progress {
    fn current(&self) -> Option<&Subscriber> {
        self.subscribers.values().rfind(|subscriber| !subscriber.is_draining)
    }

    fn absence_timeout(&self) -> Duration {
        match (self.last_left, self.is_handing_over) {
            (None, true) => HANDOVER_TIMEOUT,
            (None, false) => RESTART_TIMEOUT,
            (Some(left), true) => HANDOVER_TIMEOUT.saturating_sub(left.elapsed()),
            (Some(_), false) if self.current().is_some() => RESTART_TIMEOUT,
            (Some(left), false) => CLUSTER_RESTART_TIMEOUT.saturating_sub(left.elapsed()),
        }
    }

    fn is_ready(&self) -> bool {
        self.current().is_some_and(|current| current.active > 0)
    }
}

impl PendingAck {
    /// Waits until every process of the role has applied the update, or a later snapshot. Returns false on a timeout.
    pub(crate) async fn confirmed(self) -> bool {
        let Self { revision, version, subjects, mut progress, .. } = self;
        let absence_timeout = progress.borrow().absence_timeout();
        let is_present = |progress: &Progress| progress.current().is_some() || progress.active >= revision;
        let has_applied = |process: &Subscriber| {
            process.version >= version
                && !process.outstanding.iter().any(|subject| subjects.contains(subject))
        };
        let is_active = |Progress { subscribers, active, last_current, .. }: &Progress| {
            let is_subscribed = |pid: &u32| subscribers.values().any(|process| process.pid == *pid);
            *active >= revision
                && has_applied(last_current)
                && subscribers.values().all(|process| process.active >= revision && has_applied(process))
                && last_current.predecessors.iter().all(is_subscribed)
        };
        holds_within(absence_timeout, &mut progress, is_present).await
            && holds_within(ACKNOWLEDGEMENT_TIMEOUT, &mut progress, is_active).await
    }
}

/// Disconnects a subscriber whose send queue is full. That subscriber reconnects, and gets a new snapshot.
fn deliver(subscriber: &Sender<Update<EncodedChange>>, update: &Update<EncodedChange>) -> bool {
    let can_parse = |change: &&EncodedChange| change.requirements.sent_since <= subscriber.version();
    let changes = update
        .changes
        .iter()
        .filter(can_parse)
        .map(|change| change.for_version(subscriber.version()))
        .collect();
    let update = Update { changes, membership_update: update.membership_update.clone(), ..*update };
    subscriber.try_send(&update).inspect_err(|_| subscriber.close()).is_ok()
}

async fn holds_within(
    limit: Duration,
    progress: &mut watch::Receiver<Progress>,
    condition: impl FnMut(&Progress) -> bool,
) -> bool {
    timeout(limit, progress.wait_for(condition)).await.is_ok_and(|seen| seen.is_ok())
}
