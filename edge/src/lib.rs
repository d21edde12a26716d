//! The roles that carry traffic: the edge, which serves previews, the gateway, which is a sandbox's only
//! way out, and the tunnel, which joins machines. All forward through one core.

mod failure;
mod forward;
mod gateway;
mod limits;
mod mint;
mod plugins;
mod preview;
mod scrub;
mod tunnel;

pub use gateway::Gateway;
pub use mint::Mint;
pub use preview::{Edge, Lane, Listeners};
pub use tunnel::Tunnel;

/// The target of the spans that are exported as traces.
pub const TRACES: &str = "traces";
