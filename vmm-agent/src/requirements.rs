//! Checks what the host needs from its machine, for `porthole doctor` and at startup.

use std::fmt::Display;
use std::path::PathBuf;

use porthole_config::policy::Evaluator;
use porthole_config::sandbox::Driver;
use porthole_netd::Slot;

use crate::drivers::process::{home, mounts};
use crate::drivers::vm::{base_image, kvm, require_tun};
use crate::error::{Context, Result, ensure};
use crate::resources::cgroup::{self, Cgroup};
use crate::resources::limits;
use crate::resources::programs::{BUBBLEWRAP, CLOUD_HYPERVISOR, FIRECRACKER, JAILER, QEMU};

/// The result of one check.
#[derive(Debug)]
pub struct Requirement {
    pub name: &'static str,
    pub needed_by: &'static str,
    /// What is missing and how to fix it, or `None` if the check passed.
    pub problem: Option<String>,
}

impl Requirement {
    pub fn new(name: &'static str, needed_by: &'static str, outcome: Result<(), impl Display>) -> Self {
        Self { name, needed_by, problem: outcome.err().map(|error| format!("{error:#}")) }
    }
}

/// Checks the requirements of `driver`, or by default those of `process` and `qemu`.
pub async fn requirements(driver: Option<Driver>) -> Vec<Requirement> {
    let mut all = vec![
        Requirement::new("namespaces", "every sandbox", namespaces()),
        Requirement::new("nftables", "every sandbox", firewall().await),
        Requirement::new("cgroup v2", "every sandbox", cgroup::hierarchy().map(drop)),
    ];
    let programs = [
        (Driver::Process, BUBBLEWRAP, "the process driver"),
        (Driver::Qemu, QEMU, "the qemu driver"),
        (Driver::Firecracker, FIRECRACKER, "the firecracker driver"),
        (Driver::Firecracker, JAILER, "the firecracker driver"),
        (Driver::CloudHypervisor, CLOUD_HYPERVISOR, "the cloud-hypervisor driver"),
    ];
    let drivers = driver.map_or(vec![Driver::Process, Driver::Qemu], |driver| vec![driver]);
    for (_, program, needed_by) in programs.into_iter().filter(|(driver, ..)| drivers.contains(driver)) {
        all.push(Requirement::new(program.name, needed_by, program.find().map(drop)));
    }
    if driver != Some(Driver::Process) {
        all.push(Requirement::new("/dev/net/tun", "every VM", require_tun()));
    }
    all
}

/// Checks optional features, without which VMs are emulated or a `process` sandbox lacks a limit. `delegated` is the
/// cgroup of a user who is not root.
pub fn optional_requirements(delegated: Option<PathBuf>) -> Vec<Requirement> {
    let controller = |name| -> Result<()> {
        let hierarchy = delegated.clone().map_or_else(cgroup::hierarchy, Ok)?;
        ensure!(
            limits::can_use(&Cgroup::of(&hierarchy, "trial"), name),
            "the cgroup controller `{name}` cannot be used here"
        );
        Ok(())
    };
    vec![
        Requirement::new("KVM", "VMs", kvm::require_usable().context("QEMU will use software emulation")),
        Requirement::new("base image", "VMs without --image", base_image().map(drop)),
        Requirement::new("memory limits", "the process driver", controller("memory")),
        Requirement::new("CPU limits", "the process driver", controller("cpu")),
        Requirement::new("/dev/fuse", "`porthole run`", mounts::open_fuse().map(drop)),
        Requirement::new("disk limits", "the process driver", home::require_support()),
    ]
}

/// Checks what the `qemu` driver needs in order to boot the base image's kernel.
pub fn require_qemu() -> anyhow::Result<()> {
    Ok(QEMU.find().and(require_tun()).and(base_image()).map(drop)?)
}

/// Checks what every sandbox needs, whatever its driver.
pub(crate) fn require_basics() -> Result<()> {
    namespaces()?;
    cgroup::hierarchy().map(drop)
}

fn namespaces() -> Result<()> {
    porthole_netd::Namespace::new().map(drop).context(
        "making network namespaces takes root with CAP_SYS_ADMIN; run it with sudo, or in a container with --privileged",
    )
}

async fn firewall() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let pin = folder.path().join("slots/trial");
    let made = Slot::create(&pin, None, &Evaluator::default().openings()).await.map(drop);
    made.and(Slot::remove(&pin)).context(
        "cannot set up a slot; the kernel needs nf_tables, nf_conntrack, nft_redir, nft_tproxy, nft_reject and nfnetlink_log",
    )
}
