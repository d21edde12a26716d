//! Keeps a sandbox or a visitor within an allowance, so that neither can starve the others.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

/// Holds something to a rate. It keeps the time by which all that was spent is paid for.
pub(crate) struct RateLimiter {
    /// How far ahead of its rate it may run.
    burst: Duration,
    paid_by: Mutex<Instant>,
}

impl RateLimiter {
    pub(crate) fn new(burst: Duration) -> Self {
        Self { burst, paid_by: Mutex::new(Instant::now()) }
    }

    pub(crate) fn try_acquire(&self, per_second: u32) -> bool {
        let (mut paid_by, now) = (self.lock(), Instant::now());
        let then = paid_by.max(now) + Duration::from_secs(1) / per_second;
        let is_within = then <= now + self.burst;
        if is_within {
            *paid_by = then;
        }
        is_within
    }

    pub(crate) fn consume(&self, amount: usize, per_second: u64) {
        let mut paid_by = self.lock();
        *paid_by = paid_by.max(Instant::now()) + Duration::from_secs_f64(amount as f64 / per_second as f64);
    }

    /// How long to wait before spending more, if at all.
    pub(crate) fn delay(&self) -> Option<Duration> {
        self.lock().checked_duration_since(Instant::now() + self.burst)
    }

    fn lock(&self) -> MutexGuard<'_, Instant> {
        self.paid_by.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Counts what is open, against a limit that may change.
#[derive(Default)]
pub(crate) struct ConcurrencyLimit(Arc<AtomicU32>);

pub(crate) struct Permit(Arc<AtomicU32>);

impl ConcurrencyLimit {
    pub(crate) fn try_acquire(&self, limit: u32) -> Option<Permit> {
        let taken = self
            .0
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |taken| (taken < limit).then_some(taken + 1));
        taken.ok().map(|_| Permit(Arc::clone(&self.0)))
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
    async fn a_pace_allows_its_burst_and_then_its_rate() {
        let pace = RateLimiter::new(Duration::from_secs(1));
        let admitted = || (0..100).filter(|_| pace.try_acquire(10)).count();
        assert_eq!(admitted(), 10);
        tokio::time::advance(Duration::from_millis(300)).await;
        assert_eq!(admitted(), 3);
        tokio::time::advance(Duration::from_secs(60)).await;
        pace.consume(3000, 1000);
        assert_eq!(pace.delay(), Some(Duration::from_secs(2)));
    }
}
