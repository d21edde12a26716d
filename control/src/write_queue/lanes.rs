//! Fair queuing for the store, so that no caller can fill the write queue.
//!
//! Each caller's work runs in a lane, which has a limited number of jobs in the queue, and of reads in progress. The
//! rest wait in the lane. Work outside any lane, such as a role's report, goes straight to the queue.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::thread::available_parallelism;
use std::time::Duration;

use parking_lot::Mutex;
use porthole_config::Name;
use porthole_config::key_role::KeyRole;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::error::{Error, Result};

/// New work is refused while this many of a lane's jobs wait.
const MAX_WAITING: usize = 4096;
/// A quarter of the readers.
const READS_PER_LANE: usize = 4;
const SUBSCRIPTIONS_IN_QUEUE: usize = 8;
/// A call that takes longer than this is assumed to be waiting, and not using a core.
const TIME_SLICE: Duration = Duration::from_millis(10);

tokio::task_local! {
    static CURRENT: Lane;
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum LaneKey {
    /// The calls with a tenant's keys, or with the keys that are not confined.
    Calls(Option<Name>),
    /// By role too, so that a weaker key cannot delay its own revocation.
    UrgentCalls(Option<Name>, KeyRole),
    /// What callers without a known key cause: probes, requests to join, and checks of unknown tokens.
    Anonymous,
    /// The edges' look-ups of names that anyone can make up.
    UnknownNames,
}

#[derive(Clone)]
pub(crate) struct Lane {
    in_queue: Arc<Semaphore>,
    reading: Arc<Semaphore>,
    cores: Arc<Semaphore>,
    waiting: Arc<Semaphore>,
    is_urgent: bool,
}

pub(crate) struct Lanes {
    jobs_per_lane: usize,
    lanes: Mutex<HashMap<LaneKey, Lane>>,
    subscriptions: Lane,
}

impl Lanes {
    pub(super) fn new(jobs_per_lane: usize) -> Self {
        Self {
            jobs_per_lane,
            lanes: Mutex::default(),
            subscriptions: Lane::new(SUBSCRIPTIONS_IN_QUEUE, READS_PER_LANE),
        }
    }

    /// For roles that connect. It refuses nothing, since the cluster's size bounds it.
    pub(crate) fn for_subscriptions(&self) -> Lane {
        self.subscriptions.clone()
    }

    /// Refuses if too much waits in the lane. Work that has been admitted is never refused later, so that it cannot be
    /// left half done.
    pub(crate) fn admit(&self, key: LaneKey) -> Result<Lane> {
        let ([jobs, reads], refusal) = match key {
            LaneKey::Calls(_) | LaneKey::UrgentCalls(..) => {
                ([self.jobs_per_lane, READS_PER_LANE], Error::TooManyWaiting)
            }
            LaneKey::Anonymous | LaneKey::UnknownNames => ([1, 1], Error::Overloaded),
        };
        let is_urgent = matches!(key, LaneKey::UrgentCalls(..));
        let lane = self
            .lanes
            .lock()
            .entry(key)
            .or_insert_with(|| Lane { is_urgent, ..Lane::new(jobs, reads) })
            .clone();
        if lane.waiting.available_permits() > 0 { Ok(lane) } else { Err(refusal) }
    }
}

impl Lane {
    fn new(jobs: usize, reads: usize) -> Self {
        let cores = available_parallelism().map_or(1, usize::from);
        let [in_queue, reading, cores, waiting] =
            [jobs, reads, cores, MAX_WAITING].map(|count| Semaphore::new(count).into());
        Self { in_queue, reading, cores, waiting, is_urgent: false }
    }

    pub(crate) fn run<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }
}

/// Waits until the current task's lane may put a job in the queue. Hold the result until that job has run.
pub(super) async fn await_turn() -> Option<OwnedSemaphorePermit> {
    let Lane { in_queue, waiting, .. } = CURRENT.try_with(Lane::clone).ok()?;
    let _waiting = waiting.try_acquire();
    in_queue.acquire_owned().await.ok()
}

/// Begins `call` once fewer of its lane's calls are busy than there are cores. Calls that only read are not held back by the
/// writer, so a flood of them would otherwise fill the queues of the runtime and of the hosts.
pub(crate) async fn pace<F: Future>(call: F) -> F::Output {
    let Ok(Lane { cores, waiting, .. }) = CURRENT.try_with(Lane::clone) else { return call.await };
    let (mut call, is_waiting) = (pin!(call), waiting.try_acquire());
    let core = cores.acquire().await;
    drop(is_waiting);
    let early = timeout(TIME_SLICE, &mut call).await;
    drop(core);
    match early {
        Ok(output) => output,
        Err(_) => call.await,
    }
}

/// Like [`await_turn`], for a reader.
pub(super) async fn await_turn_to_read() -> Option<OwnedSemaphorePermit> {
    let Lane { reading, waiting, .. } = CURRENT.try_with(Lane::clone).ok()?;
    let _waiting = waiting.try_acquire();
    reading.acquire_owned().await.ok()
}

pub(super) fn is_urgent() -> bool {
    CURRENT.try_with(|lane| lane.is_urgent).unwrap_or(false)
}
