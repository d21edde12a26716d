//! `porthole demo`, on a machine with no internet.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use porthole_config::sandbox::Driver;
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;

on_both_drivers!(the_demo_shows_four_steps_and_a_link_and_ctrl_c_leaves_nothing);

fn the_demo_shows_four_steps_and_a_link_and_ctrl_c_leaves_nothing(driver: Driver) {
    enter_new_machine();
    let folder = tempfile::tempdir().unwrap();
    let mut demo = Command::new(PORTHOLE);
    demo.arg("demo").env("TMPDIR", folder.path());
    if driver == Driver::Qemu {
        demo.args(["--driver", "qemu", "--image", &IMAGE]);
    }
    let mut demo = demo.in_background();
    for expected in [
        "401 token_missing",
        "paused, wakes: 0",
        "running, wakes: 1",
        "NXDOMAIN",
        "egress_denied",
        "accepts",
        "key: nowhere",
    ] {
        demo.line_with(expected);
    }
    let link = demo.line_with("http://3000-web-");
    assert_contains(
        &shell(&format!("curl -fsS --noproxy '*' '{}'", link.trim())).ok(),
        "Hello from the sandbox",
    );

    let state = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    let ask = |arguments: &str| {
        Command::new(PORTHOLE)
            .args(arguments.split(' '))
            .arg("--json")
            .env("PORTHOLE_DIR", &state)
            .run()
            .json()
    };
    let id = ask("sandbox show web")["id"].as_str().unwrap().to_owned();
    let pid = |role: &Value| role["pid"].as_u64().unwrap() as u32;
    let roles: Vec<_> = ask("status")["roles"].as_array().unwrap().iter().map(pid).collect();

    signal(demo.pid(), Signal::INT);
    assert_eq!(demo.wait(), Some(0));
    assert_eq!(kernel_resources_of(&id), [""; 0]);
    assert!(roles.iter().all(|pid| process_status(*pid, "Uid").is_none()));
    assert!(!state.exists());
}

#[test]
fn ctrl_c_while_the_vm_boots_leaves_nothing() {
    enter_new_machine();
    let folder = tempfile::tempdir().unwrap();
    let mut demo = Command::new(PORTHOLE)
        .args(["demo", "--driver", "qemu", "--image", &IMAGE])
        .env("TMPDIR", folder.path())
        .in_background();
    let mut id = String::new();
    eventually("the VM is booting", || {
        id = shell(&format!("ls {}/*/host/sandboxes", folder.path().display())).stdout.trim().into();
        !id.is_empty() && kernel_resources_of(&id).len() == 2
    });

    signal(demo.pid(), Signal::INT);
    assert_eq!(demo.wait(), Some(0));
    assert_eq!(kernel_resources_of(&id), [""; 0]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn the_cluster_demo_migrates_a_vm_survives_a_control_failure_and_ctrl_c_leaves_nothing() {
    enter_new_machine();
    let folder = tempfile::tempdir().unwrap();
    // PostgreSQL runs as `nobody`, and must be able to enter the folder.
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    // A suite that runs in the background ignores SIGINT, and bash cannot trap a signal that it inherits as ignored.
    let mut demo = Command::new("env")
        .args(["--default-signal=INT", concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/cluster.sh")])
        .args([PORTHOLE, &IMAGE])
        .env("TMPDIR", folder.path())
        .in_background();
    for expected in
        ["every commit waits", "host3", "200, count", "none failed", "none failed", "second as the leader"]
    {
        demo.line_with(expected);
    }
    let link = demo.line_with("http://3000-counter-");
    let count = shell(&format!("curl -fsS --noproxy '*' '{}'", link.trim())).ok();
    assert!(count.trim().parse::<u32>().unwrap() > 0);
    let state = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path().join("second");
    let mut show = Command::new(PORTHOLE);
    let counter = show.args(["sandbox", "show", "counter", "--json"]).env("PORTHOLE_DIR", state).run().json();

    signal(demo.pid(), Signal::INT);
    assert_eq!(demo.wait(), Some(0));
    assert_eq!(kernel_resources_of(counter["id"].as_str().unwrap()), [""; 0]);
    assert_eq!(shell("ss --no-header --listening --tcp --udp").ok(), "");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
