//! Defends against the rapid reset attack on HTTP/2 and HTTP/3. A cancelled stream does not count against the limit
//! on concurrent streams, so cancellations get a rate limit of their own.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use crate::proxy::limits::RateLimiter;

const PER_SECOND: u32 = 100;
const BURST: Duration = Duration::from_secs(10);
/// The burst of cancellations that is allowed: enough for a browser to abandon several pages while they load.
pub(super) const MAX_PENDING_RESETS: usize = PER_SECOND as usize * BURST.as_secs() as usize;

/// Limits how fast the client of one connection cancels requests.
pub(crate) struct ResetLimiter {
    rate: RateLimiter,
    exceeded: Notify,
}

/// A request that has no response yet. If dropped before [`PendingStream::mark_responded`], it counts as a reset.
pub(crate) struct PendingStream(Option<Arc<ResetLimiter>>);

impl ResetLimiter {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { rate: RateLimiter::new(BURST), exceeded: Notify::new() })
    }

    pub(crate) fn track_stream(self: &Arc<Self>) -> PendingStream {
        PendingStream(Some(Arc::clone(self)))
    }

    /// Returns once the client has exceeded the limit. The caller then closes the connection.
    pub(crate) async fn exceeded(&self) {
        self.exceeded.notified().await;
    }
}

impl PendingStream {
    pub(crate) fn mark_responded(mut self) {
        self.0 = None;
    }
}

impl Drop for PendingStream {
    fn drop(&mut self) {
        if let Some(limiter) = self.0.take().filter(|limiter| !limiter.rate.try_acquire(PER_SECOND)) {
            limiter.exceeded.notify_one();
        }
    }
}
