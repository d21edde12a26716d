//! The one suite, `porthole doctor --driver`, on every driver. Firecracker and Cloud Hypervisor have stand-ins.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::harness::*;

const DESCRIPTIONS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../shared/data/vmm-apis");

/// Returns the steps that were skipped.
fn examine(driver: &str, doctor: &mut Command) -> Vec<String> {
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

/// Returns the routes that the driver has used.
fn examine_against_stand_in(driver: &str) -> String {
    let stand_ins = StandIns::install();
    assert_eq!(examine(driver, Command::new("env").args(stand_ins.launcher()).arg(PORTHOLE)), [""; 0]);
    let exchanges = stand_ins.exchanges();
    shell(&format!("{}/venv/bin/python {FIXTURES}/vmm_check.py {DESCRIPTIONS} {exchanges:?}", tools())).ok()
}

#[test]
fn process() {
    let skipped = examine("process", &mut Command::new(PORTHOLE));
    assert!(skipped == ["fork"] || skipped == ["hibernate and wake", "fork"], "{skipped:?}");
}

#[test]
fn qemu() {
    assert_eq!(examine("qemu", &mut Command::new(PORTHOLE)), [""; 0]);
}

#[test]
fn external() {
    assert_eq!(examine("external", &mut Command::new(PORTHOLE)), ["fork"]);
}

#[test]
#[ignore = "needs ../shared/data and the tools of ./dev test"]
fn firecracker_against_its_description() {
    assert_eq!(
        examine_against_stand_in("firecracker"),
        "/ /actions /boot-source /drives/{drive_id} /machine-config /network-interfaces/{iface_id} /snapshot/create /snapshot/load /vm\n"
    );
}

#[test]
#[ignore = "needs ../shared/data and the tools of ./dev test"]
fn cloud_hypervisor_against_its_description() {
    assert_eq!(
        examine_against_stand_in("cloud-hypervisor"),
        "/vm.boot /vm.create /vm.info /vm.pause /vm.restore /vm.resume /vm.snapshot\n"
    );
}

#[test]
fn a_driver_that_fails_is_named_with_its_step_and_its_last_words() {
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
