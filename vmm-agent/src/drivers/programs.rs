//! Finds the programs that drivers need. Each error says how to get what is missing.

use std::env;
use std::path::PathBuf;

use crate::error::{Context, Result};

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
