//! Shares the write queue between callers, so that no caller can fill it.
//!
//! Each caller's work runs in a lane, which has only a few jobs in the queue at a time. The rest wait in the lane, and
//! delay nobody else. Work outside any lane, such as a role's report, goes straight to the queue.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use porthole_config::Name;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, Result};
use crate::store::KeyDigest;

/// New work is refused while this many of a lane's jobs wait.
const MAX_WAITING: usize = 4096;

tokio::task_local! {
    static CURRENT: Arc<Lane>;
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Owner {
    /// The calls with a tenant's keys, or with the keys that are not confined.
    Keys { tenant: Option<Name>, is_urgent: bool },
    /// The checks of credentials that are probably not valid.
    UnknownKeys,
    /// The edges' look-ups of names that anyone can make up.
    UnknownNames,
}

struct Lane {
    in_queue: Arc<Semaphore>,
    /// Each job that waits holds a clone.
    waiting: Arc<()>,
}

pub(crate) struct Lanes {
    jobs_per_lane: usize,
    lanes: Mutex<HashMap<Owner, Arc<Lane>>>,
    /// The tenant of each key that has been valid. This only chooses a lane: the store decides whether a key is valid.
    keys: Mutex<HashMap<KeyDigest, Option<Name>>>,
}

impl Lanes {
    pub(super) fn new(jobs_per_lane: usize) -> Self {
        Self { jobs_per_lane, lanes: Mutex::default(), keys: Mutex::default() }
    }

    /// Runs `work` in the owner's lane, or refuses if too much waits there. Work that has begun is never refused, so
    /// that it cannot be left half done.
    pub(crate) async fn run<T>(&self, owner: Owner, work: impl Future<Output = Result<T>>) -> Result<T> {
        let is_known = matches!(owner, Owner::Keys { .. });
        let new_lane = || {
            let jobs = if is_known { self.jobs_per_lane } else { 1 };
            Arc::new(Lane { in_queue: Arc::new(Semaphore::new(jobs)), waiting: Arc::default() })
        };
        let lane = Arc::clone(self.lanes.lock().entry(owner).or_insert_with(new_lane));
        match Arc::strong_count(&lane.waiting) > MAX_WAITING {
            true if is_known => Err(Error::TenantBusy),
            true => Err(Error::Overloaded),
            false => CURRENT.scope(lane, work).await,
        }
    }

    pub(crate) fn owner_of(&self, key: &KeyDigest, is_urgent: bool) -> Owner {
        self.keys
            .lock()
            .get(key)
            .map_or(Owner::UnknownKeys, |tenant| Owner::Keys { tenant: tenant.clone(), is_urgent })
    }

    pub(crate) fn learn_key(&self, key: KeyDigest, tenant: Option<Name>) {
        self.keys.lock().insert(key, tenant);
    }

    pub(crate) fn forget_key(&self, key: &KeyDigest) {
        self.keys.lock().remove(key);
    }
}

/// Waits until the current task's lane may put a job in the queue. Hold the result until that job is done.
pub(super) async fn await_turn() -> Option<OwnedSemaphorePermit> {
    let lane = CURRENT.try_with(Arc::clone).ok()?;
    let _waiting = Arc::clone(&lane.waiting);
    Arc::clone(&lane.in_queue).acquire_owned().await.ok()
}
