//! Hibernation, clocks, and the host's memory and disk.

use jiff::Timestamp;
use rustix::process::Signal;

use super::*;

#[test]
fn a_hibernated_vm_has_no_process_and_wakes_with_its_memory_and_connections() {
    let mut world = World::start();
    let web = world.web_server(*VM, "");
    let (id, Preview { origin, token, link, .. }) = (web.id(), web.preview("3000"));
    web.sh("printf memory >/tmp/note; mkdir -p www; ln -s /tmp/note www/note").ok();
    let mut talk = web.exec("cat").in_background();
    talk.type_line("before");
    talk.line_with("before");
    for before in ["resume", "pause"] {
        web.act(before);
        web.act("hibernate");
        assert!(porthole_vmm_agent::processes_of(&id.parse().unwrap()).is_err());
        talk.type_line(before);
        talk.line_with(before);
    }
    web.assert_is("running", 2);
    drop(talk);

    // Imitate a reboot of the host, which destroys the sandbox's slot.
    web.act("hibernate");
    world.end(Signal::TERM);
    world.cli("down").ok();
    assert_eq!(kernel_resources_of(&id), [""; 0]);
    world.up();
    world.sandbox("web").assert_is("hibernated", 2);
    assert_eq!(Preview { world: &world, origin, token, link }.get("/note").ok(), "memory");
}

#[test]
fn stopping_a_hibernated_vm_keeps_its_unsynced_writes() {
    let world = World::start();
    let vm = world.create("vm", *VM, "", "");
    vm.sh("printf unsynced >note").ok();
    vm.act("hibernate");
    vm.act("stop");
    assert_eq!(vm.sh("cat note").ok(), "unsynced");
}

#[test]
fn a_vms_clock_is_right_after_each_kind_of_sleep() {
    let world = World::start();
    let vm = world.create("vm", *VM, "", "");
    for action in ["pause", "hibernate"] {
        vm.act(action);
        world.wait_for_timers();
        let before = Timestamp::now().as_second();
        let clock: i64 = vm.sh("date +%s").ok().trim().parse().unwrap();
        assert!((before - 1..=Timestamp::now().as_second()).contains(&clock), "{clock} against {before}");
    }
}

#[test]
fn a_process_sandbox_hibernates_with_swap_and_is_refused_without() {
    let world = World::start();
    let web = world.web_server(Driver::Process, "");
    if std::fs::read_to_string("/proc/swaps").unwrap().lines().count() > 1 {
        web.act("hibernate");
    } else {
        world.cli("sandbox hibernate web").refused("cannot hibernate here");
        web.assert_is("running", 0);
        web.set("--hibernate-after 1s");
        eventually("it is paused instead", || {
            web.show()["state"] == "paused" && web.show()["failure"].is_string()
        });
    }
    assert_eq!(web.preview("3000").get("/").ok(), "hello");
}

#[test]
fn a_wake_for_which_there_is_no_memory_is_refused_and_harms_no_neighbour() {
    let world = World::with_edge("[host]\nmemory = '300MiB'");
    let web = world.web_server(*VM, "");
    let preview = web.preview("3000");
    world.cli("sandbox create neighbour --memory 100MiB").refused("it needs 100 MiB, and 44 MiB are free");
    web.act("hibernate");
    let neighbour = world.create("neighbour", Driver::Process, "--memory 100MiB", "");
    world.kill("host");

    let refused = preview.get("/");
    refused.assert_refused(503, "overloaded");
    assert_contains(&refused.body, "no memory");
    web.assert_is("hibernated", 0);
    neighbour.assert_is("running", 0);
    neighbour.act("stop");
    assert_eq!(preview.get("/").ok(), "hello");
}

#[test]
fn with_a_full_disk_hibernate_and_fork_are_refused_and_the_sandbox_keeps_running() {
    let (_disk, mut world);
    world = World::new();
    _disk = SmallDisk::under(&world, "250m");
    world.up();
    let web = world.web_server(*VM, "");
    for action in ["sandbox hibernate web", "sandbox fork web child", "snapshot create web template"] {
        world.cli(action).refused("the host's disk is too full");
        web.assert_is("running", 0);
    }
    assert_eq!(web.preview("3000").get("/").ok(), "hello");
    assert_eq!(world.cli("sandbox list --json").json().as_array().unwrap().len(), 1);
    assert_eq!(world.cli("snapshot list --json").json(), serde_json::json!([]));
}
