//! Constructors and wrappers for HTTP bodies.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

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
    if hyper::body::Body::is_end_stream(&body) { body } else { ProgressBody(body, progress).boxed_unsync() }
}

/// Calls its closure for each frame of the body, and at the end.
pub(super) struct ProgressBody<F>(pub(super) Body, pub(super) F);

impl<F: Fn() + Unpin> hyper::body::Body for ProgressBody<F> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(Pin::new(&mut self.0).poll_frame(context));
        self.1();
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
