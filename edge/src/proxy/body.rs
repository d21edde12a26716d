//! Constructors and wrappers for HTTP bodies.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::{Frame, SizeHint};
use porthole_plugin_host::{Body, BoxError};

pub(crate) fn empty() -> Body {
    Empty::new().map_err(BoxError::from).boxed_unsync()
}

pub(crate) fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(BoxError::from).boxed_unsync()
}

/// Keeps `guard` alive until the body is dropped.
pub(crate) fn body_with_guard<B>(body: B, guard: impl Send + 'static) -> Body
where
    B: hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let hold = move |error: B::Error| {
        let _guard = &guard;
        error.into()
    };
    body.map_err(hold).boxed_unsync()
}

/// Calls `progress` for each frame of the body, and at the end.
pub(crate) fn body_with_progress(body: Body, progress: impl Fn() + Send + Unpin + 'static) -> Body {
    if hyper::body::Body::is_end_stream(&body) { body } else { ObservedBody(body, progress).boxed_unsync() }
}

pub(super) type PolledFrame = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// Watches an [`ObservedBody`]. A closure is an observer that is called for each frame, and at the end.
pub(super) trait Observer: Unpin {
    fn on_poll(&mut self, frame: &PolledFrame);

    fn on_drop(&mut self, _body: &mut Body) {}
}

impl<F: Fn() + Unpin> Observer for F {
    fn on_poll(&mut self, frame: &PolledFrame) {
        if frame.is_ready() {
            self();
        }
    }
}

/// Passes a body on unchanged, and tells its observer of each poll and of the drop.
pub(super) struct ObservedBody<O: Observer>(pub(super) Body, pub(super) O);

impl<O: Observer> Drop for ObservedBody<O> {
    fn drop(&mut self) {
        self.1.on_drop(&mut self.0);
    }
}

impl<O: Observer> hyper::body::Body for ObservedBody<O> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> PolledFrame {
        let frame = Pin::new(&mut self.0).poll_frame(context);
        self.1.on_poll(&frame);
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
