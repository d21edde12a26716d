//! Bounds what one sandbox's unread downloads hold of the kernel's TCP memory, which the whole machine shares.
//!
//! The kernel grows a receive buffer to many megabytes, and a fast download from far away needs that. So a grown
//! buffer counts only while its connection is not being read, and only those past the budget are made small.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::socket::Socket;

const BUDGET_BYTES: usize = 32 << 20;
/// A buffer up to this size does not count.
const SMALL_BYTES: usize = 256 << 10;

/// The bytes that count, of all of a sandbox's connections to upstreams.
#[derive(Clone, Default)]
pub(crate) struct ReceiveBudget(Arc<AtomicUsize>);

/// One connection's part in a budget.
pub(crate) struct ReceiveBuffer {
    budget: ReceiveBudget,
    /// As last measured.
    size: usize,
    read_since_measured: usize,
    counted: usize,
}

impl ReceiveBuffer {
    pub(crate) fn new(budget: ReceiveBudget) -> Self {
        Self { budget, size: 0, read_since_measured: 0, counted: 0 }
    }

    /// After a read that has found data, since it may be the last for a long time.
    pub(crate) fn record_read(&mut self, socket: &Socket, bytes: usize) {
        self.read_since_measured += bytes;
        // A buffer grows only by being read, so it need not be measured at each read.
        if self.read_since_measured >= self.size.max(SMALL_BYTES) / 4 {
            (self.size, self.read_since_measured) = (socket.receive_buffer(), 0);
        }
        if self.size <= SMALL_BYTES || self.size == self.counted {
            return;
        }
        self.record_drained();
        self.counted = self.size;
        if self.budget.0.fetch_add(self.size, Ordering::Relaxed) >= BUDGET_BYTES {
            self.record_drained();
            socket.fix_receive_buffer(SMALL_BYTES);
            self.size = SMALL_BYTES;
        }
    }

    /// After a read that has to wait, since whatever arrives will then be read.
    pub(crate) fn record_drained(&mut self) {
        if self.counted > 0 {
            self.budget.0.fetch_sub(std::mem::take(&mut self.counted), Ordering::Relaxed);
        }
    }
}

impl Drop for ReceiveBuffer {
    fn drop(&mut self) {
        self.record_drained();
    }
}
