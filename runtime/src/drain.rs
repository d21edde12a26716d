//! A role's time in office, from its start to the end of what it had begun when a reload replaced it.
//!
//! It is the whole process that retires, so this state is the process's.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::task::{Poll, Waker};

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
pub use tokio_util::task::task_tracker::TaskTrackerToken as Work;
use tokio_util::task::task_tracker::TrackedFuture;

static IS_DRAINING: AtomicBool = AtomicBool::new(false);
static DRAIN: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);
static WORK: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);

/// What a role tells its supervisor, one a line.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RoleReport {
    /// Its settings and files are good, and it has touched nothing yet.
    Prepared,
    Ready,
    /// It takes on nothing new, and a successor may begin.
    Released,
    Failed(String),
}

impl RoleReport {
    pub fn tell(&self, mut supervisor: &UnixStream) {
        let _ = writeln!(supervisor, "{}", serde_json::json!(self));
    }
}

pub struct RoleProcess {
    /// Whether visitors are waiting that its predecessor would have served.
    pub is_successor: bool,
    supervisor: Option<UnixStream>,
    lock: Mutex<Option<File>>,
}

impl RoleProcess {
    /// `lock` is what keeps a second process out of this role.
    pub fn new(lock: File, supervisor: Option<UnixStream>, is_successor: bool) -> Self {
        Self { is_successor, supervisor, lock: Mutex::new(Some(lock)) }
    }

    pub fn ready(&self) {
        match &self.supervisor {
            Some(supervisor) => RoleReport::Ready.tell(supervisor),
            None => tracing::info!("ready"),
        }
    }

    /// Lets the successor begin, and returns when this process has no work left.
    pub async fn release_and_drain(&self) {
        self.lock.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.supervisor.iter().for_each(|supervisor| RoleReport::Released.tell(supervisor));
        idle().await;
    }
}

pub fn begin() {
    IS_DRAINING.store(true, Ordering::SeqCst);
    DRAIN.cancel();
}

pub fn is_draining() -> bool {
    IS_DRAINING.load(Ordering::SeqCst)
}

/// Every connection polls this at each turn, so it takes the lock that they share only once.
pub async fn draining() {
    let (mut cancelled, mut known) = (pin!(DRAIN.cancelled()), None::<Waker>);
    let poll = std::future::poll_fn(|context| {
        if is_draining() {
            return Poll::Ready(());
        } else if known.as_ref().is_some_and(|known| known.will_wake(context.waker())) {
            return Poll::Pending;
        }
        known = Some(context.waker().clone());
        cancelled.as_mut().poll(context)
    });
    poll.await;
}

/// Runs `service` until the process retires.
pub fn until_draining(service: impl Future) -> impl Future<Output = ()> {
    as_work(async move {
        tokio::select! {
            biased;
            () = draining() => {}
            _ = service => {}
        }
    })
}

/// A retiring process does not end while this is held.
pub fn work() -> Work {
    WORK.token()
}

pub fn as_work<F: Future>(future: F) -> TrackedFuture<F> {
    WORK.track_future(future)
}

/// Returns at the next moment with no work.
pub async fn idle() {
    WORK.close();
    WORK.wait().await;
}
