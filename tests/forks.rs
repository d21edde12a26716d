//! Forks, snapshots, and a VM's resources and image.

use std::assert_matches;
use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use porthole_config::sandbox::Driver;

use crate::harness::*;

const POLICY: &str = "[[allow]]
hosts = ['*.example.test']
ports = [443, 2222]
[[inject]]
hosts = ['api.example.test']
plugin = 'api-key'
secrets = { key = 'example' }
env = 'API_KEY'";

fn disk_layers(sandbox: &Sandbox<'_>) -> HashSet<u64> {
    let files = fs::read_dir(sandbox.world.path(&format!("state/host/sandboxes/{}", sandbox.id())))
        .unwrap()
        .flatten();
    files
        .filter(|file| file.file_name().to_string_lossy().starts_with("disk."))
        .map(|file| file.metadata().unwrap().ino())
        .collect()
}

#[test]
fn forked_children_inherit_memory_and_disk_and_are_independent() {
    let world = World::start();
    world.set_secret("example", API_KEY);
    world.apply(POLICY);
    let parent = world.web_server(*VM, "--policy test --label team=blue");
    world.cli("port web 3000 --public --public-path /**").ok();
    parent.sh("printf disk >note; sync; printf memory >/tmp/note; printf $API_KEY >/tmp/placeholder").ok();
    let token = parent.preview("3000").token;
    world.cli("sandbox fork web one two --label kind=child").ok();
    let children = ["one", "two"].map(|name| world.sandbox(name));
    let shared_layers = disk_layers(&parent).intersection(&disk_layers(&children[0])).count();
    assert_eq!(shared_layers, if *VM == Driver::Qemu { 2 } else { 0 }, "the image, and the parent's writes");

    let all = [&parent, &children[0], &children[1]];
    let drawn = all.map(|sandbox| sandbox.sh("hostname >>note; sync; head -c 16 /dev/urandom | base64").ok());
    assert_eq!(HashSet::from(drawn).len(), 3);
    assert_eq!(parent.sh("cat note").ok(), "diskweb\n");
    let id = parent.id();
    parent.act("delete");
    for child in &children {
        let preview = child.preview("3000");
        assert_eq!(preview.get("/").ok(), "hello");
        preview.anonymous("/").send().assert_refused(401, "token_missing");
        assert_ne!(Preview { token: token.clone(), ..preview }.get("/").status, 200);
        assert_eq!(child.sh("cat /tmp/note").ok(), "memory");
        assert_eq!(
            child
                .curl("-H \"Authorization: Bearer $(cat /tmp/placeholder)\" https://api.example.test/key")
                .ok(),
            "accepted 200"
        );
        assert!(world.log(&child.name).iter().any(|entry| entry["path"] == "/key"));
        assert_eq!(child.show()["labels"], serde_json::json!({ "team": "blue", "kind": "child" }));
        child.act("hibernate");
        child.act("stop");
        assert_eq!(child.sh("cat note").ok(), format!("disk{}\n", child.name));
    }
    assert_eq!((kernel_resources_of(&id), kernel_resources_of(&format!("{id}-scribe"))), (vec![], vec![]));
    assert_eq!(fs::read_dir(world.path("state/host/snapshots")).unwrap().count(), 0);
}

