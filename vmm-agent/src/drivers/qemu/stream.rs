//! QMP commands that make QEMU send or receive a VM's state on a descriptor, which QEMU calls a migration.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use porthole_wire::helper::printable;
use serde_json::{Value, json};

use crate::drivers::qmp::Monitor;
use crate::error::{Error, ErrorKind, Result};

/// The stage at which a migration waits, with its VM stopped, for `migrate-continue`.
pub(super) const SWITCHOVER: &str = "pre-switchover";
/// A zero page of 4,096 bytes takes only nine bytes in a migration stream.
pub(super) const MAX_MEMORY_PER_STREAM_BYTE: u64 = 4096 / 9;
const STREAM: &str = "stream";

/// How reliably QEMU tracks the pages that a VM writes during a copy. Before version 9, an emulating QEMU
/// misses writes after each sync of the dirty bitmap, unless the VM is stopped for that sync.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WriteTracking {
    Exact,
    /// With a downtime limit of zero, version 7 syncs the bitmap only at the start and at the end.
    AfterStop,
    /// The VM must be stopped for the whole copy.
    Unreliable,
}

pub(super) async fn write_tracking(vm: &mut Monitor) -> Result<WriteTracking> {
    let version = vm.run("query-version").await?["qemu"]["major"].as_u64();
    Ok(match version {
        _ if version >= Some(9) || vm.run("query-kvm").await?["enabled"] == true => WriteTracking::Exact,
        Some(7) => WriteTracking::AfterStop,
        _ => WriteTracking::Unreliable,
    })
}

/// Starts a pre-copy migration, which waits at [`SWITCHOVER`]. The VM keeps running until QEMU can send the
/// rest within `downtime`.
pub(super) async fn begin_precopy(
    vm: &mut Monitor,
    stream: OwnedFd,
    was_running: bool,
    downtime: Duration,
) -> Result<()> {
    let tracking = write_tracking(vm).await?;
    let misses_writes = tracking != WriteTracking::Exact;
    let downtime = if misses_writes { 0 } else { downtime.as_millis() as u64 };
    vm.execute("migrate-set-parameters", json!({ "downtime-limit": downtime })).await?;
    if misses_writes {
        vm.run("stop").await?;
    }
    begin_sending(vm, stream, true).await?;
    if was_running && tracking == WriteTracking::AfterStop {
        await_migration(vm, &["active", SWITCHOVER]).await?;
        // QEMU refuses this if the migration has already reached switchover.
        let _ = vm.run("cont").await;
    }
    Ok(())
}

pub(super) async fn begin_sending(
    vm: &mut Monitor,
    stream: OwnedFd,
    pauses_at_switchover: bool,
) -> Result<()> {
    // A QEMU that was restored from saved state has `x-ignore-shared` set, and both ends must agree on it.
    ignore_shared_memory(vm, false).await?;
    set_capability(vm, "pause-before-switchover", pauses_at_switchover).await?;
    begin_migration(vm, "migrate", stream).await
}

pub(super) async fn await_incoming(monitor: &mut Monitor) -> Result<()> {
    monitor.until("query-status", |status| (status["status"] != "inmigrate").then_some(Ok(()))).await
}

pub(super) async fn ignore_shared_memory(monitor: &mut Monitor, state: bool) -> Result<()> {
    set_capability(monitor, "x-ignore-shared", state).await
}

async fn set_capability(monitor: &mut Monitor, name: &str, state: bool) -> Result<()> {
    let capabilities = json!({ "capabilities": [{ "capability": name, "state": state }] });
    monitor.execute("migrate-set-capabilities", capabilities).await.map(drop)
}

pub(super) async fn begin_migration(monitor: &mut Monitor, command: &str, stream: OwnedFd) -> Result<()> {
    monitor.execute("migrate-set-parameters", json!({ "max-bandwidth": 1_u64 << 40 })).await?;
    monitor.pass(STREAM, stream.as_fd()).await?;
    monitor.execute(command, json!({ "uri": format!("fd:{STREAM}") })).await.map(drop)
}

pub(super) async fn finish_migration(monitor: &mut Monitor) -> Result<()> {
    await_migration(monitor, &["completed"]).await
}

pub(super) async fn await_migration(monitor: &mut Monitor, stages: &[&str]) -> Result<()> {
    monitor.until("query-migrate", |migration| reached(migration, stages)).await
}

/// Whether a `query-migrate` reply shows the migration waiting at [`SWITCHOVER`]. A failed migration is an error.
pub(super) fn is_at_switchover(migration: &Value) -> Result<bool> {
    Ok(reached(migration, &[SWITCHOVER]).transpose()?.is_some())
}

/// Interprets a `query-migrate` reply. Returns `None` until the migration fails or reaches one of `stages`.
fn reached(migration: &Value, stages: &[&str]) -> Option<Result<()>> {
    match migration["status"].as_str()? {
        "failed" | "cancelled" => {
            let reason = printable(migration["error-desc"].as_str().unwrap_or("it was cancelled"));
            Some(Err(Error::new(ErrorKind::Other, format!("cannot copy the VM's state: {reason}"))))
        }
        stage => stages.contains(&stage).then_some(Ok(())),
    }
}
