//! The gateway's queue of approvals: deduplicates identical requests, times them out, and keeps control informed.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use jiff::Timestamp;
use parking_lot::Mutex;
use porthole_config::approval::{ApprovalId, Scope, ShownRequest};
use porthole_config::log::Event;
use porthole_config::{Name, SandboxId};
use porthole_runtime::channel::{Closed, Sender};
use porthole_wire::approvals::{
    ApprovalCommand, ApprovalReport, BODY_PART_BYTES, Decision, HeldRequest, MAX_HELD,
};
use porthole_wire::plugins::Blob;
use porthole_wire::watch::Report;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const MAX_PER_SANDBOX: usize = 32;
/// How long an approval outlives its last request. A client that times out and retries then keeps its approval.
const RETRY_GRACE: Duration = Duration::from_secs(5);
/// Bounds the reports that a guest can cause.
const REPORT_INTERVAL: Duration = Duration::from_millis(20);

pub(super) type Fingerprint = Box<[u8]>;

pub(super) struct NewApproval {
    pub(super) sandbox: SandboxId,
    pub(super) timeout: Duration,
    pub(super) event: Event,
    pub(super) scope: Scope,
    pub(super) request: Option<ShownRequest>,
    /// As they will be sent.
    pub(super) headers: HeaderMap,
    /// As it is shown.
    pub(super) body: Bytes,
}

/// How the wait of one request has ended.
#[derive(Clone)]
pub(super) enum WaitResult {
    Approved,
    /// The approval went to an identical request.
    ApprovedAnother,
    Rejected {
        by: Name,
    },
    Expired,
    Withdrawn,
}

#[derive(Default)]
pub(super) struct ApprovalQueue {
    entries: Mutex<HashMap<Fingerprint, Arc<Entry>>>,
    changes: watch::Sender<()>,
}

struct Entry {
    held: HeldRequest,
    headers: HeaderMap,
    body: Bytes,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    /// The numbers of the requests that wait.
    waiters: BTreeSet<u64>,
    last_number: u64,
    ending: Option<WaitResult>,
    /// The request that an approval lets pass.
    chosen: Option<u64>,
}

/// One request's place in the queue.
pub(super) struct Waiter {
    queue: Arc<ApprovalQueue>,
    entry: Arc<Entry>,
    number: u64,
}

impl ApprovalQueue {
    /// `new` is ignored if an identical request is in the queue. The error describes a limit.
    pub(super) fn join(
        self: &Arc<Self>,
        fingerprint: Fingerprint,
        new: NewApproval,
    ) -> Result<Waiter, String> {
        let mut entries = self.entries.lock();
        let joined = entries.get(&fingerprint).and_then(|entry| self.add_waiter(entry));
        if let Some(waiter) = joined {
            return Ok(waiter);
        }
        let NewApproval { sandbox, timeout, event, scope, request, headers, body } = new;
        if entries.values().filter(|entry| entry.held.sandbox == sandbox).count() >= MAX_PER_SANDBOX {
            return Err(format!("the limit is {MAX_PER_SANDBOX} requests that wait for approval"));
        } else if entries.len() >= MAX_HELD {
            return Err(format!("the limit is {MAX_HELD} requests on one host that wait for approval"));
        }
        let created_at = Timestamp::now();
        let held = HeldRequest {
            id: random_id(),
            sandbox,
            created_at,
            expires_at: created_at + timeout,
            event,
            scope,
            request,
        };
        let entry = Arc::new(Entry { held, headers, body, state: watch::Sender::default() });
        let waiter = self.add_waiter(&entry).expect("a new entry has not ended");
        entries.insert(fingerprint.clone(), Arc::clone(&entry));
        tokio::spawn(Arc::clone(self).remove_when_ended(fingerprint, entry, timeout));
        Ok(waiter)
    }

