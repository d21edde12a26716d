//! Asks control for a sandbox that this role does not have in memory, such as a cold sandbox.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use porthole_runtime::channel::Sender;
use porthole_wire::watch::{Report, SandboxQuery};
use tokio::sync::oneshot;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PENDING: usize = 4096;
/// A lower limit for queries by name. Unauthenticated clients can cause these queries, which must not crowd out queries
/// by id.
const MAX_PENDING_BY_NAME: usize = 256;

#[derive(Default)]
pub struct SandboxLoader(Mutex<State>);

#[derive(Default)]
struct State {
    control: Option<Sender<Report>>,
    /// When the watch stream was lost, if it is down.
    disconnected_since: Option<Instant>,
    pending: HashMap<u64, (SandboxQuery, oneshot::Sender<()>)>,
}

/// Control is unreachable or failed the query, or too many queries are pending.
#[derive(Debug)]
pub struct ControlUnavailable;

impl SandboxLoader {
    /// Sends a query and waits for its completion. On success, the role has received the sandbox if any matches.
    pub async fn ask(&self, query: SandboxQuery) -> Result<(), ControlUnavailable> {
        let is_by_id = matches!(query, SandboxQuery::Id(_) | SandboxQuery::Awaited(_));
        let limit = if is_by_id { MAX_PENDING } else { MAX_PENDING_BY_NAME };
        let (waiter, answer) = oneshot::channel();
        {
            let mut state = self.0.lock();
            if state.control.is_none() && state.pending.len() >= limit {
                state.pending.retain(|_, (_, waiter)| !waiter.is_closed());
            }
            let is_control_down = state.disconnected_since.is_some_and(|since| since.elapsed() > TIMEOUT);
            if state.pending.len() >= limit || is_control_down {
                return Err(ControlUnavailable);
            }
            // Tags are random, because during a reload all processes of a role receive each other's completions.
            let tag = RandomState::new().hash_one(());
            state.send_query(tag, &query);
            state.pending.insert(tag, (query, waiter));
        }
        tokio::time::timeout(TIMEOUT, answer).await.ok().and_then(Result::ok).ok_or(ControlUnavailable)
    }

    /// Completes a query, when control's `Loaded` change arrives.
    pub fn answer(&self, tag: u64, has_failed: bool) {
        self.0.lock().pending.remove(&tag).filter(|_| !has_failed).map(|(_, waiter)| waiter.send(()));
    }

    /// Sets or clears the watch stream that carries the queries. Pending queries are resent on a new stream, so that
    /// they survive a reload of control.
    pub fn set_control(&self, control: Option<&Sender<Report>>) {
        let mut state = self.0.lock();
        state.control = control.cloned();
        state.disconnected_since =
            control.is_none().then(|| state.disconnected_since.unwrap_or_else(Instant::now));
        state.pending.iter().for_each(|(tag, (query, _))| state.send_query(*tag, query));
    }
}

impl State {
    /// Sends from a separate task. A pending query counts against the limit until it completes, so it must be sent even
    /// if its caller is cancelled.
    fn send_query(&self, tag: u64, query: &SandboxQuery) {
        if let Some(control) = self.control.clone() {
            let report = Report::LoadSandbox { tag, query: query.clone() };
            tokio::spawn(async move { control.send(report).await });
        }
    }
}
