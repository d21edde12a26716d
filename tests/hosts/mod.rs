//! Tests that need a host of their own, with systemd, cgroup v2, KVM and the installed package. They change the whole
//! machine, so they run only on the emulated hosts that `./dev hosts` boots, and one at a time.

mod limits;
mod podman;
mod run;
mod service;

use std::ops::Deref;

use porthole_config::sandbox::Driver;

use crate::harness::*;

fn require_emulated_host() {
    assert!(
        std::env::var_os("PORTHOLE_TEST_HOST").is_some(),
        "this test changes its machine: run ./dev hosts"
    );
}

/// Makes the ordinary user `tester`, whose id is 2000, and starts that user's systemd.
fn log_in_tester() {
    let add = "id tester || useradd --create-home --uid 2000 --groups kvm tester";
    shell(&format!("{add}; loginctl enable-linger tester; systemctl start user@2000")).ok();
}

/// A world whose Porthole is the package's systemd service, moved into the test's network namespace.
struct Service(World);

impl Service {
    fn start() -> Self {
        require_emulated_host();
        let service = Self(World::new());
        Self::start_here(&service.path(""));
        shell(&format!("ln -s /var/lib/porthole {:?}", service.path("state"))).ok();
        service.write("root.pem", &service.cli("ca").ok());
        service
    }

    /// Starts a new installation in this thread's network namespace, with the settings and roots in `folder`.
    fn start_here(folder: &std::path::Path) {
        let namespace = std::fs::canonicalize("/proc/thread-self").unwrap().join("ns/net");
        shell(&format!(
            "systemctl stop porthole-sandboxes; rm -rf /var/lib/porthole
             find {folder:?} -maxdepth 1 '(' -name '*.pem' -o -name '*.toml' ')' -exec install -m 644 -t /etc/porthole {{}} +
             mkdir -p /run/systemd/system/porthole.service.d; cd /run/systemd/system/porthole.service.d
             printf '[Service]\\nNetworkNamespacePath={}\\nPrivateMounts=no\\n' >test.conf
             systemctl daemon-reload; systemctl start porthole",
            namespace.display()
        ))
        .ok();
    }
}

impl Deref for Service {
    type Target = World;

    fn deref(&self) -> &World {
        &self.0
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.write("log", &shell("journalctl --unit porthole --lines 40 --output cat").stdout);
        shell("systemctl stop porthole-sandboxes");
    }
}
