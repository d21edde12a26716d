//! A `process` sandbox's limits and hibernation, on cgroup v2 under systemd.

use std::process::Command;

use super::*;

const LIMITS: &str = "--memory 100MiB --cpus 1";
const SECOND_CPU: &str = "/sys/devices/system/cpu/cpu1/online";

/// A figure from a file of the sandbox's cgroup.
fn counter(sandbox: &Sandbox<'_>, file: &str, name: &str) -> u64 {
    let files = format!("$(find /sys/fs/cgroup -path '*/porthole-{}/{file}')", sandbox.id());
    shell(&format!("sed -n 's/^{name} *//p' {files}")).ok().trim().parse().unwrap()
}

fn assert_limits_hold(sandbox: &Sandbox<'_>) {
    sandbox.python("b'x' * (20 << 20)").run().ok();
    assert_eq!(sandbox.python("b'x' * (300 << 20)").run().status, 137);

    // The host otherwise runs on one CPU, which could not exceed the limit.
    std::fs::write(SECOND_CPU, "1").unwrap();
    let throttled = counter(sandbox, "cpu.stat", "nr_throttled");
    let busy = [(); 2].map(|()| sandbox.exec("while :; do :; done").in_background());
    eventually("it is throttled", || counter(sandbox, "cpu.stat", "nr_throttled") > throttled);
    drop(busy);
    std::fs::write(SECOND_CPU, "0").unwrap();

    // Lowering the limit saves starting 4,096 processes.
    assert_eq!(sandbox.sh("awk '/Max processes/ { print $4 }' /proc/self/limits").ok(), "4096\n");
    let forks =
        sandbox.sh("prlimit --pid $$ --nproc=40; for _ in $(seq 50); do sleep 100 >/dev/null 2>&1 & done");
    assert_contains(&forks.stderr, "fork");
}

#[test]
#[ignore = "./dev hosts runs it"]
fn limits_hold_under_the_service_even_after_systemd_has_had_no_use_for_the_controllers() {
    let world = Service::start();
    let sandbox = world.create("box", Driver::Process, LIMITS, "");
    shell(
        "systemd-run --wait --property CPUWeight=50 true; systemctl stop porthole
         systemctl daemon-reexec; systemctl daemon-reload; systemctl start porthole",
    )
    .ok();
    assert_limits_hold(&sandbox);
}

#[test]
#[ignore = "./dev hosts runs it"]
fn limits_hold_and_a_vm_uses_kvm_without_root_in_a_scope_that_systemd_delegates() {
    require_emulated_host();
    let mut world = World::new();
    log_in_tester();
    world.sh("chown -R tester: .");
    let as_user = |world: &World, arguments: &str| {
        let mut command = Command::new("setpriv");
        let scope = "--reuid tester --regid tester --init-groups systemd-run --user --scope --property Delegate=yes porthole";
        command.args(scope.split(' ')).args(arguments.split(' ')).current_dir(world.path(""));
        command.env("XDG_RUNTIME_DIR", "/run/user/2000").env("PORTHOLE_DIR", world.path("state"));
        command
    };
    if shell("sysctl -n kernel.apparmor_restrict_unprivileged_userns").stdout == "1\n" {
        assert_contains(&as_user(&world, "doctor --config porthole.toml").run().stdout, "porthole.apparmor");
        shell("apparmor_parser --replace /usr/share/doc/porthole/examples/porthole.apparmor").ok();
    }
    let doctor = as_user(&world, "doctor --json --config porthole.toml").run().json();
    for name in ["KVM", "memory limits", "CPU limits"] {
        let need = doctor.as_array().unwrap().iter().find(|need| need["name"] == name).unwrap();
        assert!(need["lack"].is_null(), "{need}");
    }
    world.up_with(as_user(&world, "up --config porthole.toml"));
    assert_limits_hold(&world.create("box", Driver::Process, LIMITS, ""));

    let web = world.web_server(Driver::Qemu, "");
    assert_eq!(web.show()["accelerator"]["name"], "kvm");
    web.act("hibernate");
    assert_eq!(web.preview("3000").get("/").ok(), "hello");
    world.end(rustix::process::Signal::TERM);
    assert_eq!(as_user(&world, "down --json").run().json()["stopped"], 2);
}

struct Swap;

impl Drop for Swap {
    fn drop(&mut self) {
        shell("swapoff /swap; rm /swap");
    }
}

#[test]
#[ignore = "./dev hosts runs it"]
fn hibernation_moves_a_process_sandboxs_memory_to_swap_and_a_visitor_gets_it_back() {
    let (world, _swap) = (Service::start(), Swap);
    shell("fallocate -l 512M /swap; chmod 600 /swap; mkswap /swap; swapon /swap").ok();
    let hold =
        "python3 -c 'import os, time; held = b\"x\" * (64 << 20); open(\"held\", \"w\"); time.sleep(9999)' &";
    let web = world.create("web", Driver::Process, "", &format!("{hold} {SERVE_HELLO}"));
    eventually("it holds its memory", || web.sh("test -e held").status == 0);
    assert!(counter(&web, "memory.stat", "anon ") > 64 << 20);

    web.act("hibernate");
    assert!(counter(&web, "memory.swap.current", "") > 64 << 20);
    assert!(counter(&web, "memory.stat", "anon ") < 8 << 20);
    assert_eq!(web.preview("3000").get("/").ok(), "hello");
}
