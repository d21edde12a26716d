//! The forwarding core. A request of any protocol becomes an [`Inbound`], goes out on a pooled
//! [`Upstream`], and its answer is relayed as it comes.

mod early;
mod inbound;
mod pool;
mod serve;
mod socket;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Full};
pub(crate) use porthole_plugin_host::{Body, BoxError};

pub(crate) use self::inbound::{Inbound, Upgrade, is_grpc, relay};
pub(crate) use self::pool::{Lease, Pool, Protocol, Unanswered, Upstream};
pub(crate) use self::serve::{CONNECTION_WINDOW, HEAD_TIMEOUT, MAX_STREAMS, accept, serve, sniff_protocol};
pub(crate) use self::socket::{Cord, Entry, Ledger, Socket};

/// Above 64 KB of cookies, which real apps reach.
pub(crate) const MAX_HEAD_BYTES: usize = 128 * 1024;

pub(crate) fn empty() -> Body {
    Empty::new().map_err(BoxError::from).boxed_unsync()
}

pub(crate) fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(BoxError::from).boxed_unsync()
}

/// `held` is dropped with the body.
pub(crate) fn holding<B>(body: B, held: impl Send + 'static) -> Body
where
    B: hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let hold = move |error: B::Error| {
        let _held = &held;
        error.into()
    };
    body.map_err(hold).boxed_unsync()
}
