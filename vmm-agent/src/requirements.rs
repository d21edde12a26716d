//! What the host needs from its machine, each with the command that mends its absence.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use porthole_config::policy::Evaluator;
use porthole_config::sandbox::Driver;
use porthole_netd::Slot;
use rustix::fs::Access;

use crate::cgroup::{self, Cgroup};
use crate::drivers::home;
use crate::limits;

const TUN: &str = "/dev/net/tun";

/// One need, and how this machine meets it.
#[derive(Debug)]
pub struct Requirement {
    pub name: &'static str,
    pub needed_by: &'static str,
    /// What is wrong and how to mend it.
    pub lack: Option<String>,
}

impl Requirement {
    pub fn new(name: &'static str, needed_by: &'static str, outcome: Result<()>) -> Self {
        Self { name, needed_by, lack: outcome.err().map(|error| format!("{error:#}")) }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Program {
    name: &'static str,
    /// How to get it.
    advice: &'static str,
}

pub(crate) const BUBBLEWRAP: Program =
    Program { name: "bwrap", advice: "install it with: sudo apt-get install bubblewrap" };
pub(crate) const MKE2FS: Program =
    Program { name: "mke2fs", advice: "install it with: sudo apt-get install e2fsprogs" };
pub(crate) const QEMU: Program =
    Program { name: "qemu-system-x86_64", advice: "install it with: sudo apt-get install qemu-system-x86" };
pub(crate) const FIRECRACKER: Program =
    Program { name: "firecracker", advice: "take it from a release of Firecracker" };
pub(crate) const JAILER: Program =
    Program { name: "jailer", advice: "take it from the same release as `firecracker`" };
pub(crate) const CLOUD_HYPERVISOR: Program =
    Program { name: "cloud-hypervisor", advice: "take it from a release of Cloud Hypervisor" };

impl Program {
    pub(crate) fn find(self) -> Result<PathBuf> {
        let Self { name, advice } = self;
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path)
            .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
            .map(|folder| folder.join(name))
            .find(|candidate| candidate.is_absolute() && candidate.is_file())
            .with_context(|| format!("`{name}` is not on the PATH; {advice}"))
    }
}

/// Without a driver, those of `process` and `qemu`.
pub async fn requirements(driver: Option<Driver>) -> Vec<Requirement> {
    let requirement = Requirement::new;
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
    all.extend((driver != Some(Driver::Process)).then(|| requirement("/dev/net/tun", "every VM", tun())));
    all
}

/// What `process` sandboxes start without, and then lack a limit.
pub fn requirements_of_limits() -> Vec<Requirement> {
    let memory = || {
        let is_usable = limits::can_limit_memory(&Cgroup::of(&cgroup::hierarchy()?, "trial"));
        ensure!(is_usable, "the cgroup controller `memory` cannot be used here");
        Ok(())
    };
    vec![
        Requirement::new("memory limits", "the process driver", memory()),
        Requirement::new("disk limits", "the process driver", home::require_support()),
    ]
}

/// What no sandbox can do without.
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
        "cannot wire a slot; the kernel needs nf_tables, nf_conntrack, nft_redir, nft_tproxy, nft_reject and nfnetlink_log",
    )
}

pub(crate) fn tun() -> Result<()> {
    ensure!(Path::new(TUN).exists(), "{TUN} is missing; load it with: sudo modprobe tun");
    rustix::fs::access(TUN, Access::READ_OK | Access::WRITE_OK)
        .with_context(|| format!("this user may not open {TUN}; allow it with: sudo chmod 666 {TUN}"))
}
