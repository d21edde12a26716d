//! Sandboxes that run from an OCI image.

use super::*;

on_both_drivers!(an_image_runs_as_it_is_configured_and_each_sandbox_has_its_own_changes);

fn an_image_runs_as_it_is_configured_and_each_sandbox_has_its_own_changes(driver: Driver) {
    let world = World::for_images("");
    world.make_busybox_image();
    let entry = r#"printf '#!/bin/sh\necho "$(id) $PWD $HOME $A $B $*" >/dev/stdout' >bin/entry; chmod 755 bin/entry; rm bin/vi"#;
    let config = "--config.entrypoint entry --config.cmd default --config.user app --config.workingdir /srv/new \
                  --config.env A=image --config.env B=image --config.env odd.name=kept";
    world.derive_image("app", entry, config);
    world.cli("image add app oci:layout:app").ok();
    let output = |name: &str| {
        let output = || world.cli(&format!("sandbox output {name}")).ok();
        eventually("the command has ended", || output().contains("ended with"));
        output().lines().next().unwrap().to_owned()
    };

    let one = create(&world, "one", driver, "app", "--env B=own");
    assert_eq!(
        output("one"),
        "uid=1000(app) gid=100(users) groups=200(extra) /srv/new /home/app image own default"
    );
    assert_contains(&world.cli("exec one -- env").ok(), "odd.name=kept");
    one.sh("touch here /tmp/file /var/run/app/pid && ! touch /etc/denied && test ! -e /bin/vi").ok();
    world.cli("cp porthole.toml one:").ok();
    assert_eq!(one.sh("stat -c %U /srv/new/porthole.toml").ok(), "app\n");
    let as_root = |script: &str| world.porthole("exec one --user root -- sh -ec").arg(script).run();
    as_root("echo changed >/bin/entry; rm /bin/ls; mv /home /people; chown 33:33 /etc/group").ok();

    let two = create(&world, "two", driver, "app", "--user 0 --cwd / -- own words");
    assert_eq!(output("two"), "uid=0(root) gid=0(root) / /root image image own words");
    two.sh("ls /home/app").ok();

    // The sandboxes keep their image after its name is gone.
    world.cli("image delete app").ok();
    one.act("stop");
    assert_eq!(
        as_root("cat /bin/entry; stat -c %u /etc/group /people/app; test ! -e /bin/ls").ok(),
        "changed\n33\n1000\n"
    );
    world.cli("sandbox rm one two").ok();
    eventually("the image has been collected", || world.cached_images() == [0, 0]);
}

#[test]
fn root_in_a_process_sandbox_is_not_the_hosts_root() {
    let world = World::for_images("");
    world.make_busybox_image();
    let sandbox =
        create(&world, "box", Driver::Process, "oci:layout:busybox", "--disk 64MiB -- httpd -f -p 80");
    for pid in sandbox.processes().into_iter().filter(|pid| process_status(*pid, "Name").unwrap() != "bwrap")
    {
        assert!(process_status(pid, "Uid").unwrap().parse::<u32>().unwrap() > 65_535);
    }
    assert_eq!(sandbox.preview("80").get("/").status, 404);
    for forbidden in [
        "mount -t tmpfs none /tmp",
        "mknod /disk b 7 0",
        "ip link set lo down",
        "hostname other",
        "echo 1 >/proc/sys/vm/drop_caches",
        "cat /proc/1/environ",
        "dd if=/dev/zero of=/large bs=1M count=100",
    ] {
        assert_ne!(sandbox.sh(forbidden).status, 0, "{forbidden}");
    }
}

#[test]
fn links_in_an_image_lead_no_mount_point_out_of_it() {
    let world = World::for_images("");
    world.make_busybox_image();
    let outside = world.path("outside").display().to_string();
    world.sh("mkdir outside shared; echo seen >shared/file");
    let links = format!(
        "rm -r run; for link in run proc dev out; do ln -s /oldroot{outside} $link; done; ln -s /home in; ln -s /proc own"
    );
    world.derive_image("links", &links, "");

    let sandbox = create(&world, "box", Driver::Process, "oci:layout:links", "--mount shared:/in/shared");
    assert_eq!(sandbox.sh("cat /home/shared/file").ok(), "seen\n");
    let with_mount =
        |target| world.cli(&format!("sandbox create other --image oci:layout:links --mount shared:{target}"));
    with_mount("/out/shared").refused("cannot mount at \"/out/shared\"");
    with_mount("/own/shared").refused("overlap \"/proc\"");
    assert_eq!(world.sh("ls -A outside"), "");
    world
        .cli("sandbox create other --image oci:layout:busybox --user nobody")
        .refused("no user named \"nobody\"");
}

#[test]
fn a_vm_shares_its_image_with_the_cache_and_with_its_forks_through_a_hibernation() {
    let world = World::for_images("");
    world.make_busybox_image();
    let vm = create(&world, "vm", *VM, "oci:layout:busybox", "");
    vm.sh("echo kept >/note").ok();
    world.cli("sandbox fork vm child").ok();
    assert_eq!(
        world
            .sh("stat -c %h state/host/images/default/unpacked/*/disk.img")
            .trim()
            .parse::<u32>()
            .unwrap()
            .min(3),
        3
    );
    let used_mib = world.sh(&format!("du -cm state/host/sandboxes/{}/disk.* | tail -1 | cut -f1", vm.id()));
    assert!(used_mib.trim().parse::<u32>().unwrap() < 32, "{used_mib}");

    let child = world.sandbox("child");
    child.act("hibernate");
    assert_eq!(
        child.sh("echo 3 >/proc/sys/vm/drop_caches; cat /note; grep -c app /etc/passwd").ok(),
        "kept\n1\n"
    );
}