#[test]
fn no_program_in_a_fork_runs_before_it_has_its_own_randomness_and_boot_id() {
    let world = World::start();
    let draw = "cd /proc/sys/kernel; cat random/boot_id >/tmp/first-boot
        until [ -e /tmp/enough ]; do read name <hostname; read id <random/uuid; echo $name $id; done >/tmp/draws";
    let parent = world.create("parent", *VM, "", draw);
    eventually("it draws", || parent.sh("test -s /tmp/draws").status == 0);
    // `one` and `two` are copies of a running VM. `three` and `four` are copies of a paused VM that is itself a fork.
    world.cli("sandbox fork parent one two").ok();
    parent.sh("touch /tmp/enough").ok();
    world.sandbox("one").act("pause");
    world.cli("snapshot create one template").ok();
    let finish = |name: &str| {
        let copy = world.sandbox(name);
        eventually("it draws under its own name", || {
            copy.sh(&format!("grep -q ^{name} /tmp/draws")).status == 0
        });
        copy.sh("touch /tmp/enough; cat /tmp/draws").ok()
    };
    let mut draws = Vec::from(["two", "one"].map(finish));
    for name in ["three", "four"] {
        world.cli(&format!("sandbox create {name} --snapshot template")).ok();
        draws.push(finish(name));
    }

    // A fork's hostname changes when its RNG is reseeded. A fork that ran before that would have more lines under the
    // old name.
    let under = |copy: usize, name: &str| {
        HashSet::<&str>::from_iter(
            draws[copy].lines().filter_map(|line| line.strip_prefix(name)).filter(|id| id.len() == 37),
        )
    };
    assert_eq!(under(0, "parent").len(), under(1, "parent").len());
    assert_eq!(under(2, "one").len(), under(3, "one").len());
    assert!(
        under(0, "two").is_disjoint(&under(1, "one")) && under(2, "three").is_disjoint(&under(3, "four"))
    );

    let boot_id = |name| world.sandbox(name).sh("cat /proc/sys/kernel/random/boot_id").ok();
    let ids = ["parent", "one", "two", "three", "four"].map(boot_id);
    assert_eq!(ids[0], parent.sh("cat /tmp/first-boot").ok());
    assert!(HashSet::from(ids.clone()).len() == 5 && ids.iter().all(|id| id.len() == 37), "{ids:?}");
    world.sandbox("four").sh("unshare -U -r -p -f -m --mount-proc true").ok();
}

#[test]
fn a_childs_inherited_connections_are_reset_and_its_addresses_keep_their_names() {
    let world = World::start();
    world.set_secret("example", API_KEY);
    world.apply(POLICY);
    let script = "curl -sS https://www.example.test/events -D /tmp/head; echo ended >/tmp/ended";
    let parent = world.create("parent", *VM, "--policy test", script);
    eventually("the stream is open", || parent.sh("grep event-stream /tmp/head").status == 0);
    let address = parent
        .sh("curl -sS -w '%{remote_ip}' -o /dev/null --http0.9 -m 1 http://other.example.test:2222")
        .stdout;
    world.cli("sandbox fork parent child").ok();

    let child = world.sandbox("child");
    eventually("the child's stream has ended", || child.sh("test -e /tmp/ended").status == 0);
    assert_eq!(parent.sh("test -e /tmp/ended").status, 1);
    child.sh(&format!("nc {address} 2222 -e sh -c 'head -n 1 >/tmp/banner'")).ok();
    world.wait_for_log_entry(serde_json::json!({ "sandbox": "child", "host": "other.example.test", "port": 2222, "verdict": "allowed" }));
}

#[test]
fn a_snapshot_is_a_template_that_outlives_its_sandbox_and_the_daemons() {
    let world = World::start();
    let web = world.web_server(*VM, "--memory 192MiB");
    web.sh("printf warm >/tmp/cache").ok();
    web.act("pause");
    world.cli("snapshot create web warm").ok();
    world.cli("snapshot create web warm").refused("there is already a snapshot named `warm`");
    web.assert_is("paused", 0);
    web.act("hibernate");
    web.act("delete");
    world.kill("control");
    world.kill("host");

    world.cli("sandbox create job --snapshot warm --memory 1GiB").refused("a snapshot determines");
    world.cli("sandbox create job --snapshot warm --env JOB=7").ok();
    world.cli("snapshot delete warm").ok();
    assert_eq!(world.sandbox("job").sh("cat /tmp/cache; printf $JOB").ok(), "warm7");
    world.cli("sandbox create late --snapshot warm").refused("there is no snapshot named `warm`");
    assert_eq!(fs::read_dir(world.path("state/host/snapshots")).unwrap().count(), 0);
}

#[test]
fn repeated_snapshots_keep_few_disk_layers_and_all_data() {
    let world = World::start();
    let vm = world.create("vm", *VM, "--memory 128MiB", "");
    for round in 0..10 {
        vm.sh(&format!("printf {round} >note{round}; sync")).ok();
        world.cli(&format!("snapshot create vm s{round}")).ok();
        assert!(disk_layers(&vm).len() <= 8);
    }
    world.cli("sandbox create early --snapshot s5").ok();
    for (sandbox, notes) in [(vm, "0123456789"), (world.sandbox("early"), "012345")] {
        sandbox.act("stop");
        assert_eq!(sandbox.sh("cat note*").ok(), notes);
    }
}

