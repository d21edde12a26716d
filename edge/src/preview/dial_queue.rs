//! Limits the concurrent dials to one sandbox. The host accepts a limited number of dials and cannot tell when a
//! visitor leaves, so the rest of a burst of requests waits here.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use porthole_config::Port;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::proxy::failure::{Code, Failure};

/// Twice the number of dials that the host performs at once.
const MAX_DIALS: usize = 64;
/// Equal to the host's own timeout for a dial.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(120);

/// One queue for each port, so that a port that is slow to open delays no other port.
#[derive(Default)]
pub(super) struct DialQueues(Mutex<Vec<(Key, Weak<Semaphore>)>>);

/// Probes have separate queues, because they do not wait for a start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key {
    pub(super) port: Port,
    pub(super) is_probe: bool,
}

impl DialQueues {
    /// Waits for a permit to dial. Hold the permit until the host has replied.
    pub(super) async fn wait(&self, key: Key) -> Result<OwnedSemaphorePermit, Failure> {
        let permit = timeout(QUEUE_TIMEOUT, self.queue(key).acquire_owned()).await.ok().and_then(Result::ok);
        let detail = "The sandbox did not accept the connection in time. Reload to try again.";
        permit.ok_or(Code::WakeTimeout.because(detail))
    }

    fn queue(&self, key: Key) -> Arc<Semaphore> {
        let mut queues = self.0.lock();
        queues.retain(|(_, queue)| queue.strong_count() > 0);
        let existing = queues.iter().filter(|(own, _)| *own == key).find_map(|(_, queue)| queue.upgrade());
        existing.unwrap_or_else(|| {
            let queue = Arc::new(Semaphore::new(MAX_DIALS));
            queues.push((key, Arc::downgrade(&queue)));
            queue
        })
    }
}
