//! The flow-control limits and the TCP reads that both transports share, so that the comparison is fair.

use anyhow::Result;
use bytes::{Bytes, BytesMut};
use tokio::io::AsyncReadExt;
use tokio::net::tcp::ReadHalf;

pub(super) const STREAMS: u32 = 1024;
pub(super) const STREAM_WINDOW: u32 = 4 << 20;
pub(super) const CONNECTION_WINDOW: u32 = 16 << 20;
/// The size of a read from TCP.
pub(super) const CHUNK: usize = 64 << 10;

/// Returns `Bytes`, which both transports send without copying. Small reads share one allocation.
pub(super) async fn read_chunk(tcp: &mut ReadHalf<'_>, buffer: &mut BytesMut) -> Result<Option<Bytes>> {
    if buffer.capacity() < CHUNK / 4 {
        buffer.reserve(CHUNK);
    }
    Ok((tcp.read_buf(buffer).await? > 0).then(|| buffer.split().freeze()))
}
