//! The two roles that carry traffic: the edge, which serves previews, and the gateway, which is a
//! sandbox's only way out. Both forward through one core.

mod failure;
mod forward;
mod gateway;
mod mint;
mod plugins;
mod preview;
mod scrub;

pub use gateway::Gateway;
pub use mint::Mint;
pub use preview::{Edge, Lane, Listeners};

/// The target of the spans that are exported as traces.
pub const TRACES: &str = "traces";
