//! What every role's process needs: the state folder, channels to other roles, draining, metrics, TLS and preview
//! tokens.

pub mod authority;
pub mod channel;
pub mod drain;
pub mod json_lines;
pub mod metrics;
pub mod oidc;
pub mod outbound;
pub mod predecessors;
pub mod tcp;
pub mod tls;
pub mod token;
pub mod users;
pub mod webhook;

mod cancel_flag;
mod delegate_io;
mod state_dir;
mod version;

pub use cancel_flag::CancelFlag;
pub use state_dir::{StateDir, write_atomically};
pub use version::log_incompatible;
