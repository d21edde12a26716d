//! A mock of Firecracker, for machines without KVM. `./dev hosts` tests the real one.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use tempfile::TempDir;

use super::{FIXTURES, shell};

pub(crate) struct MockVmm(TempDir);

impl MockVmm {
    pub(crate) fn install() -> Self {
        let bin = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
        shell(&format!(
            "cd {:?}; install {FIXTURES}/mock_firecracker.py jailer; touch firecracker",
            bin.path()
        ))
        .ok();
        Self(bin)
    }

    /// A command prefix that puts the mock on the PATH, and provides a world-writable /dev/net/tun, as the jailer would.
    pub(crate) fn launcher(&self) -> Vec<String> {
        let script =
            "mount -t tmpfs net /dev/net && mknod -m 666 /dev/net/tun c 10 200 && PATH=$0:$PATH exec \"$@\"";
        ["unshare", "--mount", "sh", "-c", script, self.0.path().to_str().unwrap()].map(String::from).into()
    }
}
