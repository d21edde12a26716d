//! What every role's process needs: the state folder, sockets to other roles, draining, metrics,
//! certificates and tokens.

pub mod authority;
pub mod channel;
pub mod drain;
pub mod metrics;
pub mod predecessors;
pub mod tcp;
pub mod tls;
pub mod token;
pub mod users;

mod state;

pub use state::{StateDir, write_atomically};
