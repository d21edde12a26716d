//! A connection gets little room until one of its requests has been let in. In QUIC every stream can hold an
//! unfinished head, and data that arrives out of order waits in this process, not in the kernel.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use quinn::{Connection, TransportConfig};

use crate::proxy::{CONNECTION_WINDOW, MAX_STREAMS};

const STREAMS: u32 = 16;
const WINDOW: u32 = 1 << 20;

/// Travels in the extensions of a request whose connection has not been welcomed.
#[derive(Clone)]
pub(crate) struct Stranger {
    quic: Connection,
    is_welcome: Arc<AtomicBool>,
}

impl Stranger {
    pub(super) fn restrain(transport: &mut TransportConfig) {
        transport.max_concurrent_bidi_streams(STREAMS.into()).max_concurrent_uni_streams(STREAMS.into());
        transport.receive_window(WINDOW.into());
    }

    pub(super) fn new(quic: Connection) -> Self {
        Self { quic, is_welcome: Arc::default() }
    }

    pub(super) fn still(&self) -> Option<Self> {
        (!self.is_welcome.load(Ordering::Relaxed)).then(|| self.clone())
    }

    pub(crate) fn welcome(self) {
        self.is_welcome.store(true, Ordering::Relaxed);
        self.quic.set_max_concurrent_bi_streams(MAX_STREAMS.into());
        self.quic.set_receive_window(CONNECTION_WINDOW.into());
    }
}
