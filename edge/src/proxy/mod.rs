//! The forwarding core. A request of any protocol becomes an [`InboundRequest`], goes out on a pooled
//! [`UpstreamConnection`], and its answer is relayed as it comes.

pub(crate) mod certificate_issuer;
pub(crate) mod failure;
pub(crate) mod limits;
pub(crate) mod plugins;
pub(crate) mod scrub;

mod early;
mod exchange;
mod go_away;
mod http1_client;
mod inbound;
mod interrupt;
mod pool;
mod receive_budget;
mod registry;
mod resets;
mod serve;
mod socket;
mod stall;
mod stream;
mod upload;
mod workers;

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::{Frame, SizeHint};
pub(crate) use porthole_plugin_host::{Body, BoxError};

pub(crate) use self::inbound::{InboundRequest, Upgrade, UpgradedStreams, is_grpc, relay};
pub(crate) use self::interrupt::interruptible;
pub(crate) use self::pool::{Pool, Protocol, Reservation, SendError, UpstreamConnection, is_repeatable};
pub(crate) use self::receive_budget::{ReceiveBudget, ReceiveBuffer};
pub(crate) use self::registry::{ConnectionRegistry, Registration, Resettable};
pub(crate) use self::resets::{PendingStream, Resets};
pub(crate) use self::serve::{
    CONNECTION_WINDOW, HEAD_TIMEOUT, MAX_STREAMS, PARTING_GRACE, serve, sniff_protocol,
};
pub(crate) use self::socket::{ResetHandle, Socket, limit_unsent, with_client};
pub(crate) use self::stall::TunnelClient;
pub(crate) use self::stream::{Remote, join, next_chunk, splice};
pub(crate) use self::workers::Workers;

/// Above 64 KB of cookies, which real apps reach.
pub(crate) const MAX_HEAD_BYTES: usize = 128 * 1024;
pub(crate) const BAD_BODY: &str = "The request's body is malformed, or broke off.";

pub(crate) fn empty() -> Body {
    Empty::new().map_err(BoxError::from).boxed_unsync()
}

pub(crate) fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(BoxError::from).boxed_unsync()
}

/// `held` is dropped with the body.
pub(crate) fn body_with_guard<B>(body: B, held: impl Send + 'static) -> Body
where
    B: hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let hold = move |error: B::Error| {
        let _held = &held;
        error.into()
    };
    body.map_err(hold).boxed_unsync()
}

/// Calls `progress` for each part of a body, and for its end.
pub(crate) fn body_with_progress(body: Body, progress: impl Fn() + Send + Unpin + 'static) -> Body {
    if hyper::body::Body::is_end_stream(&body) { body } else { Watched(body, progress).boxed_unsync() }
}

struct Watched<F>(Body, F);

impl<F: Fn() + Unpin> hyper::body::Body for Watched<F> {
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