    /// Carries out control's order, and returns the report that answers it.
    pub(super) fn apply(&self, order: ApprovalCommand) -> Option<ApprovalReport> {
        let find = |id: &ApprovalId| self.entries.lock().values().find(|entry| entry.held.id == *id).cloned();
        match order {
            ApprovalCommand::Decide { id, decision } => {
                find(&id)?.decide(decision).then_some(ApprovalReport::Decided(id))
            }
            ApprovalCommand::ReadBody { id, offset } => {
                let entry = find(&id)?;
                let part = entry.body.get(offset..)?.chunks(BODY_PART_BYTES).next().unwrap_or_default();
                Some(ApprovalReport::Body { id, offset, part: Blob(part.into()) })
            }
        }
    }

    /// Reports the queue, and then each change to it, until the watch stream closes.
    pub(super) async fn keep_reporting(&self, reports: &Sender<Report>) -> Result<(), Closed> {
        let (mut changes, mut reported) =
            (self.changes.subscribe(), HashMap::<ApprovalId, (Arc<Entry>, usize)>::new());
        loop {
            let mut updates = Vec::new();
            for entry in self.entries.lock().values().filter(|entry| entry.state.borrow().ending.is_none()) {
                reported.entry(entry.held.id.clone()).or_insert_with(|| {
                    updates.push(ApprovalReport::Held(Box::new(entry.held.clone())));
                    (Arc::clone(entry), 1)
                });
            }
            reported.retain(|id, (entry, count)| {
                let (state, id) = (entry.state.borrow(), id.clone());
                match &state.ending {
                    // This can overtake the answer to the order, so it must say the same.
                    Some(WaitResult::ApprovedAnother | WaitResult::Rejected { .. }) => {
                        updates.push(ApprovalReport::Decided(id))
                    }
                    Some(ending) => updates.push(ApprovalReport::Ended {
                        id,
                        has_expired: matches!(ending, WaitResult::Expired),
                    }),
                    None if std::mem::replace(count, state.waiters.len()) == *count => {}
                    None => updates.push(ApprovalReport::Waiting { id, count: *count as u32 }),
                }
                state.ending.is_none()
            });
            for report in updates {
                reports.send(Report::Approval(report)).await?;
            }
            sleep(REPORT_INTERVAL).await;
            changes.changed().await.map_err(|_| Closed)?;
        }
    }

    /// `None` if the entry has ended.
    fn add_waiter(self: &Arc<Self>, entry: &Arc<Entry>) -> Option<Waiter> {
        let mut number = None;
        entry.state.send_if_modified(|state| {
            state.last_number += 1;
            number = state.ending.is_none().then_some(state.last_number);
            number.is_some_and(|number| state.waiters.insert(number))
        });
        self.changes.send_replace(());
        Some(Waiter { number: number?, queue: Arc::clone(self), entry: Arc::clone(entry) })
    }

    async fn remove_when_ended(
        self: Arc<Self>,
        fingerprint: Fingerprint,
        entry: Arc<Entry>,
        limit: Duration,
    ) {
        let mut state = entry.state.subscribe();
        let is_abandoned = |state: &State| state.ending.is_none() && state.waiters.is_empty();
        let ended = async {
            loop {
                let has_ended = state
                    .wait_for(|state| state.ending.is_some() || is_abandoned(state))
                    .await
                    .is_ok_and(|state| state.ending.is_some());
                if has_ended
                    || timeout(RETRY_GRACE, state.wait_for(|state| !is_abandoned(state))).await.is_err()
                {
                    break WaitResult::Withdrawn;
                }
            }
        };
        let ending = timeout(limit, ended).await.unwrap_or(WaitResult::Expired);
        entry.state.send_modify(|state| _ = state.ending.get_or_insert(ending));
        let mut entries = self.entries.lock();
        if entries.get(&fingerprint).is_some_and(|current| Arc::ptr_eq(current, &entry)) {
            entries.remove(&fingerprint);
        }
        self.changes.send_replace(());
    }
}

impl Entry {
    /// Returns whether the decision took effect. An approval goes to the latest request, whose client is the most likely
    /// to be there still.
    fn decide(&self, Decision { is_approved, by }: Decision) -> bool {
        self.state.send_if_modified(|state| {
            let is_open = state.ending.is_none() && !(is_approved && state.waiters.is_empty());
            if is_open {
                state.chosen = state.waiters.last().copied().filter(|_| is_approved);
                state.ending =
                    Some(if is_approved { WaitResult::ApprovedAnother } else { WaitResult::Rejected { by } });
            }
            is_open
        })
    }
}

