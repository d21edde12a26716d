//! What a sandbox can see of its host and its neighbours.

mod resources;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use porthole_config::sandbox::Driver;

use crate::harness::*;

#[test]
fn a_process_sandbox_sees_its_home_and_the_systems_programs_and_no_more() {
    let world = World::start();
    let (one, other) = (world.app("one"), world.create("other", Driver::Process, "", ""));
    one.sh("touch ~/note /tmp/note").ok();
    assert_ne!(one.sh("id -u").ok(), other.sh("id -u").ok());

    let status = other.sh("cat /proc/self/status").ok();
    for line in [
        "CapEff:\t0000000000000000",
        "CapPrm:\t0000000000000000",
        "CapInh:\t0000000000000000",
        "NoNewPrivs:\t1",
    ] {
        assert_contains(&status, line);
    }
    for attempt in [
        &format!("ls {}", world.path("state").display()),
        "touch /usr/bin/note",
        "touch /note",
        "ls /root",
        "ls /sys/fs",
        "ls /etc/shadow",
        "ls ~/note",
        "ls /tmp/note",
        "grep -l 'BaseHTTP[R]equest' /proc/[0-9]*/cmdline",
        "curl -s localhost:7070",
        "curl -s 192.0.0.1:7070",
        "curl -s 192.0.0.2:3000",
        "ip link set eth0 down",
        "grep PORTHOLE /proc/self/environ",
    ] {
        assert_ne!(other.sh(attempt).status, 0, "{attempt}");
    }
    assert_eq!(
        other.sh("find / -path /proc -prune -o -path /usr -prune -o -type s -print 2>/dev/null").stdout,
        ""
    );
}

#[test]
fn mounts_are_writable_unless_they_say_otherwise_and_never_show_the_state() {
    let world = World::start();
    fs::create_dir(world.path("shared")).unwrap();
    fs::set_permissions(world.path("shared"), Permissions::from_mode(0o777)).unwrap();
    let sandbox =
        world.create("box", Driver::Process, "--mount shared:/deep/in/here --mount shared:/look:ro", "");

    assert_eq!(sandbox.sh("printf written >/deep/in/here/note && cat /look/note").ok(), "written");
    assert_eq!(world.read("shared/note"), "written");
    assert_contains(&sandbox.sh("touch /look/other").stderr, "Read-only");
    sandbox.sh("mkdir /deep/in/here/sub").ok();
    let nested = world.create("nested", Driver::Process, "--mount shared/sub:/sub", "");
    nested.act("stop");
    sandbox.sh("cd /deep/in/here; rmdir sub; ln -s /etc sub").ok();
    world.cli("sandbox start nested").refused("there is a link in that path");

    for host in [".", "state/control"] {
        world.cli(&format!("sandbox create spy --mount {host}:/spy")).refused("state folder");
    }
}

#[test]
fn a_vmm_runs_as_a_user_of_its_own_under_seccomp_inside_its_slot() {
    let world = World::start();
    let vm = world.create("vm", *VM, "", "");
    let [qemu] = vm.processes()[..] else { panic!("one process") };

    assert!(process_status(qemu, "Uid").unwrap().parse::<u32>().unwrap() > 65_535);
    assert_eq!(process_status(qemu, "CapPrm").unwrap(), "0000000000000000");
    assert_eq!(process_status(qemu, "Seccomp").unwrap(), "2");
    assert_contains(&fs::read_to_string(format!("/proc/{qemu}/net/dev")).unwrap(), "guest0");
    assert_ne!(vm.sh("uname -r").ok(), shell("uname -r").ok());
}

#[test]
fn no_preview_can_name_the_helper() {
    let world = World::start();
    world.create("box", Driver::Process, "", "");
    world.cli("url box 3000 4").refused("belongs to the guest's helper");
    world.cli("port box 4 --public").refused("belongs to the guest's helper");
}
