//! The state of one request on an upstream connection. The connection can return to its pool before the response has
//! been relayed, and the upload can outlast the response, so the three are tracked separately.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::task::Waker;

use futures_util::task::AtomicWaker;

use super::socket::ResetHandle;

pub(crate) struct Exchange {
    connection: ResetHandle,
    /// Whether this request still owns the connection. Both a reset and a return to the pool clear the flag, so only
    /// the first of the two takes effect.
    has_connection: AtomicBool,
    upload: AtomicU8,
    has_upload_progressed: AtomicBool,
    signals: [Signal; 2],
}

/// The half of an exchange that an interrupt aborts.
#[derive(Debug, Clone, Copy)]
pub(super) enum Part {
    Upload,
    Response,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum UploadState {
    /// The upload has ended, or the request has no body.
    Ended,
    WaitingForClient,
    WaitingForServer,
}

#[derive(Default)]
struct Signal {
    is_set: AtomicBool,
    waker: AtomicWaker,
}

impl Exchange {
    pub(super) fn new(connection: ResetHandle) -> Arc<Self> {
        Arc::new(Self {
            connection,
            has_connection: AtomicBool::new(true),
            upload: AtomicU8::new(UploadState::Ended as u8),
            has_upload_progressed: AtomicBool::new(false),
            signals: Default::default(),
        })
    }

    /// Gives up the connection, and returns the exchange for its next request. `None` if the connection has been
    /// reset or cannot be reused.
    pub(super) fn release(&self) -> Option<Arc<Self>> {
        (self.connection.is_reusable() && self.has_connection.swap(false, Ordering::SeqCst))
            .then(|| self.sibling())
    }

    /// A new exchange on the same connection.
    pub(super) fn sibling(&self) -> Arc<Self> {
        Self::new(self.connection.clone())
    }

    /// Aborts the response to the client, and resets the connection if this request still owns it.
    pub(super) fn reset(&self) {
        self.interrupt(Part::Response);
        self.disconnect();
    }

    pub(super) fn disconnect(&self) {
        if self.has_connection.swap(false, Ordering::SeqCst) {
            self.connection.reset();
        }
    }

    pub(super) fn interrupt(&self, part: Part) {
        let signal = &self.signals[part as usize];
        signal.is_set.store(true, Ordering::SeqCst);
        signal.waker.wake();
    }

    pub(super) fn is_interrupted(&self, part: Part) -> bool {
        self.signals[part as usize].is_set.load(Ordering::SeqCst)
    }

    pub(super) fn wake_on_interrupt(&self, part: Part, waker: &Waker) {
        self.signals[part as usize].waker.register(waker);
    }

    pub(super) fn set_upload(&self, state: UploadState) {
        self.upload.store(state as u8, Ordering::Relaxed);
        if state != UploadState::WaitingForClient {
            self.has_upload_progressed.store(true, Ordering::Relaxed);
        }
    }

    /// Whether part of the request's body is unsent. The last bytes can wait in hyper's buffer after the body has
    /// been dropped.
    pub(super) fn has_pending_upload(&self) -> bool {
        self.upload.load(Ordering::Relaxed) != UploadState::Ended as u8
            || (self.has_connection.load(Ordering::SeqCst) && self.connection.is_write_blocked())
    }

    /// Whether the upload is waiting for the server, and has made no progress since the last call.
    pub(super) fn has_upload_stalled(&self) -> bool {
        let is_waiting = self.upload.load(Ordering::Relaxed) == UploadState::WaitingForServer as u8;
        !self.has_upload_progressed.swap(false, Ordering::Relaxed)
            && (is_waiting || self.connection.is_write_blocked())
    }
}
