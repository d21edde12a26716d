//! Builds the guest helper as a static program, so that it can be embedded and run in any image.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let (target, target_dir) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")).join("guest"));

    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--package", "porthole-guest", "--profile", "guest", "--target", &target])
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        // Under clippy the outer build lints the helper; this one only has to compile it.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        // A folder shared with the outer build would be locked by it.
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .status()
        .expect("cargo can be run");
    assert!(status.success(), "the guest helper did not build");

    let helper = target_dir.join(target).join("guest/porthole-guest");
    println!("cargo::rustc-env=PORTHOLE_GUEST_HELPER={}", helper.display());
    println!("cargo::rerun-if-changed=../guest");
    println!("cargo::rerun-if-changed=../wire/helper");
    println!("cargo::rerun-if-changed=../Cargo.lock");
}
