//! Creating, pausing, stopping and deleting.

use std::fs;

use porthole_config::sandbox::Driver;
use rustix::process::Signal;

use crate::harness::*;

on_both_drivers!(
    disk_url_and_token_survive_a_stop_and_nothing_survives_deletion,
    a_sandbox_outlives_the_daemons_and_reaches_nothing_without_them,
    a_sandbox_that_dies_is_shown_as_failed_and_started_by_a_visitor,
    a_sandbox_that_does_not_start_leaves_nothing,
);

fn disk_url_and_token_survive_a_stop_and_nothing_survives_deletion(driver: Driver) {
    let world = World::start();
    let web = world.web_server(driver, "");
    let (id, preview) = (web.id(), web.preview("3000"));
    assert_eq!(preview.get("/").ok(), "hello");
    web.sh("printf kept >www/note").ok();
    assert_eq!(kernel_resources_of(&id).len(), 2);

    web.act("pause");
    web.act("stop");
    assert_eq!(kernel_resources_of(&id), [""; 0]);
    world.cli("sandbox pause web").refused("a stopped sandbox cannot be paused");
    assert_eq!(preview.get("/note").ok(), "kept");
    web.assert_is("running", 1);

    web.act("pause");
    web.act("delete");
    assert_eq!(kernel_resources_of(&id), [""; 0]);
    assert_eq!(fs::read_dir(world.path("state/host/sandboxes")).unwrap().count(), 0);
    preview.get("/").assert_refused(404, "sandbox_not_found");
    preview.anonymous("/").send().assert_refused(401, "token_missing");
}

fn a_sandbox_outlives_the_daemons_and_reaches_nothing_without_them(driver: Driver) {
    let mut world = World::start();
    world.apply("[[allow]]\nhosts = ['www.example.test']");
    let web = world.web_server(driver, "--policy test");
    let (processes, Preview { origin, token, link, .. }) = (web.processes(), web.preview("3000"));
    let slot = world.path(&format!("state/host/slots/{}", web.id()));
    web.act("pause");

    assert_eq!(world.end(Signal::TERM), Some(0));
    let links = shell(&format!("nsenter --net={} sh -c 'ip -brief link; ip route'", slot.display())).ok();
    assert_contains(&links, "local default dev lo");
    assert_eq!(
        links.lines().map(|line| line.split([' ', '@']).next().unwrap()).collect::<Vec<_>>(),
        ["lo", "guest0", "local", "192.0.0.2"]
    );
    world.up();

    let web = world.sandbox("web");
    web.assert_is("paused", 0);
    assert_eq!(Preview { world: &world, origin, token, link }.get("/").ok(), "hello");
    assert!(web.processes().contains(&processes[0]));
    assert_eq!(web.curl("http://www.example.test/respond").ok(), "as asked 200");
}

fn a_sandbox_that_dies_is_shown_as_failed_and_started_by_a_visitor(driver: Driver) {
    let world = World::start();
    let web = world.web_server(driver, "");
    // The process to kill is the VMM, or the guest's init.
    let is_first = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/comm"))
            .is_ok_and(|name| driver.runs_vm() || name.trim() == "helper")
    };
    signal(web.processes().into_iter().find(is_first).unwrap(), Signal::KILL);

    eventually("it has failed", || web.show()["state"] == "failed");
    assert_contains(web.show()["failure"].as_str().unwrap(), "ended by itself");
    assert_eq!(kernel_resources_of(&web.id()), [""; 0]);
    assert_eq!(web.preview("3000").get("/").ok(), "hello");
}

fn a_sandbox_that_does_not_start_leaves_nothing(driver: Driver) {
    let world = World::start();
    let image = if driver.runs_vm() { format!("--image {}", *IMAGE) } else { String::new() };
    world
        .cli(&format!("sandbox create web --driver {driver} {image} -- no-such-program"))
        .refused("cannot run \"no-such-program\"");
    assert_eq!(world.cli("sandbox list --json").json(), serde_json::json!([]));
    assert_eq!(fs::read_dir(world.path("state/host/sandboxes")).unwrap().count(), 0);
    assert!(!fs::read_to_string("/proc/self/mounts").unwrap().contains(world.path("").to_str().unwrap()));
}

#[test]
fn a_vm_that_reboots_runs_again_one_that_powers_off_is_stopped_and_one_that_panics_has_failed() {
    let world = World::start();
    let web = world.web_server(*VM, "");
    // The console must still be read after a restart of the host, and however much the guest has printed.
    world.kill("host");
    web.sh("yes noise | head -c 100000 >/dev/console").ok();
    let end_by = |command: &str, event: &str| {
        let before = web.events().len();
        web.sh(command);
        eventually(&format!("{command} leads to {event}"), || web.events()[before..].contains(&event.into()));
        web.show()["failure"].as_str().map(String::from)
    };

    // Without -f, `reboot` and `poweroff` only signal process 1, which must flush the disk.
    web.preview("3000").get("/").ok();
    assert_eq!(end_by("printf kept >www/note; reboot", "running by crash"), None);
    web.assert_is("running", 0);
    assert_eq!(web.preview("3000").get("/note").ok(), "kept");
    // A program that only prints the kernel's message loses no write.
    end_by(
        "printf also >www/other; echo '[ 1.0] reboot: Restarting system' >/dev/console",
        "running by crash",
    );
    assert_eq!(web.preview("3000").get("/other").ok(), "also");
    assert_eq!(end_by("poweroff", "stopped by crash"), None);
    assert_eq!(kernel_resources_of(&web.id()), [""; 0]);

    web.act("start");
    web.act("hibernate");
    let failure = end_by("echo c >/proc/sysrq-trigger", "failed by crash");
    assert_eq!(failure.as_deref(), Some("the guest's kernel panicked: sysrq triggered crash"));
    assert_eq!(kernel_resources_of(&web.id()), [""; 0]);
    assert_eq!(web.preview("3000").get("/note").ok(), "kept");
}

