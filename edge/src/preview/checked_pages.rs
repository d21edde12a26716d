//! Bounds the work that learning a sandbox's host name may cause.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::proxy::limits::{ConcurrencyLimit, Permit, RateLimiter};

/// How long before a page is checked again.
const HOLD_OFF: Duration = Duration::from_secs(60);
const MAX_PAGES: usize = 64;
/// Each check buffers the start of a page.
const MAX_CHECKS_AT_ONCE: u32 = 4;
/// Each change is a write to the store, so after a burst there is one a second.
const CHANGE_BURST: Duration = Duration::from_secs(10);

pub(super) struct CheckedPages {
    pages: Mutex<Vec<(u64, Instant)>>,
    checks: ConcurrencyLimit,
    changes: RateLimiter,
}

impl Default for CheckedPages {
    fn default() -> Self {
        Self {
            pages: Mutex::default(),
            checks: ConcurrencyLimit::default(),
            changes: RateLimiter::new(CHANGE_BURST),
        }
    }
}

impl CheckedPages {
    /// A permit to check the page with this hash, unless it has been checked lately or there are too many checks.
    pub(super) fn begin(&self, page: u64) -> Option<Permit> {
        let mut pages = self.pages.lock();
        pages.retain(|(_, checked_at)| checked_at.elapsed() < HOLD_OFF);
        if pages.len() == MAX_PAGES || pages.iter().any(|(checked, _)| *checked == page) {
            return None;
        }
        self.checks.try_acquire(MAX_CHECKS_AT_ONCE).inspect(|_| pages.push((page, Instant::now())))
    }

    /// Whether the host name may change now. If so, every page will be checked again.
    pub(super) fn try_change(&self) -> bool {
        let is_within_rate = self.changes.try_acquire(1);
        if is_within_rate {
            self.pages.lock().clear();
        }
        is_within_rate
    }
}
