//! E2B's API, translated into Porthole's own operations, so that E2B's SDKs work unmodified.
//!
//! The control API is served under `/e2b`. The guest API, which E2B serves from an agent in each guest, is served at
//! the root, because the SDKs put signed URLs there.

mod access_tokens;
mod call;
mod describe;
mod errors;
mod guest;
mod lifecycle;
mod model;
mod network;
mod router;
mod snapshots;
mod state;
mod templates;
mod timeouts;

pub(crate) use self::router::router;
pub(crate) use self::state::E2b;
pub(crate) use self::timeouts::keep_enforcing_timeouts;
