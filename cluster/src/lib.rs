//! How a role reaches the other roles, on its own machine or on another: cluster membership, mutual TLS, the tunnel,
//! and the clients of control and of a host.

pub mod join;
pub mod tunnel;
pub mod watch_client;

mod activity;
mod host_client;
mod host_clients;
mod host_connection;
mod log_client;
mod membership;
mod mtls;
mod sandbox_loader;

pub use activity::{Activity, ActivityGuard, ActivityTable};
pub use host_client::{HostClient, HostEvent};
pub use host_clients::HostClients;
pub use host_connection::Connection;
pub use log_client::LogClient;
pub use membership::{Accepted, Membership, Peer};
pub use mtls::{Protocol, issue_identity};
pub use sandbox_loader::{ControlUnavailable, SandboxLoader};
