//! How a role asks control for a sandbox that it has not been told of.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use porthole_runtime::channel::Sender;
use porthole_wire::watch::{Report, SandboxQuery};
use tokio::sync::oneshot;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_WAITING: usize = 4096;
/// Anyone can make the edge ask for a name, so such questions must leave room for the others.
const MAX_WAITING_FOR_STRANGER: usize = 256;

#[derive(Default)]
pub struct SandboxLoader(Mutex<Line>);

#[derive(Default)]
struct Line {
    control: Option<Sender<Report>>,
    missed_since: Option<Instant>,
    waiting: HashMap<u64, (SandboxQuery, oneshot::Sender<()>)>,
}

/// Control is away, or has too much to do.
#[derive(Debug)]
pub struct ControlUnavailable;

impl SandboxLoader {
    /// When this succeeds, the role has been told of the sandbox, or there is none.
    pub async fn ask(&self, query: SandboxQuery) -> Result<(), ControlUnavailable> {
        let most = if matches!(query, SandboxQuery::Id(_) | SandboxQuery::Awaited(_)) {
            MAX_WAITING
        } else {
            MAX_WAITING_FOR_STRANGER
        };
        let (waiter, answer) = oneshot::channel();
        {
            let mut line = self.lock();
            if line.control.is_none() && line.waiting.len() >= most {
                line.waiting.retain(|_, (_, waiter)| !waiter.is_closed());
            }
            if line.waiting.len() >= most || line.missed_since.is_some_and(|since| since.elapsed() > TIMEOUT)
            {
                return Err(ControlUnavailable);
            }
            // By chance, since every process of a role hears the answers.
            let tag = RandomState::new().hash_one(());
            line.put(tag, &query);
            line.waiting.insert(tag, (query, waiter));
        }
        tokio::time::timeout(TIMEOUT, answer).await.ok().and_then(Result::ok).ok_or(ControlUnavailable)
    }

    pub fn answer(&self, tag: u64, has_failed: bool) {
        self.lock().waiting.remove(&tag).filter(|_| !has_failed).map(|(_, waiter)| waiter.send(()));
    }

    /// Open questions wait for the next control, as they must in a reload.
    pub fn set_control(&self, control: Option<&Sender<Report>>) {
        let mut line = self.lock();
        line.control = control.cloned();
        line.missed_since = control.is_none().then(|| line.missed_since.unwrap_or_else(Instant::now));
        line.waiting.iter().for_each(|(tag, (query, _))| line.put(*tag, query));
    }

    fn lock(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Line {
    /// In a task of its own: a question that is counted must be asked, though its visitor has left.
    fn put(&self, tag: u64, query: &SandboxQuery) {
        if let Some(control) = self.control.clone() {
            let question = Report::LoadSandbox { tag, query: query.clone() };
            tokio::spawn(async move { control.send(question).await });
        }
    }
}
