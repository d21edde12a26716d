//! Carries a VM to another host while it runs.
//!
//! Its disk is frozen under a new layer, and what is frozen is sent first. Then comes the memory. Only the new
//! layer, and the memory that was written last, are sent with the VM stopped.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::machine::Memory;
use super::qmp::Monitor;
use super::stream::{self, SWITCHOVER};
use crate::drivers::Launch;
use crate::drivers::vm::disk::{self, Disk};
use crate::drivers::vm::{Shape, files};
use crate::guest::Guest;
use crate::parcel::{Item, Packer, Unpacker};
use crate::storage;

/// QEMU stops the VM when it sees fit, and requests must have been answered by then. So it is let get only so far
/// ahead: its own buffer, the socket's and one chunk, all of empty pages, stand for less memory than this.
const NEAR_THE_END: u64 = 64 << 20;
const SOCKET_BYTES: usize = 16 << 10;
const CHUNK_BYTES: usize = 32 << 10;
/// An empty page takes nine bytes.
const MOST_MEMORY_IN_A_BYTE: u64 = 4096 / 9;
/// Between two looks at QEMU, once requests are held.
const STRIDE: u64 = 1 << 20;
const MAX_PASSES: u64 = 3;
/// A guest that writes faster than that can be copied is stopped after this.
const LONGEST_CHASE: Duration = Duration::from_secs(10);
const DOWNTIME: Duration = Duration::from_millis(10);
const LULL: Duration = Duration::from_millis(2);

/// Leaves the VM stopped. `hold_requests` is waited for while it still runs.
pub(crate) async fn send(
    guest: &Guest,
    packer: &mut Packer<'_>,
    hold_requests: impl Future<Output = ()>,
) -> Result<()> {
    let (shape, mut vm) = (Shape::load(&guest.folder)?, super::monitor(guest).await?);
    let was_running = super::is_running(&mut vm).await?;
    guest.serves_while_copied.send_replace(was_running);
    let top = send_frozen_disk(guest, shape, &mut vm, packer).await?;
    packer.add(Item::Live, &[]).await?;

    let (mut memory, theirs) = UnixStream::pair()?;
    rustix::net::sockopt::set_socket_send_buffer_size(&theirs, SOCKET_BYTES)?;
    stream::begin_following(&mut vm, theirs.into_std()?.into(), was_running, DOWNTIME).await?;
    loop {
        let migration = vm.order("query-migrate").await?;
        let [left, sent] = ["remaining", "transferred"].map(|count| migration["ram"][count].as_u64());
        let is_at_end = stream::reached(&migration, &[SWITCHOVER]).transpose()?.is_some();
        if is_at_end
            || left.is_some_and(|left| left <= NEAR_THE_END)
            || sent > Some(MAX_PASSES * shape.memory)
        {
            break;
        }
        pass_on(&mut memory, packer, left.map_or(0, |left| (left - NEAR_THE_END) / MOST_MEMORY_IN_A_BYTE))
            .await?;
    }
    hold_requests.await;

    let deadline = Instant::now() + LONGEST_CHASE;
    while stream::reached(&vm.order("query-migrate").await?, &[SWITCHOVER]).transpose()?.is_none() {
        if Instant::now() > deadline {
            vm.order("stop").await?;
        }
        pass_on(&mut memory, packer, STRIDE).await?;
    }
    vm.order("stop").await?;
    packer.add_files(guest, [top]).await?;
    let pass_on_the_rest = async {
        while pass_on(&mut memory, packer, u64::MAX).await? {}
        Ok(())
    };
    let finish = async {
        vm.execute("migrate-continue", json!({ "state": SWITCHOVER })).await?;
        stream::finish_migration(&mut vm).await
    };
    tokio::try_join!(pass_on_the_rest, finish).map(drop)
}

/// For a parcel that has been read as far as [`Item::Live`]. Leaves the VM paused.
pub(crate) async fn receive(launch: Launch<'_>, unpacker: &mut Unpacker<'_>) -> Result<()> {
    let console = super::spawn(launch, Memory::Awaited).await?;
    let receive = async {
        let (mut vm, (mut memory, theirs)) = (super::monitor(launch.guest).await?, UnixStream::pair()?);
        stream::begin_migration(&mut vm, "migrate-incoming", theirs.into_std()?.into()).await?;
        loop {
            match unpacker.next(launch.guest).await? {
                (Item::Memory, bytes) => {
                    memory.write_all(&bytes).await.context("QEMU will not take the VM")?
                }
                (Item::End, _) => break,
                _ => bail!("the sandbox has come out of order"),
            }
        }
        drop(memory);
        stream::await_arrival(&mut vm).await
    };
    match receive.await {
        Err(error) if !launch.guest.cgroup.is_populated() => Err(error.context(console.last_words().await)),
        received => received,
    }
}

/// After [`send`], whatever came of it.
pub(crate) async fn call_off(guest: &Guest) -> Result<()> {
    super::give_up_copy(&mut super::monitor(guest).await?).await
}

/// Returns the name of the layer that the VM now writes to, which has been sent empty.
async fn send_frozen_disk(
    guest: &Guest,
    shape: Shape,
    vm: &mut Monitor,
    packer: &mut Packer<'_>,
) -> Result<String> {
    let mut disk = Disk::in_folder(&guest.folder)?;
    let _space = storage::reserve_space(guest, disk.space_to_freeze())?;
    let (freeze, spent) = disk.prepare_to_freeze(vm, guest.uid, shape.disk).await?;
    let top = disk::name(*disk.layers.last().context("the VM has no disk")?);
    packer.add_files(guest, [top.clone()]).await?;
    vm.execute("blockdev-snapshot", freeze).await?;
    disk.seal_frozen(&spent)?;
    let (mut others, _) = files::portable(&guest.folder);
    others.retain(|name| *name != top);
    packer.add_files(guest, others).await.map(|()| top)
}

/// Passes on about `bytes`, or less if QEMU has no more for now. Returns whether it may have more.
async fn pass_on(memory: &mut UnixStream, packer: &mut Packer<'_>, bytes: u64) -> Result<bool> {
    let (mut chunk, mut passed) = (vec![0; CHUNK_BYTES], 0);
    while passed <= bytes
        && let Ok(length) = timeout(LULL, memory.read(&mut chunk)).await
    {
        match length? {
            0 => return Ok(false),
            length => {
                packer.add(Item::Memory, &chunk[..length]).await?;
                passed += length as u64;
            }
        }
    }
    Ok(true)
}
