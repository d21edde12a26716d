//! The conformance suite, `porthole doctor --driver`, on every driver. Firecracker and Cloud Hypervisor are mocked.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::harness::*;

const DESCRIPTIONS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../shared/data/vmm-apis");

/// Runs the conformance suite. Returns the steps that did not pass.
fn run_conformance(driver: &str, doctor: &mut Command) -> Vec<String> {
    enter_new_machine();
    let folder = tempfile::tempdir().unwrap();
    doctor.args(["doctor", "--json", "--driver", driver]).env("TMPDIR", folder.path());
    if !["process", "external"].contains(&driver) {
        doctor.args(["--image", &IMAGE]);
    }
    let steps = doctor.run().json();
    assert_eq!(
        (steps.as_array().unwrap().len(), fs::read_dir(folder.path()).unwrap().count()),
        (7, 0),
        "{steps}"
    );
    let others = steps.as_array().unwrap().iter().filter(|step| step["verdict"] != "passed");
    others.map(|step| step["step"].as_str().unwrap().into()).collect()
}

/// Runs the conformance suite on a mock VMM. Returns the VMM API routes that the driver called.
fn run_conformance_on_mock(driver: &str) -> String {
    let mock_vmms = MockVmms::install();
    assert_eq!(
        run_conformance(driver, Command::new("env").args(mock_vmms.launcher()).arg(PORTHOLE)),
        [""; 0]
    );
    let exchanges = mock_vmms.exchanges();
    shell(&format!("{}/venv/bin/python {FIXTURES}/vmm_check.py {DESCRIPTIONS} {exchanges:?}", tools())).ok()
}

#[test]
fn process() {
    let skipped = run_conformance("process", &mut Command::new(PORTHOLE));
    assert!(skipped == ["fork"] || skipped == ["hibernate and wake", "fork"], "{skipped:?}");
}

#[test]
fn qemu() {
    assert_eq!(run_conformance("qemu", &mut Command::new(PORTHOLE)), [""; 0]);
}

#[test]
fn external() {
    assert_eq!(run_conformance("external", &mut Command::new(PORTHOLE)), ["fork"]);
}

#[test]
#[ignore = "needs ../shared/data and the tools of ./dev test"]
fn firecracker_against_its_description() {
    assert_eq!(
        run_conformance_on_mock("firecracker"),
        "/ /actions /boot-source /drives/{drive_id} /machine-config /network-interfaces/{iface_id} /snapshot/create /snapshot/load /vm\n"
    );
}

#[test]
#[ignore = "needs ../shared/data and the tools of ./dev test"]
fn cloud_hypervisor_against_its_description() {
    assert_eq!(
        run_conformance_on_mock("cloud-hypervisor"),
        "/vm.boot /vm.create /vm.info /vm.pause /vm.restore /vm.resume /vm.snapshot\n"
    );
}

#[test]
fn a_failing_driver_is_reported_with_its_step_and_its_last_output() {
    enter_new_machine();
    let bin = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
    let vmm = bin.path().join("cloud-hypervisor").display().to_string();
    shell(&format!("printf '#!/bin/sh\\necho no KVM here' >{vmm}; chmod 755 {vmm}")).ok();
    let mut doctor = Command::new(PORTHOLE);
    doctor.env("PATH", format!("{}:{}", bin.path().display(), std::env::var("PATH").unwrap()));
    let outcome = doctor.args(["doctor", "--driver", "cloud-hypervisor", "--image", &IMAGE]).run();
    assert_eq!(outcome.status, 1);
    assert_contains(&outcome.stdout, "failed   the VMM did not start: no KVM here");
}