#[test]
fn the_accelerator_is_shown_and_emulation_comes_with_its_reason() {
    let world = World::start();
    let created = world.cli(&format!("sandbox create vm --driver qemu --image {}", *IMAGE));
    let vm = world.sandbox("vm");
    let accelerator = vm.show()["accelerator"].clone();
    let is_kvm =
        vm.sh("grep -q kvm-clock /sys/devices/system/clocksource/*/available_clocksource").status == 0;
    assert_eq!(accelerator["name"], if is_kvm { "kvm" } else { "emulation" });
    assert_eq!(created.stderr.contains("warning: vm runs under emulation, because"), !is_kvm);

    let shown = accelerator["reason"].as_str().unwrap_or("KVM");
    for command in ["status", "sandbox show vm", "doctor --config porthole.toml"] {
        assert_contains(&world.cli(command).stdout, shown);
    }
}

#[test]
fn a_pause_really_stops_the_guest() {
    let world = World::start();
    let web = world.web_server(Driver::Process, "");
    let events = format!(
        "{}/cgroup.events",
        kernel_resources_of(&web.id()).iter().find(|trace| !trace.contains("/slots/")).unwrap()
    );
    for (verb, frozen) in [("pause", "frozen 1"), ("pause", "frozen 1"), ("resume", "frozen 0")] {
        web.act(verb);
        assert_contains(&fs::read_to_string(&events).unwrap(), frozen);
    }
    web.assert_is("running", 0);
}

#[test]
fn a_hundred_posts_to_a_paused_sandbox_cause_one_wake() {
    let world = World::start();
    let app = world.app("app");
    let preview = app.preview("3000");
    preview.get("/").ok();
    app.act("pause");

    let posts: Vec<_> = (1..=100)
        .map(|length| preview.request("/").data(&"x".repeat(length)).flags("-w \\n").0.in_background())
        .collect();
    for (length, post) in (1..).zip(posts) {
        assert_contains(&post.line_with("sha256"), &format!("\"length\": {length},"));
    }
    app.assert_is("running", 1);
}

#[test]
fn no_request_is_lost_among_pauses() {
    let world = World::start();
    let app = world.app("app");
    let mut visitor = app
        .preview("3000")
        .request("/respond?n=[1-300]")
        .flags("--no-globoff --fail-early --fail")
        .0
        .in_background();
    let mut pauses = 0;
    eventually("the visitor has finished", || {
        app.act("pause");
        pauses += 1;
        visitor.has_ended()
    });
    assert_eq!(visitor.wait(), Some(0), "after {pauses} pauses");
    assert_eq!(app.requests().len(), 300);
}

#[test]
fn a_new_sandbox_with_an_old_name_has_nothing_of_the_old_one() {
    let world = World::start();
    let old = world.web_server(Driver::Process, "");
    let old_preview = old.preview("3000");
    world.cli("sandbox create web").refused("there is already a sandbox named `web`");
    old.sh("touch note").ok();
    old.act("delete");

    let new = world.web_server(Driver::Process, "");
    let new_preview = new.preview("3000");
    assert_ne!(new_preview.origin, old_preview.origin);
    Preview { token: old_preview.token, ..new_preview }.get("/").assert_refused(404, "sandbox_not_found");
    assert_eq!(new.sh("test -e note").status, 1);
}

#[test]
fn a_failed_wake_gets_503_and_only_the_operator_sees_the_cause() {
    let world = World::start();
    fs::create_dir(world.path("shared")).unwrap();
    let web = world.web_server(Driver::Process, "--mount shared:/shared");
    web.act("stop");
    fs::remove_dir(world.path("shared")).unwrap();

    let reply = web.preview("3000").get("/");
    reply.assert_refused(503, "wake_failed");
    assert!(!reply.body.contains("shared"), "a visitor is not told the host's paths");
    assert_contains(web.show()["failure"].as_str().unwrap(), "cannot mount");
}

#[test]
fn a_request_that_a_stop_ends_does_not_start_the_sandbox_again() {
    let world = World::start();
    let app = world.app("app");
    let preview = app.preview("3000");
    preview.get("/").ok();
    let waiting = preview.request("/never").0.in_background();
    eventually("the request has arrived", || app.requests().len() == 2);

    app.act("stop");
    waiting.line_with("upstream_failed");
    app.assert_is("stopped", 0);
}

#[test]
fn a_stop_followed_at_once_by_a_wake_is_still_recorded_as_an_event() {
    let world = World::start();
    let sandbox = world.create("box", Driver::Process, "", "trap '' TERM; touch ready; sleep 1000");
    eventually("it ignores SIGTERM", || sandbox.sh("test -e ready").status == 0);
    let mut stop = world.porthole("sandbox stop box").in_background();
    eventually("the stop has begun", || sandbox.show()["state"] != "running");
    sandbox.sh("true").ok();
    assert_eq!(stop.wait(), Some(0));
    assert_eq!(sandbox.events()[1..], ["running by order", "stopped by order", "running by traffic"]);
}
