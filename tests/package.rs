//! The Debian package, unpacked and never installed.

use std::fs;
use std::process::Command;

use crate::harness::*;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_package_is_complete_and_runs_the_demo_outside_the_checkout() {
    enter_new_machine();
    let folder = tempfile::tempdir().unwrap();
    let mut dev = Command::new(format!("{CHECKOUT}/dev"));
    let built = dev.args(["package", "--binary", PORTHOLE]).env("CARGO_TARGET_DIR", folder.path()).run().ok();
    let (deb, root) = (built.trim(), format!("{}/root", folder.path().display()));
    shell(&format!("dpkg-deb --raw-extract '{deb}' '{root}'")).ok();
    let inside = |script: &str| shell(&format!("cd '{root}'; {script}")).ok();

    for part in [
        concat!("Version: ", env!("CARGO_PKG_VERSION")),
        "bubblewrap",
        "curl",
        "libc6 (>= ",
        "linux",
        "busybox (= ",
    ] {
        assert_contains(&inside("cat DEBIAN/control"), part);
    }
    assert_eq!(inside("cat DEBIAN/conffiles"), "/etc/porthole/porthole.toml\n");
    inside("md5sum --check --quiet DEBIAN/md5sums");
    for completions in [
        "bash-completion/completions/porthole",
        "zsh/vendor-completions/_porthole",
        "fish/vendor_completions.d/porthole.fish",
    ] {
        assert_contains(&inside(&format!("cat usr/share/{completions}")), "sandbox");
    }
    // The manual pages that the systemd units refer to.
    for page in ["porthole", "porthole-down", "porthole-backup"] {
        assert_contains(&inside(&format!("zcat usr/share/man/man1/{page}.1.gz")), ".SH SYNOPSIS");
    }

    // `systemd-analyze verify` needs systemd's own units and a shell. It only warns of unknown keys, so its output must
    // be empty.
    inside("cp -rn /lib/systemd/system usr/lib/systemd; install -D /bin/sh bin/sh");
    let units = "porthole.service porthole-sandboxes.service porthole-backup.service porthole-backup.timer";
    assert_eq!(inside(&format!("systemd-analyze verify --man=no --root='{root}' {units} 2>&1")), "");

    // Run the demo with only the service's capabilities, on the package's own image.
    let service = fs::read_to_string(format!("{root}/usr/lib/systemd/system/porthole.service")).unwrap();
    let sets = service.lines().filter_map(|line| line.strip_prefix("CapabilityBoundingSet="));
    let kept = sets.collect::<String>().replace(' ', "").replace("CAP_", ",+").to_lowercase();
    let tour = inside(&format!(
        "setpriv --no-new-privs --bounding-set -all{kept} usr/bin/porthole demo --once --driver qemu"
    ));
    for expected in ["running, wakes: 1", "egress_denied", "accepts", "key: nowhere"] {
        assert_contains(&tour, expected);
    }
}