impl Waiter {
    pub(super) fn id(&self) -> &ApprovalId {
        &self.entry.held.id
    }

    pub(super) async fn ending(&mut self) -> WaitResult {
        let mut state = self.entry.state.subscribe();
        match state.wait_for(|state| state.ending.is_some()).await.as_deref() {
            Ok(State { chosen, .. }) if *chosen == Some(self.number) => WaitResult::Approved,
            Ok(State { ending: Some(ending), .. }) => ending.clone(),
            _ => WaitResult::Withdrawn,
        }
    }

    /// Ends a wait that has got its answer, so that no retry is expected. Returns the headers that were shown.
    pub(super) fn finish(self) -> HeaderMap {
        self.entry.state.send_modify(|state| {
            state.waiters.remove(&self.number);
            if state.waiters.is_empty() {
                state.ending.get_or_insert(WaitResult::Withdrawn);
            }
        });
        self.entry.headers.clone()
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.entry.state.send_modify(|state| _ = state.waiters.remove(&self.number));
        self.queue.changes.send_replace(());
    }
}

fn random_id() -> ApprovalId {
    let mut bytes = [0; ApprovalId::LENGTH];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has randomness");
    String::from_iter(bytes.map(|byte| char::from(b'a' + byte % 26))).parse().expect("letters make an id")
}

#[cfg(test)]
mod tests {
    use porthole_config::Port;

    use super::*;

    fn join(queue: &Arc<ApprovalQueue>, sandbox: &str, fingerprint: u8) -> Result<Waiter, String> {
        let new = NewApproval {
            sandbox: sandbox.repeat(SandboxId::LENGTH).parse().unwrap(),
            timeout: Duration::from_secs(300),
            event: Event::default(),
            scope: Scope {
                host: "a.test".into(),
                port: Port::HTTPS,
                by_ceiling: false,
                is_singled_out: false,
                kind: None,
            },
            request: None,
            headers: HeaderMap::new(),
            body: Bytes::new(),
        };
        queue.join([sandbox.as_bytes()[0], fingerprint].into(), new)
    }

    fn approve(queue: &ApprovalQueue, id: &ApprovalId) -> bool {
        let decision = Decision { is_approved: true, by: Name::default_tenant() };
        queue.apply(ApprovalCommand::Decide { id: id.clone(), decision }).is_some()
    }

    #[tokio::test(start_paused = true)]
    async fn a_retry_keeps_its_approval_and_an_abandoned_approval_lets_nothing_pass() {
        let queue = Arc::default();
        let id = join(&queue, "a", 0).unwrap().id().clone();
        sleep(RETRY_GRACE / 2).await;
        assert!(!approve(&queue, &id));
        let [mut first, mut second] = [0, 0].map(|fingerprint| join(&queue, "a", fingerprint).unwrap());
        sleep(RETRY_GRACE * 2).await;
        assert!(approve(&queue, &id) && !approve(&queue, &id));
        assert!(matches!(
            (first.ending().await, second.ending().await),
            (WaitResult::ApprovedAnother, WaitResult::Approved)
        ));

        let later = join(&queue, "a", 0).unwrap().id().clone();
        sleep(RETRY_GRACE * 2).await;
        let mut last = join(&queue, "a", 0).unwrap();
        assert!(later != id && *last.id() != later);
        assert!(matches!(last.ending().await, WaitResult::Expired) && !approve(&queue, last.id()));
    }

    #[tokio::test]
    async fn a_full_queue_stops_only_its_own_sandbox() {
        let queue = Arc::default();
        let waiters = Vec::from_iter((0..100).map_while(|fingerprint| join(&queue, "a", fingerprint).ok()));
        assert_eq!(waiters.len(), MAX_PER_SANDBOX);
        assert!(join(&queue, "a", 0).is_ok() && join(&queue, "b", 0).is_ok());
    }
}
