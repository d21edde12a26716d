//! What the roles say to one another, and where they meet. Each message is defined here, once.

pub mod authority;
pub mod channel;
pub mod cluster;
pub mod host;
pub mod kit;
pub mod meters;
pub mod predecessors;
pub mod tenure;
pub mod tls;
pub mod token;
pub mod transit;
pub mod watch;

mod follow;
mod host_link;
mod hosts;
mod pulse;
mod recall;
mod state;
mod tcp;
mod version;

pub use host_link::{Connection, HostLink, Notice};
pub use hosts::Hosts;
pub use pulse::{Hold, Pulse};
pub use recall::{Recalls, Unanswered};
pub use state::{Role, StateDir, has_one_user, write_atomically};
pub use tcp::{Clients, Place, accept};
pub use version::{Incompatible, Version, Versions};

/// Marks an answer as the edge's or the gateway's own.
pub const ERROR_HEADER: &str = "porthole-error";
