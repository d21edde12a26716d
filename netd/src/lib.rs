//! Slots. A slot is a sandbox's network namespace: it holds the guest's link, a firewall and the gateway's sockets, and
//! has no uplink.

mod firewall;
mod firewall_log;
mod links;
mod namespace;
mod slot;
mod sockets;
mod tap;
mod udp;

pub use firewall_log::{FirewallLog, RejectReason, Rejection};
pub use links::GUEST_DEVICE;
pub use namespace::Namespace;
pub use slot::Slot;
pub use sockets::Sockets;
pub use udp::{TransparentUdp, UdpFlow};

/// A network operation that failed, and its cause.
#[derive(Debug, thiserror::Error)]
#[error("cannot {operation}: {cause}")]
pub struct Error {
    operation: &'static str,
    cause: String,
}

pub type Result<T> = std::result::Result<T, Error>;

trait Context<T> {
    /// Names the operation that failed, for the message "cannot {operation}".
    fn context(self, operation: &'static str) -> Result<T>;
}

impl<T, E: std::fmt::Display> Context<T> for std::result::Result<T, E> {
    fn context(self, operation: &'static str) -> Result<T> {
        self.map_err(|cause| Error { operation, cause: cause.to_string() })
    }
}
