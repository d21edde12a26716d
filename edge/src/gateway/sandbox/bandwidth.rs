//! Counts a sandbox's bytes and enforces its bandwidth limit, across all its connections.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::Sleep;

use super::log_buffer::{Direction, LogBuffer};
use crate::proxy::ReceiveBudget;
use crate::proxy::limits::RateLimiter;

const BURST: Duration = Duration::from_millis(100);
/// Under a limit, one read or write moves at most one slice of a second's bytes.
const SLICES_PER_SECOND: u64 = 10;

pub(crate) struct Bandwidth {
    log: Arc<LogBuffer>,
    /// Zero for no limit.
    bytes_per_second: AtomicU64,
    limiters: [RateLimiter; 2],
    pub(crate) receive_budget: ReceiveBudget,
}

impl Bandwidth {
    pub(crate) fn new(log: Arc<LogBuffer>) -> Self {
        Self {
            log,
            bytes_per_second: AtomicU64::new(0),
            limiters: [BURST; 2].map(RateLimiter::new),
            receive_budget: ReceiveBudget::default(),
        }
    }

    pub(crate) fn set_limit(&self, bytes_per_second: Option<u64>) {
        self.bytes_per_second.store(bytes_per_second.unwrap_or(0), Ordering::Relaxed);
    }

    pub(crate) async fn wait_for_capacity(&self, direction: Direction) {
        let mut delay = None;
        std::future::poll_fn(|context| self.poll_capacity(context, direction, &mut delay)).await;
    }

    pub(crate) fn count(&self, direction: Direction, bytes: usize) {
        self.log.count(direction, bytes as u64);
        if let Some(rate) = self.rate() {
            self.limiters[direction as usize].consume(bytes, rate);
        }
    }

    fn rate(&self) -> Option<u64> {
        Some(self.bytes_per_second.load(Ordering::Relaxed)).filter(|rate| *rate > 0)
    }

    /// Waits until the limit admits more bytes, and returns the most to move at once. `None` means no limit.
    pub(crate) fn poll_capacity(
        &self,
        context: &mut Context<'_>,
        direction: Direction,
        delay: &mut Delay,
    ) -> Poll<Option<usize>> {
        loop {
            if let Some(sleep) = delay {
                ready!(sleep.as_mut().poll(context));
            }
            let rate = self.rate();
            let wait = rate.and_then(|_| self.limiters[direction as usize].delay());
            *delay = wait.map(|wait| Box::pin(tokio::time::sleep(wait)));
            if delay.is_none() {
                return Poll::Ready(rate.map(|rate| rate.div_ceil(SLICES_PER_SECOND) as usize));
            }
        }
    }
}

/// One stream's timer for [`Bandwidth::poll_capacity`].
pub(crate) type Delay = Option<Pin<Box<Sleep>>>;
