//! Ends a connection whose client asks and cancels without end. That costs it nothing, and takes no stream's place.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use crate::proxy::limits::RateLimiter;

const PER_SECOND: u32 = 100;
const BURST: Duration = Duration::from_secs(10);
/// Several pages' worth.
pub(super) const AT_ONCE: usize = PER_SECOND as usize * BURST.as_secs() as usize;

/// Of one connection.
pub(crate) struct Resets {
    pace: RateLimiter,
    excess: Notify,
}

/// Dropped before it is [`PendingStream::answered`], it counts as a reset.
pub(crate) struct PendingStream(Option<Arc<Resets>>);

impl Resets {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { pace: RateLimiter::new(BURST), excess: Notify::new() })
    }

    pub(crate) fn asked(self: &Arc<Self>) -> PendingStream {
        PendingStream(Some(Arc::clone(self)))
    }

    pub(crate) async fn excess(&self) {
        self.excess.notified().await;
    }
}

impl PendingStream {
    pub(crate) fn answered(mut self) {
        self.0 = None;
    }
}

impl Drop for PendingStream {
    fn drop(&mut self) {
        if let Some(resets) = self.0.take().filter(|resets| !resets.pace.try_acquire(PER_SECOND)) {
            resets.excess.notify_one();
        }
    }
}
