//! One request's use of an upstream connection. The use can end before the response has been relayed, and the
//! upload can outlast both, so each is tracked apart.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::task::Waker;

use futures_util::task::AtomicWaker;

use super::socket::ResetHandle;

pub(crate) struct Exchange {
    connection: ResetHandle,
    /// Cleared by the first of a cut and the connection's return to its pool, so that only one of them happens.
    has_connection: AtomicBool,
    upload: AtomicU8,
    has_upload_moved: AtomicBool,
    signals: [Signal; 2],
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Part {
    Upload,
    Response,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum UploadState {
    /// Also for a request that has no body.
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
    pub(super) fn on(connection: ResetHandle) -> Arc<Self> {
        Arc::new(Self {
            connection,
            has_connection: AtomicBool::new(true),
            upload: AtomicU8::new(UploadState::Ended as u8),
            has_upload_moved: AtomicBool::new(false),
            signals: Default::default(),
        })
    }

    /// The exchange that follows this one. `None` if the connection has been cut, or is unfit for another request.
    pub(super) fn release(&self) -> Option<Arc<Self>> {
        (self.connection.is_reusable() && self.has_connection.swap(false, Ordering::SeqCst))
            .then(|| self.beside())
    }

    /// Another exchange on the same HTTP/2 connection.
    pub(super) fn beside(&self) -> Arc<Self> {
        Self::on(self.connection.clone())
    }

    /// Ends the response towards the client, and the connection too if this request still has it.
    pub(super) fn cut(&self) {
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

    pub(super) fn wake_at_interrupt(&self, part: Part, waker: &Waker) {
        self.signals[part as usize].waker.register(waker);
    }

    pub(super) fn set_upload(&self, state: UploadState) {
        self.upload.store(state as u8, Ordering::Relaxed);
        if state != UploadState::WaitingForClient {
            self.has_upload_moved.store(true, Ordering::Relaxed);
        }
    }

    /// The end of a body can wait in hyper's buffer after the body itself has been dropped.
    pub(super) fn has_upload_left(&self) -> bool {
        self.upload.load(Ordering::Relaxed) != UploadState::Ended as u8
            || (self.has_connection.load(Ordering::SeqCst) && self.connection.is_write_blocked())
    }

    /// Whether the upload is waiting for the server, and has not moved since the last call.
    pub(super) fn has_upload_stalled(&self) -> bool {
        let is_waiting = self.upload.load(Ordering::Relaxed) == UploadState::WaitingForServer as u8;
        !self.has_upload_moved.swap(false, Ordering::Relaxed)
            && (is_waiting || self.connection.is_write_blocked())
    }
}
