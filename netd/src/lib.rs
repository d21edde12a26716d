//! Slots: for each sandbox a network namespace that holds its link, its firewall and the gateway's
//! sockets, and has no way out.

mod datagrams;
mod firewall;
mod links;
mod namespace;
mod rejections;
mod slot;
mod sockets;
mod tap;

pub use datagrams::{Datagrams, Pair};
pub use links::GUEST_DEVICE;
pub use namespace::Namespace;
pub use rejections::{Ground, Rejection, Rejections};
pub use slot::Slot;
pub use sockets::Sockets;

/// A step that the kernel refused.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub struct Error {
    step: &'static str,
    cause: String,
}

pub type Result<T> = std::result::Result<T, Error>;

trait Step<T> {
    /// Names what was being done, as in "cannot {step}".
    fn step(self, step: &'static str) -> Result<T>;
}

impl<T, E: std::fmt::Display> Step<T> for std::result::Result<T, E> {
    fn step(self, step: &'static str) -> Result<T> {
        self.map_err(|cause| Error { step, cause: cause.to_string() })
    }
}
