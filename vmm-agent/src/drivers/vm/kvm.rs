//! Finds out whether this machine's KVM can run a guest, and how a VMM that is not root gets to open it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use porthole_config::lifecycle::Accelerator;
use porthole_runtime::users::is_rootless;
use rustix::process::geteuid;
use rustix::thread::Gid;

use crate::error::{Context, Error, ErrorKind, Result, ensure};

const DEVICE: &str = "/dev/kvm";
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// The accelerator with which this host boots QEMU's VMs. It is chosen once in each process.
pub(crate) fn accelerator() -> &'static Accelerator {
    static CHOSEN: LazyLock<Accelerator> =
        LazyLock::new(|| match require_working().and_then(|()| require_access()) {
            Ok(()) => Accelerator::Kvm,
            Err(error) => Accelerator::Emulation { reason: error.to_string() },
        });
    &CHOSEN
}

/// Fails unless a VMM that runs as a sandbox's user can use KVM.
pub(crate) fn require_usable() -> Result<()> {
    match accelerator() {
        Accelerator::Kvm => Ok(()),
        Accelerator::Emulation { reason } => Err(Error::new(ErrorKind::Other, reason)),
    }
}

/// Fails unless KVM runs a small guest for this process.
fn require_working() -> Result<()> {
    ensure!(
        fs::exists(DEVICE)?,
        "{DEVICE} is missing; enable virtualisation in the firmware, or nested virtualisation if this machine is a VM"
    );
    // A faulty KVM may never return from running the guest.
    let (sender, outcome) = mpsc::channel();
    std::thread::Builder::new().spawn(move || sender.send(run_probe()))?;
    outcome.recv_timeout(PROBE_TIMEOUT).ok().context("KVM hangs when it runs a guest")?
}

/// The group that a VMM must be in to open the device, if that is not root's.
pub(crate) fn group() -> Option<Gid> {
    let device = fs::metadata(DEVICE).ok()?;
    (device.gid() != 0 && device.mode() & 0o060 == 0o060).then(|| Gid::from_raw(device.gid()))
}

/// Whether a VM whose `shape.json` names no accelerator uses KVM. This is the rule by which it was booted.
pub(super) fn was_used_when_unrecorded() -> bool {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    group().is_some() && cpuinfo.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
}

fn require_access() -> Result<()> {
    // Without root, VMMs run as the user who has just opened the device.
    ensure!(
        !geteuid().is_root()
            || is_rootless()
            || group().is_some()
            || fs::metadata(DEVICE)?.mode() & 0o006 == 0o006,
        "only root may open {DEVICE}, and VMMs do not run as root; allow it with: sudo chgrp kvm {DEVICE} && sudo chmod 660 {DEVICE}"
    );
    Ok(())
}

/// Runs `popcnt`, which KVM's instruction emulator lacks. A KVM that has no hardware support behind it, such as
/// PVM, emulates a stock kernel's instructions, and so fails here as it would when that kernel boots.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn run_probe() -> Result<()> {
    use kvm_bindings::{kvm_regs, kvm_userspace_memory_region};
    use kvm_ioctls::{Kvm, VcpuExit};

    /// `popcnt ax, bx; hlt`
    const PROGRAM: [u8; 5] = [0xf3, 0x0f, 0xb8, 0xc3, 0xf4];
    #[repr(align(4096))]
    struct Page([u8; 4096]);

    let mut page = Box::new(Page([0; 4096]));
    page.0[..PROGRAM.len()].copy_from_slice(&PROGRAM);
    let kvm = Kvm::new().map_err(std::io::Error::from).map_err(|error| {
        let is_denied = error.kind() == std::io::ErrorKind::PermissionDenied;
        let advice = if is_denied { "; join its group with: sudo usermod -aG kvm $USER" } else { "" };
        Error::new(ErrorKind::Other, format!("cannot open {DEVICE}: {error}{advice}"))
    })?;
    let mut run = || -> std::io::Result<bool> {
        let (vm, userspace_addr) = (kvm.create_vm()?, page.0.as_mut_ptr() as u64);
        let memory = kvm_userspace_memory_region { memory_size: 4096, userspace_addr, ..Default::default() };
        // SAFETY: the page outlives the VM, and only the VM uses it from here on.
        unsafe { vm.set_user_memory_region(memory) }?;
        let mut cpu = vm.create_vcpu(0)?;
        let mut segments = cpu.get_sregs()?;
        (segments.cs.base, segments.cs.selector) = (0, 0);
        cpu.set_sregs(&segments)?;
        cpu.set_regs(&kvm_regs { rbx: 0xff, rflags: 2, ..Default::default() })?;
        Ok(matches!(cpu.run()?, VcpuExit::Hlt) && cpu.get_regs()?.rax == 8)
    };
    ensure!(
        run().context("KVM cannot make a VM")?,
        "{DEVICE} opens, but cannot run an ordinary guest; if this machine is a VM, enable nested virtualisation"
    );
    Ok(())
}

#[cfg(not(target_arch = "x86_64"))]
fn run_probe() -> Result<()> {
    Err(Error::new(ErrorKind::Other, "Porthole runs VMs on x86-64 only"))
}
