//! Relays a running VM's migration stream during a snapshot, and stalls it just before the end.
//!
//! QEMU stops the VM once it has sent all the memory, and the guest must freeze its programs before then.
//! Backpressure on the socket limits QEMU's progress, though only loosely over zero pages, which take nine
//! bytes each.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::stream::{MAX_MEMORY_PER_STREAM_BYTE, is_at_switchover};
use crate::drivers::qmp::Monitor;
use crate::error::{Context, Result};

/// The relay stalls with this much memory left. Linux keeps its page array there, so these are not zero
/// pages.
const REMAINING_THRESHOLD: u64 = 8 << 20;
const CHUNK_BYTES: usize = 256 << 10;
const TAIL_BUFFER_BYTES: usize = 32 << 20;
const IDLE_TIMEOUT: Duration = Duration::from_millis(2);
const APPROACH_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Relay {
    source: BufReader<UnixStream>,
    /// A duplicate of QEMU's end of the socket, kept so that [`Relay::finish`] can enlarge its buffer.
    qemu_end: OwnedFd,
    destination: UnixStream,
}

impl Relay {
    /// Also returns the socket for QEMU to write to.
    pub(super) fn to(destination: OwnedFd) -> Result<(Self, OwnedFd)> {
        let (destination, (source, qemu_end)) =
            (std::os::unix::net::UnixStream::from(destination), UnixStream::pair()?);
        destination.set_nonblocking(true)?;
        let qemu_end = OwnedFd::from(qemu_end.into_std()?);
        let relay = Self {
            source: BufReader::with_capacity(CHUNK_BYTES, source),
            qemu_end: qemu_end.try_clone()?,
            destination: UnixStream::from_std(destination)?,
        };
        Ok((relay, qemu_end))
    }

    /// Forwards all but the last few megabytes of the VM's memory.
    pub(super) async fn relay_until_near_end(&mut self, vm: &mut Monitor) -> Result<()> {
        let approach = async {
            loop {
                let migration = vm.run("query-migrate").await?;
                let left = migration["ram"]["remaining"].as_u64();
                if is_at_switchover(&migration)? || left.is_some_and(|left| left <= REMAINING_THRESHOLD) {
                    return Ok(());
                }
                self.forward((left.unwrap_or(0) / MAX_MEMORY_PER_STREAM_BYTE).max(CHUNK_BYTES as u64))
                    .await?;
            }
        };
        timeout(APPROACH_TIMEOUT, approach).await.context("QEMU took too long")?
    }

    /// Forwards the rest of the migration stream in the background, until either end closes. The VM is stopped
    /// meanwhile, so the socket buffers are enlarged to keep its QEMU from waiting for the destination.
    pub(super) fn finish(self) {
        let Self { mut source, qemu_end, mut destination } = self;
        for socket in [qemu_end.as_fd(), destination.as_fd()] {
            let _ = sockopt::set_socket_send_buffer_size_force(socket, TAIL_BUFFER_BYTES);
        }
        tokio::spawn(async move { tokio::io::copy_buf(&mut source, &mut destination).await });
    }

    /// Forwards about `bytes` of the stream, or less if the stream goes idle.
    async fn forward(&mut self, bytes: u64) -> Result<()> {
        let mut forwarded = 0;
        while forwarded < bytes
            && let Ok(chunk) = timeout(IDLE_TIMEOUT, self.source.fill_buf()).await
        {
            let chunk = chunk?;
            let length = chunk.len();
            self.destination.write_all(chunk).await.context("QEMU will not take the VM")?;
            self.source.consume(length);
            if length == 0 {
                break;
            }
            forwarded += length as u64;
        }
        Ok(())
    }
}
