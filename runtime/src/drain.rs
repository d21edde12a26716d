//! Graceful shutdown of a role's process. When a reload replaces the process, it drains: it accepts no new work, and
//! exits once its work in progress has finished.
//!
//! The whole process drains at once, so the state is global.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::task::TaskTracker;
pub use tokio_util::task::task_tracker::TaskTrackerToken as Work;
use tokio_util::task::task_tracker::TrackedFuture;

use crate::CancelFlag;

static DRAIN: LazyLock<CancelFlag> = LazyLock::new(CancelFlag::default);
static WORK: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);

/// From a role's process to the supervisor, as one line of JSON each.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RoleReport {
    /// The process has validated its settings and files, and has changed nothing yet.
    Prepared,
    /// The process is serving.
    Ready,
    /// The process accepts no new work and has released the role's lock, so its successor may start.
    Released,
    Failed(String),
}

impl RoleReport {
    pub fn send_to(&self, mut supervisor: &UnixStream) {
        let _ = writeln!(supervisor, "{}", serde_json::json!(self));
    }
}

/// A role's process: its lock file, and its socket to the supervisor.
pub struct RoleProcess {
    /// Whether this process replaces another in a reload, in which case clients may already be waiting.
    pub is_successor: bool,
    supervisor: Option<UnixStream>,
    lock: Mutex<Option<File>>,
}

impl RoleProcess {
    /// `lock` is the locked file that keeps a second process from running the same role.
    pub fn new(lock: File, supervisor: Option<UnixStream>, is_successor: bool) -> Self {
        Self { is_successor, supervisor, lock: Mutex::new(Some(lock)) }
    }

    pub fn ready(&self) {
        match &self.supervisor {
            Some(supervisor) => RoleReport::Ready.send_to(supervisor),
            None => tracing::info!("ready"),
        }
    }

    /// Releases the role's lock so that the successor can start, and waits until this process has no work left.
    pub async fn release_and_drain(&self) {
        self.lock.lock().take();
        self.supervisor.iter().for_each(|supervisor| RoleReport::Released.send_to(supervisor));
        idle().await;
    }
}

/// Starts draining.
pub fn start() {
    DRAIN.set();
}

pub fn is_draining() -> bool {
    DRAIN.is_set()
}

/// Resolves when draining starts.
pub fn draining() -> impl Future<Output = ()> {
    DRAIN.wait()
}

/// Runs `service` until draining starts.
pub fn until_draining(service: impl Future) -> impl Future<Output = ()> {
    as_work(async move {
        tokio::select! {
            biased;
            () = draining() => {}
            _ = service => {}
        }
    })
}

/// Returns a guard that keeps a draining process from exiting.
pub fn work() -> Work {
    WORK.token()
}

/// Keeps a draining process from exiting until `future` has finished or been dropped.
pub fn as_work<F: Future>(future: F) -> TrackedFuture<F> {
    WORK.track_future(future)
}

/// Waits until no [`Work`] guard and no tracked future is left.
pub async fn idle() {
    WORK.close();
    WORK.wait().await;
}
