//! Starts a stopped guest: by booting it, from a boot snapshot of its image, or as a clone of a user's snapshot.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use porthole_netd::Slot;
use porthole_wire::host::Refusal;
use porthole_wire::watch::Definition;
use tokio::time::{Instant, timeout_at};

use super::Sandbox;
use crate::drivers::boot_snapshots::Lookup;
use crate::drivers::console::Console;
use crate::drivers::guest::{Launch, Snapshot};
use crate::drivers::mounts::{self, Source};
use crate::drivers::{Driver, vm};
use crate::error::{ErrorKind, Result, bail};
use crate::helper::{self, Frozen};

/// From the launch of a guest's first process until its command runs.
pub(super) const BOOT_TIMEOUT: Duration = Duration::from_secs(90);

/// A guest whose first process has been spawned.
struct Starting<'a> {
    sandbox: &'a Sandbox,
    driver: Driver,
    definition: &'a Definition,
    slot: Arc<Slot>,
    console: Console,
    deadline: Instant,
}

/// The caller tears the sandbox down after a failure.
pub(super) async fn start(sandbox: &Sandbox, driver: Driver, definition: &Definition) -> Result<()> {
    let guest = &sandbox.guest;
    *sandbox.reservation.lock().await = Some(sandbox.admit(definition.spec.memory_to_start())?);
    // Saved memory would no longer match the disk after this boot.
    driver.discard_saved_memory(guest)?;
    sandbox.set_booted(false).await?;
    mounts::forget_refused_changes(guest);
    let is_new_vm = driver.is_vm() && !vm::has_disk(guest)?;
    if let Some(origin) = definition.origin.as_ref().filter(|_| is_new_vm) {
        let folder = guest.host.paths.snapshot(origin);
        let clone = Starting::launch(sandbox, driver, definition, Some(Snapshot::User(&folder))).await?;
        helper::renew_clone(&clone.slot, definition).await?;
    } else {
        boot(sandbox, driver, definition, is_new_vm).await?.run_command().await?;
    }
    sandbox.set_booted(true).await
}

/// Brings the guest to where it trusts the gateway and waits for its command.
async fn boot<'a>(
    sandbox: &'a Sandbox,
    driver: Driver,
    definition: &'a Definition,
    is_new_vm: bool,
) -> Result<Starting<'a>> {
    let (trust, host) = (sandbox.host.bundle()?, &sandbox.guest.host);
    let lookup = match is_new_vm.then(|| vm::boot_snapshot_key(&sandbox.guest, definition, &trust)).flatten()
    {
        Some(key) => host.boot_snapshots.look_up(key).await,
        None => Lookup::Uncached,
    };
    let cold_boot = async || {
        let booting = Starting::launch(sandbox, driver, definition, None).await?;
        booting.supervise(helper::set_up(&booting.slot, &trust)).await.map(|()| booting)
    };
    let has_worked = matches!(lookup, Lookup::Found(_));
    let snapshot = match lookup {
        Lookup::Uncached => return cold_boot().await,
        Lookup::Found(snapshot) => snapshot,
        Lookup::Vacant(vacancy) => {
            let booted = cold_boot().await?;
            if let Err(error) = booted.save_to(vacancy.folder()).await {
                tracing::warn!(sandbox = %definition.id, "cannot take a boot snapshot: {error}");
                driver.resume(&sandbox.guest).await?;
                return Ok(Starting { deadline: Instant::now() + BOOT_TIMEOUT, ..booted });
            }
            // This VMM has the snapshot's disk open for writing, so no guest's program may ever run in it.
            discard_vm(sandbox).await?;
            vacancy.fill()
        }
    };
    let restore = async {
        let restored =
            Starting::launch(sandbox, driver, definition, Some(Snapshot::Boot(snapshot.folder()))).await?;
        restored.supervise(helper::ping(&restored.slot)).await.map(|()| restored)
    };
    let error = match restore.await {
        Ok(restored) => return Ok(restored),
        Err(error) => error,
    };
    tracing::warn!(sandbox = %definition.id, "booting, since the boot snapshot cannot be used: {error}");
    if !matches!(error.kind, ErrorKind::DiskFull | ErrorKind::Refused(Refusal::DiskFull(_))) {
        host.boot_snapshots.discard(&snapshot, has_worked);
    }
    discard_vm(sandbox).await?;
    cold_boot().await
}

/// Ends a new VM that has run no program, and removes its disk. Its slot and its reservation stay.
async fn discard_vm(sandbox: &Sandbox) -> Result<()> {
    sandbox.guest.kill().await?;
    vm::remove_disk(&sandbox.guest)
}

impl<'a> Starting<'a> {
    async fn launch(
        sandbox: &'a Sandbox,
        driver: Driver,
        definition: &'a Definition,
        snapshot: Option<Snapshot<'_>>,
    ) -> Result<Self> {
        let (slot, mut applied_limits) = (sandbox.slot_or_new().await?, None);
        let launch = Launch { guest: &sandbox.guest, definition, slot: &slot };
        let launched = driver.launch(launch, snapshot, &mut applied_limits).await;
        let status = &mut sandbox.record.lock().await.status;
        status.limits = applied_limits.or(status.limits);
        let console = launched?;
        status.accelerator = driver.accelerator(&sandbox.guest);
        Ok(Self { sandbox, driver, definition, slot, console, deadline: Instant::now() + BOOT_TIMEOUT })
    }

    /// Takes a snapshot, and leaves the VM paused.
    async fn save_to(&self, folder: &Path) -> Result<()> {
        let Self { sandbox: Sandbox { guest, .. }, driver, .. } = self;
        // No program runs yet, so the freeze serves only to flush the disk.
        let _ = helper::freeze(&self.slot, true).await;
        driver.pause(guest).await?;
        driver.snapshot(guest, folder, async { Ok(Frozen(None)) }).await
    }

    async fn run_command(&self) -> Result<()> {
        let Self { sandbox, driver, definition, slot, .. } = self;
        let run = async {
            mount_in_vm(sandbox, *driver, slot, definition).await?;
            helper::start(slot, definition).await
        };
        self.supervise(run).await
    }

    /// Awaits a call of the helper, unless the guest ends or takes too long.
    async fn supervise(&self, call: impl Future<Output = Result<()>>) -> Result<()> {
        let failure = tokio::select! {
            biased;
            _ = self.sandbox.guest.wait_for_exit() => "ended while it was starting".into(),
            called = timeout_at(self.deadline, call) => match called {
                Ok(called) => return called,
                Err(_) => format!("did not come up in {BOOT_TIMEOUT:?}"),
            },
        };
        bail!("the sandbox {failure}: {}", self.console.clone().failure_line().await)
    }
}

/// A `process` sandbox gets its mounts before it starts. The caller sets the timeout.
pub(super) async fn mount_in_vm(
    sandbox: &Sandbox,
    driver: Driver,
    slot: &Slot,
    Definition { spec, .. }: &Definition,
) -> Result<()> {
    for (index, mount) in spec.mounts.iter().enumerate().filter(|_| driver.is_vm()) {
        let source = Source::open(&sandbox.guest, mount)?;
        let (connection, owner) = helper::mount(slot, spec, mount, source.is_file()).await?;
        source.serve(&sandbox.guest, index, connection.into_std()?.into(), owner).await?;
    }
    Ok(())
}