#[test]
fn a_fork_is_atomic_and_idempotent() {
    let world = World::with_edge("[host]\nmemory = '900MiB'");
    let vm = world.create("vm", *VM, "", "");
    world.create("plain", Driver::Process, "", "");
    world.cli("sandbox fork plain one").refused("has the process driver");
    world.cli("sandbox fork vm one plain").refused("there is already a sandbox named `plain`");
    world.cli("sandbox fork vm one two").refused("no memory");
    assert_eq!(fs::read_dir(world.path("state/host/sandboxes")).unwrap().count(), 2);

    let fork = || world.cli("sandbox fork vm one --json").json()["sandboxes"][0]["id"].clone();
    assert_eq!(fork(), fork());
    vm.act("stop");
    world.cli("sandbox fork vm two").refused("start it first");
}

#[test]
fn a_vm_has_the_cpus_memory_and_disk_that_it_is_given() {
    let world = World::start();
    let vm = world.create("vm", *VM, "--cpus 2 --memory 512MiB --disk 1GiB", "");
    let measure = || -> Vec<u32> {
        let figures =
            vm.sh("nproc; free -m | awk '/^Mem/ { print $2 }'; df -m / | awk 'NR == 2 { print $2 }'").ok();
        figures.lines().map(|figure| figure.parse().unwrap()).collect()
    };
    assert_matches!(measure()[..], [2, 440..=512, 940..=1024]);
    world.cli("snapshot create vm layered").ok();
    world.cli("sandbox set vm --disk 900MiB").refused("can only grow");
    vm.set("--cpus 1 --memory 256MiB --disk 2GiB");
    vm.act("hibernate");
    assert_eq!(measure()[0], 2);
    vm.act("stop");
    assert_matches!(measure()[..], [1, 200..=256, 1900..=2048]);
    world
        .cli(&format!("sandbox create small --driver {} --image {} --disk 100MiB", *VM, *IMAGE))
        .refused("smaller than the image's");
}

/// Follows the steps in docs/drivers.md.
#[test]
fn a_vm_boots_from_a_users_own_kernel_and_root_disk() {
    let world = World::start();
    let (folder, image) = (world.path("").display().to_string(), &*IMAGE);
    shell(&format!(
        "cd {folder}; mkdir -p mine tree/bin; ln -s {image}/kernel {image}/modules {image}/elf mine/
         debugfs -R 'dump -p /bin/busybox tree/bin/busybox' {image}/root.img; ln -s busybox tree/bin/sh
         echo my own >tree/motd; mkfs.ext4 -q -d tree mine/root.img 32M"
    ))
    .ok();
    world.cli(&format!("sandbox create vm --driver {} --image mine", *VM)).ok();
    assert_eq!(world.sandbox("vm").sh("busybox cat /motd").ok(), "my own\n");
}

#[test]
fn a_vm_responds_during_a_fork_and_the_child_loses_no_memory_write() {
    let world = World::start();
    let vm = world.web_server(*VM, "");
    let count = "for (pass = 0; ; pass++) {
        for (cell = 0; cell < 20000; cell++) if (cells[cell]++ != pass) exit
        print pass; fflush()
    }";
    vm.sh(&format!("setsid awk 'BEGIN {{ {count} }}' >/dev/shm/passes 2>&1 </dev/null &")).ok();
    let (preview, mut children) = (vm.preview("3000"), 0..);
    let is_being_copied = || vm.show()["state"] == "snapshotting";
    eventually("a request has begun and ended within one copy", || {
        let (name, mut was_answered) = (format!("child{}", children.next().unwrap()), false);
        let mut fork = world.porthole(&format!("sandbox fork web {name}")).in_background();
        while !fork.has_ended() {
            was_answered |= is_being_copied() && preview.get("/").ok() == "hello" && is_being_copied();
        }
        assert_eq!(fork.wait(), Some(0));
        let child = world.sandbox(&name);
        let passes =
            || child.sh("pidof awk >/dev/null && wc -l </dev/shm/passes").ok().trim().parse::<u32>().unwrap();
        let inherited = passes();
        eventually("the child has checked every cell", || passes() >= inherited + 2);
        child.act("delete");
        was_answered
    });
}
