//! Bounds the kernel TCP memory that one sandbox's unread downloads can hold, since the whole machine shares that
//! memory.
//!
//! The kernel grows a receive buffer to many megabytes, which a fast download from far away needs. So a large buffer
//! counts against the budget only while its connection is not being read, and only buffers beyond the budget are
//! shrunk.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::socket::Socket;

const BUDGET_BYTES: usize = 32 << 20;
/// A buffer up to this size does not count against the budget.
const SMALL_BYTES: usize = 256 << 10;

/// The total size of the large, unread receive buffers of one sandbox's upstream connections.
#[derive(Clone, Default)]
pub(crate) struct ReceiveBudget(Arc<AtomicUsize>);

/// Accounts for one connection's receive buffer in a [`ReceiveBudget`].
pub(crate) struct ReceiveBuffer {
    budget: ReceiveBudget,
    /// The buffer's size when last measured.
    size: usize,
    read_since_measured: usize,
    counted: usize,
}

impl ReceiveBuffer {
    pub(crate) fn new(budget: ReceiveBudget) -> Self {
        Self { budget, size: 0, read_since_measured: 0, counted: 0 }
    }

    /// Call after a read that returned data. The reader may not come back for a long time, so the buffer starts to
    /// count.
    pub(crate) fn record_read(&mut self, socket: &Socket, bytes: usize) {
        self.read_since_measured += bytes;
        // The kernel grows a buffer only as data is read, so measuring after a quarter of its size is often enough.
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

    /// Call after a read that is pending. The reader will take whatever arrives, so the buffer stops counting.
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
