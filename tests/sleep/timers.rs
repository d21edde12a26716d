//! Timers, and the switch for waking.

use jiff::Timestamp;
use rustix::process::Signal;

use super::*;

#[test]
fn an_idle_vm_pauses_hibernates_stops_and_is_deleted_on_schedule() {
    let world = World::start();
    let web = world.web_server(*VM, "");
    let (id, began) = (web.id(), Timestamp::now());
    web.set("--pause-after 1s --hibernate-after 2s --stop-after 10s --delete-after 20s");
    eventually("it is deleted", || world.cli("sandbox show web").status == 1);
    assert_eq!(
        web.events()[2..],
        ["paused", "hibernated", "stopped", "deleted"].map(|event| format!("{event} by idleness"))
    );
    for (event, seconds) in world.cli("events --json").ok().lines().skip(2).zip([1, 2, 10, 20]) {
        let time: Timestamp =
            serde_json::from_value(serde_json::from_str::<serde_json::Value>(event).unwrap()["time"].take())
                .unwrap();
        assert!(time.duration_since(began).as_secs() >= seconds, "{event}");
    }
    eventually("nothing is left", || kernel_resources_of(&id).is_empty());
}

#[test]
fn timers_and_leases_are_kept_across_a_restart() {
    let mut world = World::start();
    for name in ["idle", "leased"] {
        world.create(name, Driver::Process, "--pause-after 1h", "");
    }
    world.cli("sandbox lease leased job --ttl 2h").ok();
    let sleeps_at = |world: &World| {
        ["idle", "leased"].map(|name| {
            serde_json::from_value::<Timestamp>(world.sandbox(name).show()["sleeps_at"].take()).unwrap()
        })
    };
    let before = sleeps_at(&world);
    world.wait_for_timers();
    world.end(Signal::KILL);
    world.up();
    for (after, before) in sleeps_at(&world).into_iter().zip(before) {
        assert!(after.duration_since(before).abs().as_secs() < 1, "{before} has become {after}");
    }
}

#[test]
fn a_lifetime_ends_a_sandbox_in_any_state_but_quarantine() {
    let (world, began) = (World::start(), std::time::Instant::now());
    let [busy, stopped, held] =
        ["busy", "stopped", "held"].map(|name| world.create(name, Driver::Process, "", ""));
    world.cli("sandbox lease busy --ttl 1h").ok();
    stopped.act("stop");
    held.act("quarantine");
    [&busy, &stopped, &held].iter().for_each(|sandbox| {
        sandbox.set(&format!("--lifetime {}s --pause-after 1s", began.elapsed().as_secs() + 5))
    });
    (0..2).for_each(|_| world.wait_for_timers());
    world.cli("sandbox set held --lifetime 1s").refused("already over");
    held.assert_is("running", 0);
    held.act("release");
    eventually("all are deleted", || world.cli("sandbox list --json").json() == serde_json::json!([]));
    assert_eq!(busy.events().last().unwrap(), "deleted by lifetime");
}

#[test]
fn a_sandbox_sleeps_and_wakes_while_control_is_down_and_its_events_arrive_later() {
    let world = World::start();
    let web = world.web_server(Driver::Process, "");
    let (preview, control) = (web.preview("3000"), world.pid_of("control"));
    let freeze = format!(
        "{}/cgroup.freeze",
        kernel_resources_of(&web.id()).iter().find(|trace| !trace.contains("/slots/")).unwrap()
    );
    web.set("--pause-after 2s");
    signal(control, Signal::STOP);
    eventually("it is frozen", || std::fs::read_to_string(&freeze).unwrap() == "1\n");
    assert_eq!(preview.get("/").ok(), "hello");
    signal(control, Signal::CONT);
    eventually("control has the events", || {
        web.events().get(2..4).is_some_and(|events| events == ["paused by idleness", "running by traffic"])
    });
}

#[test]
fn with_waking_disabled_only_a_command_wakes_the_sandbox() {
    let world = World::start();
    let web = world.web_server(Driver::Process, "--no-wake");
    let preview = web.preview("3000");
    for (action, state) in [("pause", "paused"), ("stop", "stopped")] {
        assert_eq!(preview.get("/").ok(), "hello");
        web.act(action);
        preview.get("/").assert_refused(503, "wake_disabled");
        web.sh("true").refused("waking is switched off");
        web.assert_is(state, 0);
        web.act("resume");
    }
    web.act("stop");
    web.set("--wake");
    assert_eq!(preview.get("/").ok(), "hello");
}

#[test]
fn a_wake_waits_for_the_port() {
    let world = World::start();
    let web = world.create(
        "web",
        Driver::Process,
        "",
        "mkfifo go; echo hello >index.html; cat go; exec busybox httpd -f -p 3000",
    );
    world.wait_for_timers();
    world.wait_for_timers();
    web.act("pause");
    let visitor = web.preview("3000").request("/").0.in_background();
    web.wait_for_state("running");
    web.sh("echo >go").ok();
    visitor.line_with("hello");
}
