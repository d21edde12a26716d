//! Makes a burst of requests take turns at dialling a sandbox. The host holds only so many dials, and cannot see a
//! visitor leave, so the others wait here.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use porthole_config::Port;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::proxy::failure::{Code, Failure};

/// Twice the number that the host connects at once.
const MAX_DIALS: usize = 64;
/// As long as the host gives a dial.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(120);

/// Each port has a queue of its own, so that one that is slow to open holds up no other.
#[derive(Default)]
pub(super) struct DialQueues(Mutex<Vec<(Key, Weak<Semaphore>)>>);

/// Health checks queue apart, since they do not wait for a wake.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key {
    pub(super) port: Port,
    pub(super) is_health_check: bool,
}

impl DialQueues {
    /// The permit is to be held until the host has answered.
    pub(super) async fn wait(&self, key: Key) -> Result<OwnedSemaphorePermit, Failure> {
        let permit = timeout(QUEUE_TIMEOUT, self.queue(key).acquire_owned()).await.ok().and_then(Result::ok);
        permit
            .ok_or(Code::WakeTimeout.because("It did not take the connection in time. Reload to try again."))
    }

    fn queue(&self, key: Key) -> Arc<Semaphore> {
        let mut queues = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        queues.retain(|(_, queue)| queue.strong_count() > 0);
        queues.iter().filter(|(own, _)| *own == key).find_map(|(_, queue)| queue.upgrade()).unwrap_or_else(
            || {
                let queue = Arc::new(Semaphore::new(MAX_DIALS));
                queues.push((key, Arc::downgrade(&queue)));
                queue
            },
        )
    }
}
