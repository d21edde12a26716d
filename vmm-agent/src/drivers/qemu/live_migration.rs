//! Live migration of a QEMU VM to another host.
//!
//! The disk is frozen under a new layer, and the frozen layers are sent first, followed by the memory. The VM
//! is stopped only to send the new layer and the last dirty pages.

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::layers;
use super::machine::Memory;
use super::stream::{self, MAX_MEMORY_PER_STREAM_BYTE, SWITCHOVER};
use crate::drivers::guest::{Guest, Launch};
use crate::drivers::qmp::Monitor;
use crate::drivers::transfer_archive::{ArchiveReader, ArchiveWriter, Item};
use crate::drivers::vm::disk::{self, Disk};
use crate::drivers::vm::files;
use crate::drivers::vm::shape::Shape;
use crate::error::{Context, Result, bail};

/// Requests are drained once this much memory remains, which must be before QEMU decides to stop the VM. QEMU
/// can run ahead of the host by its own buffer, the socket's buffer and one chunk. Even if they hold only
/// zero pages, those cover less memory than this.
const REMAINING_THRESHOLD: u64 = 64 << 20;
const SOCKET_BYTES: usize = 16 << 10;
const CHUNK_BYTES: usize = 32 << 10;
/// How many bytes to forward between progress checks, once requests are drained.
const STEP_BYTES: u64 = 1 << 20;
/// Requests are drained at the latest when the whole memory has been sent this many times.
const MAX_PASSES: u64 = 3;
/// A guest that dirties memory faster than it can be sent is stopped after this long.
const CONVERGENCE_TIMEOUT: Duration = Duration::from_secs(10);
const DOWNTIME: Duration = Duration::from_millis(10);
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);
const IDLE_TIMEOUT: Duration = Duration::from_millis(2);

/// Sends the VM and leaves it stopped. `drain_requests` is awaited while the VM still runs.
pub(crate) async fn send(
    guest: &Guest,
    writer: &mut ArchiveWriter<'_>,
    drain_requests: impl Future<Output = ()>,
) -> Result<()> {
    let (shape, mut vm) = (Shape::load(&guest.folder)?, super::monitor(guest).await?);
    let was_running = super::is_running(&mut vm).await?;
    if shape.uses_kvm && !was_running {
        // A QEMU that has received a paused VM sends on its own kvmclock instead of the guest's, until it has run.
        super::restore_run_state(&mut vm, false).await?;
    }
    guest.serves_during_copy.send_replace(was_running);
    let top = send_frozen_disk(guest, shape, &mut vm, writer).await?;
    writer.add(Item::Live, &[]).await?;

    let (mut memory, theirs) = UnixStream::pair()?;
    rustix::net::sockopt::set_socket_send_buffer_size(&theirs, SOCKET_BYTES)?;
    stream::begin_precopy(&mut vm, theirs.into_std()?.into(), was_running, DOWNTIME).await?;
    loop {
        let migration = vm.run("query-migrate").await?;
        let [left, sent] = ["remaining", "transferred"].map(|count| migration["ram"][count].as_u64());
        let is_near_end = left.is_some_and(|left| left <= REMAINING_THRESHOLD);
        if stream::is_at_switchover(&migration)? || is_near_end || sent > Some(MAX_PASSES * shape.memory) {
            break;
        }
        let step = left.map_or(0, |left| (left - REMAINING_THRESHOLD) / MAX_MEMORY_PER_STREAM_BYTE);
        forward(&mut memory, writer, step).await?;
    }
    drain_requests.await;

    let deadline = Instant::now() + CONVERGENCE_TIMEOUT;
    while !stream::is_at_switchover(&vm.run("query-migrate").await?)? {
        if Instant::now() > deadline {
            vm.run("stop").await?;
        }
        forward(&mut memory, writer, STEP_BYTES).await?;
    }
    vm.run("stop").await?;
    writer.add_files(&guest.folder, vec![top]).await?;
    let forward_rest = async {
        while forward(&mut memory, writer, u64::MAX).await? {}
        Ok(())
    };
    let finish = async {
        vm.execute("migrate-continue", json!({ "state": SWITCHOVER })).await?;
        stream::finish_migration(&mut vm).await
    };
    tokio::try_join!(forward_rest, finish).map(drop)
}

/// Receives the rest of a transfer archive that has been read up to [`Item::Live`]. Leaves the VM paused.
pub(crate) async fn receive(launch: Launch<'_>, reader: &mut ArchiveReader<'_>) -> Result<()> {
    let console = super::spawn(launch, Memory::Incoming).await?;
    let receive = async {
        let (mut vm, (mut memory, theirs)) = (super::monitor(launch.guest).await?, UnixStream::pair()?);
        stream::begin_migration(&mut vm, "migrate-incoming", theirs.into_std()?.into()).await?;
        loop {
            match reader.next(launch.guest).await? {
                (Item::Memory, bytes) => {
                    memory.write_all(&bytes).await.context("QEMU will not take the VM")?
                }
                (Item::End, _) => break,
                _ => bail!("the transfer archive's items are out of order"),
            }
        }
        drop(memory);
        stream::await_incoming(&mut vm).await
    };
    match receive.await {
        // QEMU closes its sockets a moment before it has exited.
        Err(error) if timeout(EXIT_TIMEOUT, launch.guest.cgroup.wait_until_empty()).await.is_ok() => {
            Err(error.context(console.failure_line().await))
        }
        received => received,
    }
}

/// Cancels QEMU's migration, so that the VM can resume. Safe to call however [`send`] ended.
pub(crate) async fn cancel(guest: &Guest) -> Result<()> {
    super::cancel_migration(&mut super::monitor(guest).await?).await
}

/// Returns the name of the new top layer, which the VM now writes to and which has been sent empty.
async fn send_frozen_disk(
    guest: &Guest,
    shape: Shape,
    vm: &mut Monitor,
    writer: &mut ArchiveWriter<'_>,
) -> Result<String> {
    let mut disk = Disk::in_folder(&guest.folder)?;
    let _space = guest.reserve_disk(layers::space_to_freeze(&disk))?;
    let (freeze, merged) = layers::prepare_to_freeze(&mut disk, vm, guest.uid, shape.disk).await?;
    let top = disk::name(*disk.layers.last().context("the VM has no disk")?);
    writer.add_files(&guest.folder, vec![top.clone()]).await?;
    vm.execute("blockdev-snapshot", freeze).await?;
    layers::seal_frozen(&mut disk, &merged)?;
    let (mut others, _) = files::portable(&guest.folder);
    others.retain(|name| *name != top);
    writer.add_files(&guest.folder, others).await.map(|()| top)
}

/// Forwards about `bytes` of the migration stream, or less if it goes idle. Returns `false` at the stream's
/// end.
async fn forward(memory: &mut UnixStream, writer: &mut ArchiveWriter<'_>, bytes: u64) -> Result<bool> {
    let (mut chunk, mut forwarded) = (vec![0; CHUNK_BYTES], 0);
    while forwarded <= bytes
        && let Ok(length) = timeout(IDLE_TIMEOUT, memory.read(&mut chunk)).await
    {
        let length @ 1.. = length? else { return Ok(false) };
        writer.add(Item::Memory, &chunk[..length]).await?;
        forwarded += length as u64;
    }
    Ok(true)
}
