//! E2B's API, translated into Porthole's own operations, so that E2B's SDKs work unmodified.
//!
//! The control API is served under `/e2b`. The guest API, which E2B serves from an agent in each guest, is served at
//! the root, because the SDKs put signed URLs there.

mod access_tokens;
mod call;
mod connect_rpc;
mod describe;
mod errors;
mod guest;
mod issued_tokens;
mod lifecycle;
mod model;
mod network;
mod router;
mod snapshots;
mod state;
mod templates;
mod timeouts;
mod watchers;

use std::sync::Arc;

pub(crate) use self::router::router;
pub(crate) use self::state::E2b;

pub(crate) async fn run_background_tasks(e2b: Arc<E2b>) {
    tokio::join!(timeouts::keep_enforcing(&e2b), e2b.issued_tokens.keep_current(&e2b.leader.queue));
}
