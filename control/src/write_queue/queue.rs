//! Runs every write to the store on one blocking thread at a time, in the order in which their lanes let them in.
//! Urgent jobs go first.
//!
//! In PostgreSQL, adjacent transactions share one commit (group commit), so that each does not wait for the disk in
//! turn. No transaction is published or returns before its commit. Work that has left its lane runs even if its caller is
//! cancelled.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::{FairMutex, Mutex};
use porthole_api::model::Applied;
use tokio::sync::{oneshot, watch};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::erased_result::AnyValue;
use super::lanes::{self, LaneKey, Lanes};
use super::publisher::Publisher;
use crate::error::{Error, Result};
use crate::store::{Durability, KeyDigest, KnownKey, PostgresConfig, Readers, SharedCache, Store, Tx};
use crate::watch::{ChangeSet, PendingAck, Watchers, unconfirmed};

/// Each transaction of a group may take a savepoint, and PostgreSQL caches only 64 subtransactions.
const MAX_GROUP: usize = 64;
/// A group of ordinary transactions ends after this many if an urgent job is waiting.
const MIN_GROUP: usize = 4;

type Work = Box<dyn FnOnce(&Tx<'_>, &mut ChangeSet) -> Result<AnyValue> + Send>;
type ExclusiveWork = Box<dyn FnOnce(&mut Store) -> Result<AnyValue> + Send>;
type Outcome = Result<(AnyValue, Vec<PendingAck>)>;

pub(crate) struct WriteQueue {
    pub(crate) publisher: Publisher,
    pub(crate) lanes: Lanes,
    /// Changes whenever the store has been written to.
    pub(crate) writes: watch::Sender<u64>,
    /// Cancelled when the store has been released to the next leader.
    pub(crate) closed: CancellationToken,
    has_group_commit: bool,
    jobs: Mutex<Jobs>,
    /// Fair, or a busy writer could keep it from [`Self::close`] for ever.
    store: FairMutex<Option<Store>>,
    pub(crate) readers: Arc<Readers>,
    pub(crate) shared: Arc<SharedCache>,
}

#[derive(Default)]
struct Jobs {
    urgent: VecDeque<Job>,
    ordinary: VecDeque<Job>,
    was_last_urgent: bool,
    has_worker: bool,
}

enum Job {
    Exclusive(ExclusiveWork, oneshot::Sender<Result<AnyValue>>),
    Group(VecDeque<Transaction>),
}

struct Transaction {
    durability: Durability,
    work: Work,
    reply: oneshot::Sender<Outcome>,
}

impl Jobs {
    /// The queue that the running job came from.
    fn of_last_kind(&mut self) -> &mut VecDeque<Job> {
        if self.was_last_urgent { &mut self.urgent } else { &mut self.ordinary }
    }

    /// Whether an urgent job is waiting for an ordinary one.
    fn must_yield(&self) -> bool {
        !self.was_last_urgent && !self.urgent.is_empty()
    }
}

impl WriteQueue {
    pub(crate) fn new(
        store: Store,
        postgres: Option<PostgresConfig>,
        publisher: Publisher,
        has_group_commit: bool,
    ) -> Self {
        Self {
            publisher,
            // One tenant can still fill a group. Without groups, a second job keeps the worker from going idle.
            lanes: Lanes::new(if has_group_commit { MAX_GROUP } else { 2 }),
            writes: watch::Sender::default(),
            closed: CancellationToken::new(),
            has_group_commit,
            jobs: Mutex::default(),
            readers: Arc::new(store.readers(postgres)),
            shared: Arc::clone(&store.shared),
            store: FairMutex::new(Some(store)),
        }
    }

    pub(crate) fn watchers(&self) -> &Arc<Watchers> {
        &self.publisher.watchers
    }

    /// Finds a valid key in memory. Asks the store only after an outage.
    pub(crate) async fn api_key(self: &Arc<Self>, digest: &KeyDigest) -> Result<Option<KnownKey>> {
        if self.closed.is_cancelled() {
            return Err(Error::Draining);
        } else if let Some(found) = self.shared.api_key(digest) {
            return Ok(found);
        }
        self.lanes.admit(LaneKey::Anonymous)?.run(self.probe()).await?;
        self.shared.api_key(digest).ok_or_else(Error::connection_lost)
    }

    /// Runs a transaction on a reader. It may see a commit whose changes are only about to be published.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = lanes::await_turn_to_read().await;
        let read = self.readers.read(|tx| {
            let _turn = turn;
            work(tx)
        });
        read.await
    }

    /// Fails unless the writer can reach the store. Readers may have reconnected while the writer has not.
    pub(crate) async fn probe(self: &Arc<Self>) -> Result<()> {
        self.transact(|_| Ok(())).await
    }

    /// Runs a transaction that has nothing to publish.
    pub(crate) async fn transact<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.commit(|tx, _| work(tx)).await
    }

    /// Commits a change and publishes it, but does not wait for the roles.
    pub(crate) async fn commit<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Tx<'_>, &mut ChangeSet) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        Ok(self.submit(Durability::Immediate, erase(work)).await?.0.take())
    }

    /// Like [`Self::commit`], with a choice of durability.
    pub(crate) async fn commit_as<T: Send + 'static>(
        self: &Arc<Self>,
        durability: Durability,
        work: impl FnOnce(&Tx<'_>, &mut ChangeSet) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        Ok(self.submit(durability, erase(work)).await?.0.take())
    }

    /// Commits a change, publishes it, and waits until the affected roles have applied it.
    pub(crate) async fn apply<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Tx<'_>, &mut ChangeSet) -> Result<T> + Send + 'static,
    ) -> Result<Applied<T>> {
        let (result, pending) = self.submit(Durability::Immediate, erase(work)).await?;
        Ok(Applied { result: result.take(), unconfirmed: unconfirmed(pending).await })
    }

    /// Runs `work` with exclusive use of the store, outside any transaction.
    pub(crate) async fn with_store<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (turn, (reply, outcome)) = (lanes::await_turn().await, oneshot::channel());
        let work = |store: &mut Store| {
            let _turn = turn;
            work(store).map(AnyValue::new)
        };
        self.enqueue(Job::Exclusive(Box::new(work), reply));
        Ok(outcome.await.map_err(anyhow::Error::new)??.take())
    }

    /// Like [`Self::with_store`], for work that replaces the store's file or its master key. No read runs meanwhile.
    pub(crate) async fn with_readers_suspended<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let pool = Arc::clone(&self.readers.pool);
        let suspended = self.with_store(move |store| {
            let _suspension = pool.suspend();
            work(store)
        });
        suspended.await
    }

    /// Releases the store, after the job in progress. All later jobs fail. Blocks.
    pub(crate) fn close(&self) {
        self.readers.pool.close();
        self.store.lock().take();
        self.closed.cancel();
    }

    async fn submit(self: &Arc<Self>, durability: Durability, work: Work) -> Outcome {
        let (turn, (reply, outcome)) = (lanes::await_turn().await, oneshot::channel());
        let is_cluster = self.watchers().is_cluster;
        // The job holds the turn, since it runs even if its caller is cancelled.
        let work: Work = Box::new(move |tx, changes| {
            let (_turn, result) = (turn, work(tx, changes)?);
            if is_cluster {
                changes.advance_positions(tx)?;
            }
            Ok(result)
        });
        self.enqueue(Job::Group([Transaction { durability, work, reply }].into()));
        outcome.await.map_err(anyhow::Error::new)?
    }

    fn enqueue(self: &Arc<Self>, job: Job) {
        let mut jobs = self.jobs.lock();
        let waiting = if lanes::is_urgent() { &mut jobs.urgent } else { &mut jobs.ordinary };
        match (waiting.back_mut(), job) {
            (Some(Job::Group(group)), Job::Group(mut more))
                if self.has_group_commit && group.len() < MAX_GROUP =>
            {
                group.append(&mut more)
            }
            (_, job) => waiting.push_back(job),
        }
        let had_worker = std::mem::replace(&mut jobs.has_worker, true);
        drop(jobs);
        if !had_worker {
            let queue = Arc::clone(self);
            spawn_blocking(move || queue.run_jobs());
        }
    }

    /// After this returns `None` the worker must end, because the next `enqueue` starts another worker.
    fn next_job(&self) -> Option<Job> {
        let mut jobs = self.jobs.lock();
        // Urgent jobs take at most every other turn, so that a flood of them cannot stop the rest.
        let is_urgent = jobs.must_yield() || jobs.ordinary.is_empty();
        let next = if is_urgent { jobs.urgent.pop_front() } else { jobs.ordinary.pop_front() };
        (jobs.was_last_urgent, jobs.has_worker) = (is_urgent, next.is_some());
        next
    }

    fn run_jobs(&self) {
        while let Some(job) = self.next_job() {
            // A panic fails the job's own callers, and must not stop the queue.
            let _ = catch_unwind(AssertUnwindSafe(|| match job {
                Job::Exclusive(work, reply) => _ = reply.send(self.lock_store(work)),
                Job::Group(mut group) => {
                    self.commit_front(&mut group);
                    if !group.is_empty() {
                        self.jobs.lock().of_last_kind().push_front(Job::Group(group));
                    }
                }
            }));
        }
    }

    fn lock_store<T>(&self, work: impl FnOnce(&mut Store) -> Result<T>) -> Result<T> {
        let mut store = self.store.lock();
        let store = store.as_mut().ok_or(Error::Draining)?;
        // An outage during a rotation leaves it unknown which of two master keys the store is encrypted with.
        let result = store.finish_rotation().and_then(|()| work(store));
        if matches!(result, Err(Error::Unavailable(_))) {
            self.shared.invalidate();
        } else if store.needs_checkpoint() {
            let _suspension = self.readers.pool.suspend();
            store.checkpoint().unwrap_or_else(|error| tracing::warn!(%error, "cannot checkpoint the store"));
        }
        if store.has_reconnected() {
            tracing::info!("PostgreSQL is back");
            self.watchers().disconnect_all();
        }
        self.writes.send_if_modified(|writes| std::mem::replace(writes, store.writes()) != *writes);
        result
    }

    /// Commits one or more transactions from the front of `group` together, and replies to their callers.
    fn commit_front(&self, group: &mut VecDeque<Transaction>) {
        let is_immediate = group.iter().any(|transaction| transaction.durability == Durability::Immediate);
        let mut replies = Vec::new();
        let committed = self.lock_store(|store| {
            let tx = store.begin(if is_immediate { Durability::Immediate } else { Durability::Deferred })?;
            let mut outcomes = Vec::new();
            while let Some(Transaction { work, reply, .. }) = group.pop_front() {
                replies.push(reply);
                let mut changes = ChangeSet::default();
                let outcome = match self.has_group_commit {
                    true => run_with_savepoint(&tx, work, &mut changes)?,
                    false => Ok(work(&tx, &mut changes)?),
                };
                // Placement uses the published list of machines, so a new list must be published before more work runs.
                let ends_group = changes.machines.is_some()
                    || (replies.len() >= MIN_GROUP && self.jobs.lock().must_yield());
                outcomes.push(outcome.map(|result| (result, changes)));
                if ends_group {
                    break;
                }
            }
            tx.commit()?;
            let publish = |(result, changes)| (result, self.publisher.publish(changes));
            Ok(Vec::from_iter(outcomes.into_iter().map(|outcome| outcome.map(publish))))
        });
        match committed {
            Ok(outcomes) => {
                replies.into_iter().zip(outcomes).for_each(|(reply, outcome)| _ = reply.send(outcome))
            }
            Err(error) => {
                if replies.is_empty() {
                    replies.extend(group.drain(..).map(|transaction| transaction.reply));
                }
                let last = replies.pop();
                replies.into_iter().for_each(|reply| _ = reply.send(Err(shared_failure(&error))));
                let _ = last.map(|reply| reply.send(Err(error)));
            }
        }
    }
}

