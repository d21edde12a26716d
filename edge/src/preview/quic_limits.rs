//! Keeps a QUIC connection's stream limit and receive window small until one of its requests has passed the access
//! check. Each stream can hold an unfinished head, and QUIC buffers out-of-order data in this process and not in the
//! kernel.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use quinn::{Connection, TransportConfig};

use crate::proxy::{CONNECTION_WINDOW, MAX_STREAMS};

const INITIAL_STREAMS: u32 = 16;
const INITIAL_WINDOW: u32 = 1 << 20;

/// A QUIC connection that still has its initial limits. Each of its requests carries a clone as an extension, with
/// which the handler lifts the limits.
#[derive(Clone)]
pub(super) struct RestrictedConnection {
    quic: Connection,
    is_lifted: Arc<AtomicBool>,
}

impl RestrictedConnection {
    pub(super) fn set_initial_limits(transport: &mut TransportConfig) {
        transport.max_concurrent_bidi_streams(INITIAL_STREAMS.into());
        transport.max_concurrent_uni_streams(INITIAL_STREAMS.into());
        transport.receive_window(INITIAL_WINDOW.into());
    }

    pub(super) fn new(quic: Connection) -> Self {
        Self { quic, is_lifted: Arc::default() }
    }

    pub(super) fn if_restricted(&self) -> Option<Self> {
        (!self.is_lifted.load(Ordering::Relaxed)).then(|| self.clone())
    }

    pub(super) fn lift_limits(self) {
        self.is_lifted.store(true, Ordering::Relaxed);
        self.quic.set_max_concurrent_bi_streams(MAX_STREAMS.into());
        self.quic.set_receive_window(CONNECTION_WINDOW.into());
    }
}
