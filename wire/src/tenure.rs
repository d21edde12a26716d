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

static IS_RETIRING: AtomicBool = AtomicBool::new(false);
static RETIREMENT: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);
static WORK: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);

/// What a role tells its supervisor, one a line.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Word {
    /// Its settings and files are good, and it has touched nothing yet.
    Prepared,
    Ready,
    /// It takes on nothing new, and a successor may begin.
    Released,
    Failed(String),
}

impl Word {
    pub fn tell(&self, mut supervisor: &UnixStream) {
        let _ = writeln!(supervisor, "{}", serde_json::json!(self));
    }
}

pub struct Tenure {
    /// Whether visitors are waiting that its predecessor would have served.
    pub is_successor: bool,
    supervisor: Option<UnixStream>,
    lock: Mutex<Option<File>>,
}

impl Tenure {
    /// `lock` is what keeps a second process out of this role.
    pub fn new(lock: File, supervisor: Option<UnixStream>, is_successor: bool) -> Self {
        Self { is_successor, supervisor, lock: Mutex::new(Some(lock)) }
    }

    pub fn ready(&self) {
        match &self.supervisor {
            Some(supervisor) => Word::Ready.tell(supervisor),
            None => tracing::info!("ready"),
        }
    }

    /// Lets the successor begin, and returns when this process has no work left.
    pub async fn make_way(&self) {
        self.lock.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.supervisor.iter().for_each(|supervisor| Word::Released.tell(supervisor));
        lull().await;
    }
}

pub fn retire() {
    IS_RETIRING.store(true, Ordering::SeqCst);
    RETIREMENT.cancel();
}

pub fn is_retiring() -> bool {
    IS_RETIRING.load(Ordering::SeqCst)
}

/// Every connection polls this at each turn, so it takes the lock that they share only once.
pub async fn retirement() {
    let (mut cancelled, mut known) = (pin!(RETIREMENT.cancelled()), None::<Waker>);
    let poll = std::future::poll_fn(|context| {
        if is_retiring() {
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
pub fn until_retirement(service: impl Future) -> impl Future<Output = ()> {
    as_work(async move {
        tokio::select! {
            biased;
            () = retirement() => {}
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
pub async fn lull() {
    WORK.close();
    WORK.wait().await;
}
