//! Checks what the host needs from its machine, for `porthole doctor` and at startup.

use porthole_config::policy::Evaluator;
use porthole_config::sandbox::Driver;
use porthole_netd::Slot;

use crate::drivers::prerequisites::{BUBBLEWRAP, CLOUD_HYPERVISOR, FIRECRACKER, JAILER, QEMU, require_tun};
use crate::drivers::process::home;
use crate::error::{Context, Result, ensure};
use crate::resources::cgroup::{self, Cgroup};
use crate::resources::limits;

/// The result of one check.
#[derive(Debug)]
pub struct Requirement {
    pub name: &'static str,
    pub needed_by: &'static str,
    /// What is missing and how to fix it, or `None` if the check passed.
    pub problem: Option<String>,
}

impl Requirement {
    pub fn new(name: &'static str, needed_by: &'static str, outcome: anyhow::Result<()>) -> Self {
        Self { name, needed_by, problem: outcome.err().map(|error| format!("{error:#}")) }
    }
}

/// Checks the requirements of `driver`, or by default those of `process` and `qemu`.
pub async fn requirements(driver: Option<Driver>) -> Vec<Requirement> {
    let mut all = vec![
        requirement("namespaces", "every sandbox", namespaces()),
        requirement("nftables", "every sandbox", firewall().await),
        requirement("cgroup v2", "every sandbox", cgroup::hierarchy().map(drop)),
    ];
    let programs = [
        (Driver::Process, BUBBLEWRAP, "the process driver"),
        (Driver::Qemu, QEMU, "the qemu driver"),
        (Driver::Firecracker, FIRECRACKER, "the firecracker driver"),
        (Driver::Firecracker, JAILER, "the firecracker driver"),
        (Driver::CloudHypervisor, CLOUD_HYPERVISOR, "the cloud-hypervisor driver"),
    ];
    let drivers = driver.map_or(vec![Driver::Process, Driver::Qemu], |driver| vec![driver]);
    let programs = programs.into_iter().filter(|(driver, ..)| drivers.contains(driver));
    all.extend(
        programs
            .map(|(_, program, needed_by)| requirement(program.name, needed_by, program.find().map(drop))),
    );
    all.extend(
        (driver != Some(Driver::Process)).then(|| requirement("/dev/net/tun", "every VM", require_tun())),
    );
    all
}

/// Checks optional features, without which a `process` sandbox runs with no memory limit or no disk limit.
pub fn limit_requirements() -> Vec<Requirement> {
    let memory = || {
        let is_usable = limits::can_limit_memory(&Cgroup::of(&cgroup::hierarchy()?, "trial"));
        ensure!(is_usable, "the cgroup controller `memory` cannot be used here");
        Ok(())
    };
    vec![
        requirement("memory limits", "the process driver", memory()),
        requirement("disk limits", "the process driver", home::require_support()),
    ]
}

/// Checks what every sandbox needs, whatever its driver.
pub(crate) fn require_basics() -> Result<()> {
    namespaces()?;
    cgroup::hierarchy().map(drop)
}

fn requirement(name: &'static str, needed_by: &'static str, outcome: Result<()>) -> Requirement {
    Requirement::new(name, needed_by, outcome.map_err(Into::into))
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
