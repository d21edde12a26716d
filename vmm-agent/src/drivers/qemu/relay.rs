//! Passes on the migration stream of a running VM, and holds it back shortly before its end.
//!
//! QEMU stops the VM once it has sent all of its memory, and the guest has work to do before that. QEMU gets
//! no further than what is read from its socket allows, except over empty pages, which take nine bytes each.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::sockopt;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::qmp::Monitor;
use super::stream::{SWITCHOVER, reached};

/// Linux keeps its table of pages at the top of memory, so the last of it is not empty.
const NEAR_THE_END: u64 = 8 << 20;
const CHUNK_BYTES: usize = 256 << 10;
const MOST_MEMORY_IN_A_BYTE: u64 = 4096 / 9;
const TAIL_BUFFER_BYTES: usize = 32 << 20;
const IDLE_TIMEOUT: Duration = Duration::from_millis(2);
const APPROACH_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Relay {
    source: BufReader<UnixStream>,
    /// A copy of QEMU's end, whose buffer is enlarged for the rest.
    inlet: OwnedFd,
    destination: UnixStream,
}

impl Relay {
    /// Also returns QEMU's end.
    pub(super) fn to(destination: OwnedFd) -> Result<(Self, OwnedFd)> {
        let (destination, (source, inlet)) =
            (std::os::unix::net::UnixStream::from(destination), UnixStream::pair()?);
        destination.set_nonblocking(true)?;
        let inlet = OwnedFd::from(inlet.into_std()?);
        let relay = Self {
            source: BufReader::with_capacity(CHUNK_BYTES, source),
            inlet: inlet.try_clone()?,
            destination: UnixStream::from_std(destination)?,
        };
        Ok((relay, inlet))
    }

    /// Passes on all but the last of the VM's memory.
    pub(super) async fn approach_end(&mut self, vm: &mut Monitor) -> Result<()> {
        let approach = async {
            loop {
                let migration = vm.order("query-migrate").await?;
                let left = migration["ram"]["remaining"].as_u64();
                let is_at_end = reached(&migration, &[SWITCHOVER]).transpose()?.is_some();
                if is_at_end || left.is_some_and(|left| left <= NEAR_THE_END) {
                    return Ok(());
                }
                self.pass_on((left.unwrap_or(0) / MOST_MEMORY_IN_A_BYTE).max(CHUNK_BYTES as u64)).await?;
            }
        };
        timeout(APPROACH_TIMEOUT, approach).await.context("QEMU took too long")?
    }

    /// Passes on the rest in the background, until either end closes its socket. The VM waits for this
    /// part, so its QEMU should not have to wait for the destination.
    pub(super) fn finish(self) {
        let Self { mut source, inlet, mut destination } = self;
        for socket in [inlet.as_fd(), destination.as_fd()] {
            let _ = sockopt::set_socket_send_buffer_size_force(socket, TAIL_BUFFER_BYTES);
        }
        tokio::spawn(async move { tokio::io::copy_buf(&mut source, &mut destination).await });
    }

    /// Passes on about `bytes`, or less if QEMU has no more for now.
    async fn pass_on(&mut self, bytes: u64) -> Result<()> {
        let mut passed = 0;
        while passed < bytes
            && let Ok(chunk) = timeout(IDLE_TIMEOUT, self.source.fill_buf()).await
        {
            let chunk = chunk?;
            let length = chunk.len();
            self.destination.write_all(chunk).await.context("QEMU will not take the VM")?;
            self.source.consume(length);
            if length == 0 {
                break;
            }
            passed += length as u64;
        }
        Ok(())
    }
}
