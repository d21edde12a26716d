//! Hibernation, clocks, and the host's memory and disk.

use jiff::Timestamp;
use rustix::process::Signal;

use super::*;

#[test]
fn a_hibernated_vm_has_no_process_and_wakes_with_its_memory_and_connections() {
    let mut world = World::start();
    let web = world.web_server(Driver::Qemu, "");
    let (id, Preview { origin, token, link, .. }) = (web.id(), web.preview("3000"));
    web.sh("printf memory >/tmp/note; mkdir -p www; ln -s /tmp/note www/note").ok();
    let mut talk = web.exec("cat").in_background();
    talk.type_line("before");
    talk.line_with("before");
    for before in ["resume", "pause"] {
        web.order(before);
        web.order("hibernate");
        assert!(porthole_vmm_agent::processes_of(&id.parse().unwrap()).is_err());
        talk.type_line(before);
        talk.line_with(before);
    }
    web.assert_is("running", 2);
    drop(talk);

    // As after a reboot, which takes the slot away.
    web.order("hibernate");
    world.end(Signal::TERM);
    world.cli("down").ok();
    assert_eq!(traces_of(&id), [""; 0]);
    world.up();
    world.sandbox("web").assert_is("hibernated", 2);
    assert_eq!(Preview { world: &world, origin, token, link }.get("/note").ok(), "memory");
}

#[test]
fn a_stop_keeps_what_a_hibernated_vm_had_yet_to_write() {
    let world = World::start();
    let vm = world.create("vm", Driver::Qemu, "", "");
    vm.sh("printf unsynced >note").ok();
    vm.order("hibernate");
    vm.order("stop");
    assert_eq!(vm.sh("cat note").ok(), "unsynced");
}

#[test]
fn a_vms_clock_is_right_after_each_kind_of_sleep() {
    let world = World::start();
    let vm = world.create("vm", Driver::Qemu, "", "");
    for order in ["pause", "hibernate"] {
        vm.order(order);
        world.let_a_timer_run_out();
        let before = Timestamp::now().as_second();
        let clock: i64 = vm.sh("date +%s").ok().trim().parse().unwrap();
        assert!((before - 1..=Timestamp::now().as_second()).contains(&clock), "{clock} against {before}");
    }
}

#[test]
fn a_process_sandbox_hibernates_where_there_is_swap_and_otherwise_says_that_it_cannot() {
    let world = World::start();
    let web = world.web_server(Driver::Process, "");
    if std::fs::read_to_string("/proc/swaps").unwrap().lines().count() > 1 {
        web.order("hibernate");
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
    let web = world.web_server(Driver::Qemu, "");
    let preview = web.preview("3000");
    world.cli("sandbox create neighbour --memory 100MiB").refused("it needs 100 MiB, and 44 MiB are free");
    web.order("hibernate");
    let neighbour = world.create("neighbour", Driver::Process, "--memory 100MiB", "");
    world.kill("host");

    let refused = preview.get("/");
    refused.assert_refused(503, "overloaded");
    assert_contains(&refused.body, "no memory");
    web.assert_is("hibernated", 0);
    neighbour.assert_is("running", 0);
    neighbour.order("stop");
    assert_eq!(preview.get("/").ok(), "hello");
}

#[test]
fn with_a_full_disk_hibernate_and_fork_refuse_and_the_sandbox_runs_on() {
    let (_disk, mut world);
    world = World::new();
    _disk = SmallDisk::under(&world, "250m");
    world.up();
    let web = world.web_server(Driver::Qemu, "");
    for order in ["sandbox hibernate web", "sandbox fork web child", "snapshot create web template"] {
        world.cli(order).refused("the host's disk is too full");
        web.assert_is("running", 0);
    }
    assert_eq!(web.preview("3000").get("/").ok(), "hello");
    assert_eq!(world.cli("sandbox list --json").json().as_array().unwrap().len(), 1);
    assert_eq!(world.cli("snapshot list --json").json(), serde_json::json!([]));
}
