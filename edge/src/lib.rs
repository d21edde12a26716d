//! The roles that carry traffic: the edge, which serves previews, the gateway, which is a sandbox's only
//! way out, and the tunnel, which joins machines. All forward through one core.

mod gateway;
mod preview;
mod proxy;
mod tunnel;

pub use gateway::Gateway;
pub use preview::{Edge, Lane, Listeners};
pub use proxy::certificate_issuer::CertificateIssuer;
pub use tunnel::Tunnel;

/// The target of the spans that are exported as traces.
pub const TRACES: &str = "traces";
