//! Rate limits and concurrency limits, which keep one sandbox or visitor from starving the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A token bucket, stored as one timestamp (the generic cell rate algorithm). Each call passes the rate, which may
/// therefore change.
pub(crate) struct RateLimiter {
    /// The size of the bucket, as time at the full rate.
    burst: Duration,
    /// When the bucket will be full again.
    refilled_at: Mutex<Instant>,
}

impl RateLimiter {
    pub(crate) fn new(burst: Duration) -> Self {
        Self { burst, refilled_at: Mutex::new(Instant::now()) }
    }

    pub(crate) fn try_acquire(&self, per_second: u32) -> bool {
        let (mut refilled_at, now) = (self.refilled_at.lock(), Instant::now());
        let next = refilled_at.max(now) + Duration::from_secs(1) / per_second;
        let is_within = next <= now + self.burst;
        if is_within {
            *refilled_at = next;
        }
        is_within
    }

    /// Takes `amount` even if that overdraws the bucket. [`Self::delay`] then says how long to wait.
    pub(crate) fn consume(&self, amount: usize, per_second: u64) {
        let mut refilled_at = self.refilled_at.lock();
        *refilled_at =
            refilled_at.max(Instant::now()) + Duration::from_secs_f64(amount as f64 / per_second as f64);
    }

    /// How long to wait before consuming more. `None` unless the bucket is overdrawn.
    pub(crate) fn delay(&self) -> Option<Duration> {
        self.refilled_at.lock().checked_duration_since(Instant::now() + self.burst)
    }
}

/// A semaphore that never waits. Each call passes the limit, which may therefore change.
#[derive(Default)]
pub(crate) struct ConcurrencyLimit(Arc<AtomicU32>);

pub(crate) struct Permit(Arc<AtomicU32>);

impl ConcurrencyLimit {
    pub(crate) fn try_acquire(&self, limit: u32) -> Option<Permit> {
        let increment = |count: u32| (count < limit).then_some(count + 1);
        let count = self.0.try_update(Ordering::Relaxed, Ordering::Relaxed, increment);
        count.ok().map(|_| Permit(Arc::clone(&self.0)))
    }

    pub(crate) fn in_use(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_rate_limiter_allows_its_burst_and_then_its_rate() {
        let limiter = RateLimiter::new(Duration::from_secs(1));
        let admitted = || (0..100).filter(|_| limiter.try_acquire(10)).count();
        assert_eq!(admitted(), 10);
        tokio::time::advance(Duration::from_millis(300)).await;
        assert_eq!(admitted(), 3);
        tokio::time::advance(Duration::from_secs(60)).await;
        limiter.consume(3000, 1000);
        assert_eq!(limiter.delay(), Some(Duration::from_secs(2)));
    }
}
