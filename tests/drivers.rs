//! The conformance suite, `porthole doctor --driver`, on every driver.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::harness::*;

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

#[test]
fn process() {
    let skipped = run_conformance("process", &mut Command::new(PORTHOLE));
    assert!(skipped == ["fork"] || skipped == ["hibernate and wake", "fork"], "{skipped:?}");
}

#[test]
fn vm() {
    assert_eq!(run_conformance(&VM.to_string(), &mut Command::new(PORTHOLE)), [""; 0]);
}

#[test]
fn external() {
    assert_eq!(run_conformance("external", &mut Command::new(PORTHOLE)), ["fork"]);
}

#[test]
fn firecracker_on_a_mock() {
    let mock = MockVmm::install();
    assert_eq!(
        run_conformance("firecracker", Command::new("env").args(mock.launcher()).arg(PORTHOLE)),
        [""; 0]
    );
}

#[test]
fn a_failing_driver_is_reported_with_its_step_and_its_last_output() {
    enter_new_machine();
    let bin = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
    let vmm = bin.path().join("cloud-hypervisor").display().to_string();
    shell(&format!("printf '#!/bin/sh\\necho image_type nested; echo no KVM here' >{vmm}; chmod 755 {vmm}"))
        .ok();
    let mut doctor = Command::new(PORTHOLE);
    doctor.env("PATH", format!("{}:{}", bin.path().display(), std::env::var("PATH").unwrap()));
    let outcome = doctor.args(["doctor", "--driver", "cloud-hypervisor", "--image", &IMAGE]).run();
    assert_eq!(outcome.status, 1);
    assert_contains(&outcome.stdout, "failed   the VMM did not start: no KVM here");
}

#[test]
fn a_program_that_is_too_old_is_reported() {
    enter_new_machine();
    let bin = tempfile::tempdir().unwrap();
    for (driver, program, advice) in [
        ("process", "bwrap", "has no option --bind-fd; upgrade it to 0.10"),
        ("cloud-hypervisor", "cloud-hypervisor", "has no option image_type; upgrade it to 50.1"),
    ] {
        shell(&format!(
            "cd {:?}; printf '#!/bin/sh\\necho --size nested' >{program}; chmod 755 {program}",
            bin.path()
        ))
        .ok();
        let outcome =
            Command::new(PORTHOLE).env("PATH", bin.path()).args(["doctor", "--driver", driver]).run();
        assert_eq!(outcome.status, 1);
        assert_contains(&outcome.stdout, advice);
    }
}
