//! What keeps a sandbox awake, and what does not.

use serde_json::json;

use super::*;

#[test]
fn a_download_keeps_the_sandbox_awake() {
    let world = World::start();
    let app = world.app("app");
    let download = app.preview("3000").request("/events").flags("-N -D -").0.in_background();
    download.line_with("text/event-stream");
    app.assert_kept_awake_by("request");
    drop(download);
    app.wait_for_state("paused");
    assert_eq!(app.show()["awake_because"], json!([]));
}

on_both_drivers!(an_agent_is_not_paused_while_it_computes);

fn an_agent_is_not_paused_while_it_computes(driver: Driver) {
    let world = World::start();
    let agent = world.create("agent", driver, "", "while [ ! -e done ]; do :; done");
    agent.assert_kept_awake_by("cpu");
    agent.sh("touch done").ok();
    agent.wait_for_state("paused");
}

#[test]
fn an_agent_is_not_paused_during_an_outbound_http_or_https_request() {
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
        agent.wait_for_state("paused");
        assert_contains(&world.cli(&format!("sandbox output {scheme}")).ok(), "at last");
    }
}

#[test]
fn a_running_exec_keeps_the_sandbox_awake() {
    let world = World::start();
    let agent = world.create("agent", Driver::Process, "", "");
    let running = agent.exec("cat").in_background();
    agent.assert_kept_awake_by("exec");
    drop(running);
    agent.wait_for_state("paused");
}

#[test]
fn a_lease_keeps_the_sandbox_awake_until_it_is_released_or_expires() {
    let world = World::start();
    let agent = world.create("agent", Driver::Process, "", "");
    assert_contains(&agent.curl("-X PUT http://porthole.internal/leases/job?ttl=1h").ok(), "expires_at");
    assert_contains(&agent.curl("-X PUT http://porthole.internal/leases/job?ttl=never").ok(), "at most 1d");
    agent.assert_kept_awake_by("lease");
    agent.curl("-X DELETE http://porthole.internal/leases/job").ok();
    agent.wait_for_state("paused");

    world.cli("sandbox lease agent job --ttl 1h").ok();
    agent.curl("-X DELETE http://porthole.internal/leases/job").ok();
    agent.assert_kept_awake_by("lease");
    world.cli("sandbox lease agent job --ttl 1s").ok();
    agent.wait_for_state("paused");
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
    app.wait_for_state("paused");
    check().assert_refused(503, "asleep");
    app.assert_is("paused", 0);
}

#[test]
fn a_sandbox_may_sleep_while_waiting_and_the_response_wakes_it() {
    let world = World::start();
    world.apply(ALLOW);
    for (driver, scheme, state) in [(Driver::Process, "http", "paused"), (*VM, "https", "hibernated")] {
        let agent = world.create(
            scheme,
            driver,
            "--policy test --sleep-while-waiting",
            &format!("curl -sS {scheme}://www.example.test/slow"),
        );
        let arrived = || world.internet.requests().last().is_some_and(|last| last == "GET /slow");
        eventually("the call has arrived", arrived);
        agent.set(if driver == *VM { "--hibernate-after 1s" } else { "--pause-after 1s --stop-after 2s" });
        agent.wait_for_state(state);
        world.wait_for_timers();
        agent.assert_is(state, 0);
        agent.set("--stop-after never");
        release_upstream();
        eventually("the response has woken the sandbox", || agent.show()["wakes"] == 1);
        eventually("the sandbox has the response", || {
            world.cli(&format!("sandbox output {scheme}")).ok().contains("at last")
        });
    }
}
