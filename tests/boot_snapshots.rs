//! New VMs start from a snapshot of their image's first boot.

use std::collections::HashSet;

use porthole_config::sandbox::Driver;

use crate::harness::*;

/// The kernel's own record of when it started the helper, to the microsecond. Only copies of one boot agree on it.
const BOOT: &str = "busybox dmesg | busybox grep 'Run /init'";

fn boot_of(vm: &Sandbox<'_>) -> String {
    vm.sh(BOOT).ok()
}

fn snapshots(world: &World) -> usize {
    world.sh("ls state/host/boot-snapshots || true").lines().count()
}

#[test]
fn vms_that_share_a_boot_share_no_identity_data_or_policy() {
    // The host has memory for three VMs and no more.
    let world = World::with_edge("[host]\nmemory = '768MiB'");
    world.apply("[[allow]]\nhosts = ['api.example.test']");
    let command = "echo $(hostname) $SECRET $(head -c 16 /dev/urandom | base64) >>started; sync";
    let vms = [("one", "--policy test"), ("two", ""), ("three", "--policy test")]
        .map(|(name, flags)| world.create(name, *VM, &format!("{flags} --env SECRET=of-{name}"), command));
    let distinct = |script: &str| HashSet::from(vms.each_ref().map(|vm| vm.sh(script).ok())).len();
    assert_eq!(distinct(BOOT), if *VM == Driver::CloudHypervisor { 3 } else { 1 });
    assert_eq!(distinct("cat /proc/sys/kernel/random/boot_id"), 3);
    for vm in &vms {
        eventually("its command has run", || vm.sh("test -s started").status == 0);
        let (started, name) = (vm.sh("cat started").ok(), &vm.name);
        assert!(
            started.starts_with(&format!("{name} of-{name} ")) && started.lines().count() == 1,
            "{started}"
        );
        assert_eq!(vm.sh("grep -c . /etc/hosts").ok(), "3\n");
        let before = jiff::Timestamp::now().as_second();
        let clock: i64 = vm.sh("date +%s").ok().trim().parse().unwrap();
        assert!((before - 1..=jiff::Timestamp::now().as_second()).contains(&clock), "{clock} at {before}");
        assert_eq!(vm.curl("https://api.example.test/").status == 0, name != "two");
    }
    assert_eq!(distinct("cut -d ' ' -f 3 started"), 3);
    assert_eq!(world.sh("grep -rlaE 'of-(one|two|three)' state/host/boot-snapshots || true"), "");

    // Not even the first VM's VMM could write to the disk that the others share.
    for pid in vms.iter().filter(|_| *VM == Driver::Qemu).flat_map(Sandbox::processes) {
        assert_eq!(world.sh(&format!("find /proc/{pid}/fd -lname '*/disk.0' -printf %M")), "lr-x------");
        // Under a private mapping, each page that the VM writes would take memory twice.
        assert_eq!(world.sh(&format!("grep memfd:snapshot /proc/{pid}/maps | cut -d ' ' -f 2")), "rw-s\n");
    }

    // A VM outlives the snapshot, and the VM that it was taken of.
    let shared = boot_of(&vms[1]);
    vms[0].act("delete");
    world.kill("host");
    assert_eq!(snapshots(&world), 0);
    vms[1].act("hibernate");
    assert_eq!(boot_of(&vms[1]), shared);
    vms[1].act("stop");
    assert_ne!(boot_of(&vms[1]), shared);
    eventually("its command has run again", || vms[1].sh("grep -c ^two started").ok() == "2\n");
}

#[test]
fn a_boot_snapshot_serves_one_tenant_and_goes_with_its_image() {
    let world = World::for_images("");
    world.make_busybox_image();
    let run =
        |tenant: &str, arguments: &str| world.porthole(arguments).env("PORTHOLE_TENANT", tenant).run().ok();
    let boot = |tenant: &str, name: &str| {
        run(tenant, &format!("sandbox create {name} --driver qemu --image base"));
        world.porthole(&format!("exec {name} -- sh -c")).arg(BOOT).env("PORTHOLE_TENANT", tenant).run().ok()
    };
    for tenant in ["acme", "rival"] {
        world.cli(&format!("key create {tenant} --role admin --tenant {tenant}")).ok();
        run(tenant, "image add base oci:layout:busybox");
    }
    let first = boot("acme", "one");
    assert_ne!(boot("rival", "one"), first);
    assert_eq!((boot("acme", "two"), snapshots(&world)), (first, 2));

    for command in ["sandbox delete one", "sandbox delete two", "image delete base"] {
        run("acme", command);
    }
    eventually("only the rival's snapshot is left", || snapshots(&world) == 1);
}

#[test]
fn a_vm_boots_if_its_image_has_changed_or_the_snapshot_is_damaged() {
    let world = World::start();
    world.sh(&format!(
        "mkdir -p mine tree/bin; ln -s {0}/kernel {0}/modules mine/
         debugfs -R 'dump -p /bin/busybox tree/bin/busybox' {0}/root.img; ln -s busybox tree/bin/sh",
        *IMAGE
    ));
    // The file keeps its inode, its size and its time of modification.
    let pack = |motd: &str| {
        world.sh(&format!(
            "printf {motd} >tree/motd; mkfs.ext4 -qF -d tree mine/root.img 32M; touch -d @1 mine/root.img"
        ))
    };
    let create = |name: &str| {
        world.cli(&format!("sandbox create {name} --driver qemu --image mine")).ok();
        let vm = world.sandbox(name);
        (vm.sh("busybox cat /motd").ok(), boot_of(&vm))
    };
    pack("old");
    assert_eq!(create("one").0, "old");
    pack("new");
    let (motd, boot) = create("two");
    assert_eq!(motd, "new");
    eventually("the old image's snapshot is deleted", || snapshots(&world) == 1);

    world.sh("truncate -s 100 state/host/boot-snapshots/*/devices");
    let (motd, other_boot) = create("three");
    assert!(motd == "new" && other_boot != boot);
    eventually("the damaged snapshot is deleted", || snapshots(&world) == 0);
}
