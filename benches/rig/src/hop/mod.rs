//! `rig hop`: one end of a tunnel between two machines, which multiplexes TCP connections over one connection.

mod flow;
mod http2;
mod quic;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;

use crate::tls;

/// Run one end of a tunnel.
#[derive(clap::Args)]
pub(crate) struct Hop {
    transport: Transport,
    end: End,
    listen: SocketAddr,
    /// Where to connect: the near end connects to the far end, and the far end to the origin.
    next: SocketAddr,
    /// The name in the far end's certificate.
    name: String,
    /// A certificate and its key.
    identity: PathBuf,
    /// The roots to trust.
    roots: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Transport {
    Http2,
    Quic,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum End {
    /// Connects to the far end, then listens, and opens a stream for each TCP connection.
    Near,
    /// Accepts one connection from a near end, and connects each stream to the origin.
    Far,
}

impl Hop {
    pub(crate) async fn serve(self) -> Result<()> {
        let (client, server) = tls::mutual(&self.identity, &self.roots)?;
        let Self { transport, end, listen, next, name, .. } = self;
        // Spawned as a task, since waking the future passed to `block_on` costs a system call.
        let task = match (transport, end) {
            (Transport::Http2, End::Near) => tokio::spawn(http2::near(listen, next, name, client)),
            (Transport::Http2, End::Far) => tokio::spawn(http2::far(listen, next, server)),
            (Transport::Quic, End::Near) => tokio::spawn(quic::near(listen, next, name, client)),
            (Transport::Quic, End::Far) => tokio::spawn(quic::far(listen, next, server)),
        };
        task.await?
    }
}
