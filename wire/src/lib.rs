//! The versioned messages that roles send each other. This crate does no I/O.
//!
//! A `#[serde(rename)]` gives the name that a field or variant has in the protocol.

pub mod approvals;
pub mod cluster;
pub mod host;
pub mod images;
pub mod metrics;
pub mod migration;
pub mod plugins;
pub mod token_budgets;
pub mod token_keys;
pub mod watch;

mod role;
mod version;

pub use porthole_helper_protocol as helper;
pub use role::Role;
pub use version::{Incompatible, Version, Versions};

/// The response header that marks an error as coming from the edge or the gateway, and not from an upstream.
pub const ERROR_HEADER: &str = "porthole-error";
