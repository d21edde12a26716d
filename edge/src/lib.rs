//! The roles that carry traffic: the edge serves previews, the gateway is a sandbox's only way out, and the tunnel
//! connects the machines of a cluster. All three are built on the forwarding core in `proxy`.

mod gateway;
mod preview;
mod proxy;
mod tunnel;

pub use gateway::Gateway;
pub use preview::{Edge, Listeners, QuicSocket};
pub use proxy::certificate_issuer::CertificateIssuer;
pub use tunnel::Tunnel;

/// The `tracing` target of the spans that are exported as traces.
pub const TRACES: &str = "traces";
