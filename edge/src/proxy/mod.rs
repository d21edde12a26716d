//! The forwarding core that the edge, the gateway and the tunnel share. [`serve`] accepts requests, each becomes an
//! [`InboundRequest`] and goes out on a pooled [`UpstreamConnection`], and [`relay`] streams the response back.

pub(crate) mod certificate_issuer;
pub(crate) mod decoder;
pub(crate) mod failure;
pub(crate) mod headers;
pub(crate) mod limits;
pub(crate) mod plugins;
pub(crate) mod rewrite;
pub(crate) mod scrub;
pub(crate) mod ssh_flow_control;

mod body;
mod chunk;
mod disconnect_monitor;
mod early_response;
mod exchange;
mod inbound;
mod interrupt;
mod pool;
mod protocol;
mod read_gate;
mod receive_buffers;
mod registry;
mod replay;
mod server;
mod socket;
mod splice;
mod upload_guard;
mod workers;

pub(crate) use porthole_plugin_host::{Body, BoxError};

pub(crate) use self::body::{body_with_guard, body_with_progress, empty, full};
pub(crate) use self::chunk::next_chunk;
pub(crate) use self::disconnect_monitor::MonitoredClient;
pub(crate) use self::inbound::{InboundRequest, Upgrade, UpgradedStreams, is_grpc, relay};
pub(crate) use self::interrupt::{interruptible, try_replacement};
pub(crate) use self::pool::{Pool, Reservation, SendError, UpstreamConnection, is_retryable};
pub(crate) use self::protocol::{MAX_HEAD_BYTES, Protocol};
pub(crate) use self::read_gate::ReadGate;
pub(crate) use self::receive_buffers::{ReceiveBudget, ReceiveBuffer};
pub(crate) use self::registry::{ConnectionRegistry, Registration, Resettable};
pub(crate) use self::replay::Replay;
pub(crate) use self::server::rapid_reset::{PendingStream, ResetLimiter};
pub(crate) use self::server::{
    CONNECTION_WINDOW, DRAIN_GRACE, HEAD_TIMEOUT, MAX_STREAMS, serve, sniff_protocol,
};
pub(crate) use self::socket::{ResetHandle, Socket, limit_unsent, with_client};
pub(crate) use self::splice::{Remote, splice, splice_untracked};
pub(crate) use self::workers::Workers;
