//! The calls that the other roles make on the host's Unix socket.

mod dial;
pub(crate) mod server;