fn erase<T: Send + 'static>(
    work: impl FnOnce(&Tx<'_>, &mut ChangeSet) -> Result<T> + Send + 'static,
) -> Work {
    Box::new(|tx, changes| work(tx, changes).map(AnyValue::new))
}

/// An inner error has undone only `work`. An outer error has lost the whole group.
fn run_with_savepoint(tx: &Tx<'_>, work: Work, changes: &mut ChangeSet) -> Result<Result<AnyValue>> {
    let savepoint = tx.savepoint()?;
    let error = match work(tx, changes).and_then(|result| savepoint.check().map(|()| result)) {
        Ok(result) => return Ok(Ok(result)),
        Err(error @ Error::Unavailable(_)) => return Err(error),
        Err(error) => error,
    };
    match savepoint.roll_back() {
        Ok(()) => Ok(Err(error)),
        // A failure of the database is the cause of the failed rollback, and says more.
        Err(_) if matches!(error, Error::DiskFull | Error::Internal(_)) => Err(error),
        Err(failure) => Err(failure),
    }
}

/// The error for a transaction that failed only because it shared a commit.
fn shared_failure(error: &Error) -> Error {
    match error {
        Error::DiskFull => Error::DiskFull,
        Error::Draining => Error::Draining,
        Error::Unavailable(reason) => Error::Unavailable(reason.clone()),
        _ => anyhow::anyhow!("the store failed in a commit that this was part of").into(),
    }
}
