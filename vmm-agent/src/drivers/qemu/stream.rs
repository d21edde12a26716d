//! Has QEMU send or take a VM's state on a descriptor, which it calls a migration.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

use super::qmp::Monitor;

/// Where a migration waits, with its VM stopped.
pub(super) const SWITCHOVER: &str = "pre-switchover";
const STREAM: &str = "stream";

/// How well QEMU notices the writes that a VM makes during a copy. Before version 9, an emulator misses
/// writes after each look at what is dirty, unless the guest stands still for that look.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WriteTracking {
    Exact,
    /// Allowed no downtime, version 7 looks only at the start and at the end.
    AfterStop,
    /// The VM stands still for the whole copy.
    Unreliable,
}

pub(super) async fn write_tracking(vm: &mut Monitor) -> Result<WriteTracking> {
    let version = vm.order("query-version").await?["qemu"]["major"].as_u64();
    Ok(match version {
        _ if version >= Some(9) || vm.order("query-kvm").await?["enabled"] == true => WriteTracking::Exact,
        Some(7) => WriteTracking::AfterStop,
        _ => WriteTracking::Unreliable,
    })
}

/// Begins a copy during which the VM runs on, and which waits at [`SWITCHOVER`]. QEMU stops the VM once it can
/// copy the rest within `downtime`.
pub(super) async fn begin_following(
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
        vm.order("stop").await?;
    }
    begin_sending(vm, stream, true).await?;
    if was_running && tracking == WriteTracking::AfterStop {
        await_migration(vm, &["active", SWITCHOVER]).await?;
        // Refused if the copy is already at its end.
        let _ = vm.order("cont").await;
    }
    Ok(())
}

pub(super) async fn begin_sending(vm: &mut Monitor, stream: OwnedFd, waits_at_end: bool) -> Result<()> {
    // A QEMU that was loaded from a state has it set, and both ends must agree.
    leave_memory_out(vm, false).await?;
    set_capability(vm, "pause-before-switchover", waits_at_end).await?;
    begin_migration(vm, "migrate", stream).await
}

pub(super) async fn await_arrival(monitor: &mut Monitor) -> Result<()> {
    monitor.until("query-status", |status| (status["status"] != "inmigrate").then_some(Ok(()))).await
}

pub(super) async fn leave_memory_out(monitor: &mut Monitor, state: bool) -> Result<()> {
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

pub(super) fn reached(migration: &Value, stages: &[&str]) -> Option<Result<()>> {
    match migration["status"].as_str()? {
        "failed" | "cancelled" => {
            let reason = porthole_wire::helper::printable(
                migration["error-desc"].as_str().unwrap_or("it was cancelled"),
            );
            Some(Err(anyhow!("cannot copy the VM's state: {reason}")))
        }
        stage => stages.contains(&stage).then_some(Ok(())),
    }
}
