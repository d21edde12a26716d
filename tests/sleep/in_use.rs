//! What keeps a sandbox awake, and what does not.

use serde_json::json;

use super::*;

#[test]
fn a_download_outlasts_the_idle_time() {
    let world = World::start();
    let app = world.app("app");
    let download = app.preview("3000").request("/events").flags("-N -D -").0.in_background();
    download.line_with("text/event-stream");
    app.assert_kept_awake_by("request");
    drop(download);
    app.becomes("paused");
    assert_eq!(app.show()["awake_because"], json!([]));
}

on_both_drivers!(an_agent_is_not_paused_while_it_computes);

fn an_agent_is_not_paused_while_it_computes(driver: Driver) {
    let world = World::start();
    let agent = world.create("agent", driver, "", "while [ ! -e done ]; do :; done");
    agent.assert_kept_awake_by("cpu");
    agent.sh("touch done").ok();
    agent.becomes("paused");
}

#[test]
fn an_agent_is_not_paused_while_it_calls_out_whether_or_not_the_call_is_read() {
    let world = World::start();
    world.apply(ALLOW);
    for scheme in ["http", "https"] {
        let agent = world.create(
            scheme,
            Driver::Process,
            "--policy test",
            &format!("curl -sS {scheme}://www.example.test/slow"),
        );
        agent.assert_kept_awake_by("waiting");
        release_upstream();
        agent.becomes("paused");
        assert_contains(&world.cli(&format!("sandbox output {scheme}")).ok(), "at last");
    }
}

#[test]
fn a_program_that_is_run_keeps_it_awake() {
    let world = World::start();
    let agent = world.create("agent", Driver::Process, "", "");
    let running = agent.exec("cat").in_background();
    agent.assert_kept_awake_by("exec");
    drop(running);
    agent.becomes("paused");
}

#[test]
fn a_lease_holds_until_it_is_given_up_or_expires() {
    let world = World::start();
    let agent = world.create("agent", Driver::Process, "", "");
    assert_contains(&agent.curl("-X PUT http://porthole.internal/leases/job?ttl=1h").ok(), "expires_at");
    assert_contains(&agent.curl("-X PUT http://porthole.internal/leases/job?ttl=never").ok(), "at most 1d");
    agent.assert_kept_awake_by("lease");
    agent.curl("-X DELETE http://porthole.internal/leases/job").ok();
    agent.becomes("paused");

    world.cli("sandbox lease agent job --ttl 1h").ok();
    agent.curl("-X DELETE http://porthole.internal/leases/job").ok();
    agent.assert_kept_awake_by("lease");
    world.cli("sandbox lease agent job --ttl 1s").ok();
    agent.becomes("paused");
}

#[test]
fn a_health_check_neither_keeps_awake_nor_wakes() {
    let world = World::start();
    let app = world.app("app");
    let preview = app.preview("3000");
    let check = || preview.request("/").header("X-Porthole-Health-Check: 1").send();
    assert_eq!(seen_header(&check().json(), "x-porthole-health-check"), [""; 0]);
    app.set("--pause-after 1s --busy-cpu 0");
    eventually("it has fallen asleep", || check().status != 200);
    app.becomes("paused");
    check().assert_refused(503, "asleep");
    app.assert_is("paused", 0);
}

#[test]
fn a_sandbox_may_sleep_until_its_answer_comes() {
    let world = World::start();
    world.apply(ALLOW);
    for (driver, scheme, state) in
        [(Driver::Process, "http", "paused"), (Driver::Qemu, "https", "hibernated")]
    {
        let agent = world.create(
            scheme,
            driver,
            "--policy test --sleep-while-waiting",
            &format!("curl -sS {scheme}://www.example.test/slow"),
        );
        let arrived = || world.internet.requests().last().is_some_and(|last| last == "GET /slow");
        eventually("the call has arrived", arrived);
        agent.set(if driver == Driver::Qemu {
            "--hibernate-after 1s"
        } else {
            "--pause-after 1s --stop-after 2s"
        });
        agent.becomes(state);
        world.let_a_timer_run_out();
        agent.assert_is(state, 0);
        agent.set("--stop-after never");
        release_upstream();
        eventually("the answer has woken it", || agent.show()["wakes"] == 1);
        eventually("it has the answer", || {
            world.cli(&format!("sandbox output {scheme}")).ok().contains("at last")
        });
    }
}
