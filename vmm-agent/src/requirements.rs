//! What the host needs from its machine, each with the command that mends its absence.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::cgroup;

/// One need, and how this machine meets it.
#[derive(Debug, Serialize)]
pub struct Requirement {
    pub name: &'static str,
    pub needed_by: &'static str,
    /// What is wrong and how to mend it.
    pub lack: Option<String>,
}

#[derive(Clone, Copy)]
pub(crate) struct Program {
    name: &'static str,
    package: &'static str,
}

pub(crate) const NFT: Program = Program { name: "nft", package: "nftables" };
pub(crate) const BUBBLEWRAP: Program = Program { name: "bwrap", package: "bubblewrap" };
pub(crate) const QEMU: Program = Program { name: "qemu-system-x86_64", package: "qemu-system-x86" };

impl Program {
    pub(crate) fn find(self) -> Result<PathBuf> {
        let Self { name, package } = self;
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path)
            .map(|folder| folder.join(name))
            .find(|candidate| candidate.is_absolute() && candidate.is_file())
            .with_context(|| {
                format!("`{name}` is not on the PATH; install it with: sudo apt-get install {package}")
            })
    }
}

pub fn requirements() -> Vec<Requirement> {
    let requirement = |name, needed_by, outcome: Result<()>| Requirement {
        name,
        needed_by,
        lack: outcome.err().map(|error| format!("{error:#}")),
    };
    vec![
        requirement("namespaces", "every sandbox", namespaces()),
        requirement("cgroup v2", "every sandbox", cgroup::hierarchy().map(drop)),
        requirement(NFT.name, "every sandbox", NFT.find().map(drop)),
        requirement(BUBBLEWRAP.name, "the process driver", BUBBLEWRAP.find().map(drop)),
        requirement(QEMU.name, "the qemu driver", QEMU.find().map(drop)),
        requirement("/dev/net/tun", "the qemu driver", tun()),
    ]
}

/// What no sandbox can do without.
pub(crate) fn require_basics() -> Result<()> {
    namespaces()?;
    cgroup::hierarchy()?;
    NFT.find().map(drop)
}

fn namespaces() -> Result<()> {
    porthole_netd::Namespace::new().map(drop).context(
        "making network namespaces takes root with CAP_SYS_ADMIN; run it with sudo, or in a container with --privileged",
    )
}

pub(crate) fn tun() -> Result<()> {
    ensure!(Path::new("/dev/net/tun").exists(), "/dev/net/tun is missing; load it with: sudo modprobe tun");
    Ok(())
}
