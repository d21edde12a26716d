//! Mocks of Firecracker and Cloud Hypervisor. `vmm.py` serves their APIs and runs the VM in QEMU.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;

use super::{FIXTURES, shell};

pub(crate) struct MockVmms(TempDir);

impl MockVmms {
    pub(crate) fn install() -> Self {
        let bin = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
        shell(&format!(
            "cd {:?}; for name in jailer firecracker cloud-hypervisor; do install {FIXTURES}/vmm.py $name; done
             install -m 666 /dev/null exchanges",
            bin.path()
        ))
        .ok();
        Self(bin)
    }

    /// A command prefix that puts the mocks on the PATH, and provides a world-writable /dev/net/tun as most machines
    /// do.
    pub(crate) fn launcher(&self) -> Vec<String> {
        let script =
            "mount -t tmpfs net /dev/net && mknod -m 666 /dev/net/tun c 10 200 && PATH=$0:$PATH exec \"$@\"";
        ["unshare", "--mount", "sh", "-c", script, self.0.path().to_str().unwrap()].map(String::from).into()
    }

    /// The file in which the mocks log each API request and response.
    pub(crate) fn exchanges(&self) -> PathBuf {
        self.0.path().join("exchanges")
    }
}

impl Drop for MockVmms {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.exchanges()).unwrap_or_default());
        }
    }
}
