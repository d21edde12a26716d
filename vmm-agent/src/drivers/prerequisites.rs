//! Finds the programs and devices that drivers need. Each error says how to get what is missing.

use std::env;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use crate::error::{Context, Result, ensure};

const TUN: &str = "/dev/net/tun";

#[derive(Clone, Copy)]
pub(crate) struct Program {
    pub(crate) name: &'static str,
    /// How to install the program.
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

pub(crate) fn require_tun() -> Result<()> {
    ensure!(Path::new(TUN).exists(), "{TUN} is missing; load it with: sudo modprobe tun");
    rustix::fs::access(TUN, Access::READ_OK | Access::WRITE_OK)
        .with_context(|| format!("this user may not open {TUN}; allow it with: sudo chmod 666 {TUN}"))
}
