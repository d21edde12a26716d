//! One end of a hop between two machines, which carries each TCP connection as a stream of one connection.

mod http2;
mod quic;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use bytes::{Bytes, BytesMut};
use tokio::io::AsyncReadExt;
use tokio::net::tcp::ReadHalf;

use crate::tls;

const STREAMS: u32 = 1024;
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 16 << 20;
/// The most that is read from TCP at once.
const CHUNK: usize = 64 << 10;

/// Be one end of a tunnel.
#[derive(clap::Args)]
pub(crate) struct Hop {
    transport: Transport,
    end: End,
    listen: SocketAddr,
    /// The far end for the near one, and the origin for the far one.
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
    /// Accepts one near end, and connects each of its streams to the origin.
    Far,
}

impl Hop {
    pub(crate) async fn serve(self) -> Result<()> {
        let (client, server) = tls::mutual(&self.identity, &self.roots)?;
        let Self { transport, end, listen, next, name, .. } = self;
        // As a task, since waking the future that the runtime blocks on costs a system call.
        let task = match (transport, end) {
            (Transport::Http2, End::Near) => tokio::spawn(http2::near(listen, next, name, client)),
            (Transport::Http2, End::Far) => tokio::spawn(http2::far(listen, next, server)),
            (Transport::Quic, End::Near) => tokio::spawn(quic::near(listen, next, name, client)),
            (Transport::Quic, End::Far) => tokio::spawn(quic::far(listen, next, server)),
        };
        task.await?
    }
}

/// Both transports take `Bytes` without a copy. Small reads share one allocation.
async fn read_chunk(tcp: &mut ReadHalf<'_>, buffer: &mut BytesMut) -> Result<Option<Bytes>> {
    if buffer.capacity() < CHUNK / 4 {
        buffer.reserve(CHUNK);
    }
    Ok((tcp.read_buf(buffer).await? > 0).then(|| buffer.split().freeze()))
}
