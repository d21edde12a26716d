//! `porthole run`, images and mounts where there are systemd and KVM.

use std::process::Command;

use super::*;

#[test]
#[ignore = "./dev hosts runs it"]
fn an_ordinary_user_gets_a_vm_from_one_command() {
    require_emulated_host();
    let _machine = World::new();
    log_in_tester();
    if shell("sysctl -n kernel.apparmor_restrict_unprivileged_userns").stdout == "1\n" {
        shell("apparmor_parser --replace /usr/share/doc/porthole/examples/porthole.apparmor").ok();
    }
    shell("rm -rf ~tester/project").ok();
    let as_user = |script: &str| {
        let mut command = Command::new("setpriv");
        command.args("--reuid tester --regid tester --init-groups --reset-env sh -ec".split(' '));
        command
            .arg(format!("export XDG_RUNTIME_DIR=/run/user/2000; mkdir -p ~/project; cd ~/project; {script}"))
            .run()
    };
    let work = "git commit -q --allow-empty -m inside; touch .envrc || echo refused; ls /dev/vda";
    let in_vm = as_user(&format!("git init -q; porthole run --memory 512M sh -c '{work}'"));
    assert!(!in_vm.stderr.contains("cannot use a VM") && !in_vm.stderr.contains("emulation"), "{in_vm:?}");
    assert_eq!(in_vm.ok(), "refused\n/dev/vda\n");
    assert_eq!(as_user(&format!("porthole run --driver process sh -c '{work}'")).stdout, "refused\n");
    assert_eq!(as_user("git log --format=%s; find . ! -user tester").ok(), "inside\ninside\n");
}

#[test]
#[ignore = "./dev hosts runs it"]
fn the_service_may_unpack_an_image_and_make_idmapped_mounts() {
    let world = Service::start();
    world.make_busybox_image();
    world.derive_image("app", "touch marked; chgrp 200 marked; chmod 2755 marked", "--config.user app");
    world.sh("mkdir -m 700 work; chown 4321 work");
    world.cli("sandbox create box --image oci:layout:app --mount work:/work").ok();
    let script = "touch /work/file; chmod 4755 /work/file; stat -c %a /marked /work/file; grep -c ' /work .*idmapped' /proc/mounts";
    assert_eq!(world.sandbox("box").sh(script).ok(), "2755\n755\n1\n");
    assert_eq!(world.sh("stat -c %u work/file"), "4321\n");
}
