//! What holds while a request waits.

use porthole_config::sandbox::Driver;

use super::*;

on_both_drivers!(a_waiting_sandbox_sleeps_and_the_decision_wakes_it);

fn a_waiting_sandbox_sleeps_and_the_decision_wakes_it(driver: Driver) {
    let world = World::start();
    world.apply(ASK_BEFORE_WRITING);
    let timers = if driver.runs_vm() { "--pause-after 1s --hibernate-after 2s" } else { "--pause-after 1s" };
    let script = format!("curl -sS {DELETE} && echo answered; sleep 1000");
    let agent = world.create("agent", driver, "--policy test", &script);
    let id = world.wait_for_approval(json!({}))["id"].as_str().unwrap().to_owned();
    agent.set(timers);
    agent.wait_for_state(if driver.runs_vm() { "hibernated" } else { "paused" });

    world.cli(&format!("approve {id}")).ok();
    eventually("the guest has its answer", || world.cli("sandbox output agent").ok().contains("answered"));
    assert_eq!(world.internet.requests(), ["DELETE /items/1"]);
}

#[test]
fn no_lookup_or_connection_leaves_before_the_approval() {
    let world = World::start();
    let agent = world.agent_with_policy("mode = 'ask'");
    let held = agent.held_curl("https://data.example.test/");
    let tcp = agent.exec("busybox nc raw.example.test 2222").in_background();
    let connection =
        world.wait_for_approval(json!({ "host": "raw.example.test", "port": 2222, "method": null }));
    agent.sh("getent ahosts only-looked-up.example.test").ok();
    for name in ["data", "raw", "only-looked-up"] {
        assert!(!world.internet.resolver.was_asked_for(&format!("{name}.example.test")), "{name}");
    }
    assert_eq!(shell(&format!("ss -Htn dst {PUBLIC}")).ok(), "");

    world.cli(&format!("approve {}", held.id)).ok();
    held.ends_with(200);
    world.cli(&format!("approve {}", connection["id"].as_str().unwrap())).ok();
    tcp.line_with("banner");
    assert!(world.internet.resolver.was_asked_for("data.example.test"));

    // An approval does not open the private network.
    let private = agent.held_curl("http://private.test/");
    world.cli(&format!("approve {}", private.id)).ok();
    private.ends_with(403);
}

#[test]
fn identical_requests_share_an_approval_and_only_one_is_sent() {
    let world = World::start();
    let agent = world.agent_with_policy(ASK_BEFORE_WRITING);
    let clients = [0, 1, 2].map(|retry| {
        agent.start_curl(&format!("-H 'X-Stainless-Retry-Count: {retry}' -d a https://api.example.test/pay"))
    });
    let folded = world.wait_for_approval(json!({ "waiting": 3 }));
    let different = agent.held_curl("-d b https://api.example.test/pay");

    world.cli(&format!("approve {}", folded["id"].as_str().unwrap())).ok();
    let mut statuses = clients.map(|client| client.line_with("status "));
    statuses.sort();
    assert_eq!(statuses, ["status 200", "status 403", "status 403"]);
    assert_eq!(world.internet.requests(), ["POST /pay"]);
    assert_eq!(world.wait_for_approval(json!({}))["id"], different.id);
}

#[test]
fn the_queue_and_the_size_of_a_held_request_are_bounded() {
    let world = World::start();
    let agent = world.agent_with_policy(ASK_BEFORE_WRITING);
    let large = agent.sh("head -c 33M /dev/zero | curl -sS --data-binary @- https://api.example.test/").ok();
    assert_contains(&large, "more than 32 MiB");

    let flood = agent
        .exec("curl -sZ --no-progress-meter --parallel-immediate -X DELETE 'https://api.example.test/[1-32]'")
        .in_background();
    eventually("the queue is full", || world.approvals().len() == 32);
    let refusal = agent.curl(DELETE).ok();
    assert!(refusal.contains("the limit is 32") && refusal.ends_with(" 429"), "{refusal}");
    assert_contains(&agent.curl("https://api.example.test/").ok(), " 200");
    world.create("other", Driver::Process, "--policy test", "").held_curl(DELETE);

    agent.act("delete");
    drop(flood);
    eventually("its approvals are gone", || {
        world.approvals().iter().all(|approval| approval["sandbox"] != "agent")
    });
}

#[test]
fn a_request_waits_through_a_reload_and_a_restart_of_control() {
    let world = World::start();
    world.apply(ASK_BEFORE_WRITING);
    let agent =
        world.create("agent", Driver::Process, "--policy test", &format!("curl -sS {DELETE}; sleep 1000"));
    let id = world.wait_for_approval(json!({}))["id"].as_str().unwrap().to_owned();
    world.kill("control");
    world.wait_for_approval(json!({ "id": id }));
    world.cli("reload").ok();
    world.wait_for_approval(json!({ "id": id }));
    world.cli(&format!("approve {id}")).ok();
    eventually("the guest has its answer", || world.cli("sandbox output agent").ok().contains("/items/1"));

    let _lost = agent.held_curl(DELETE);
    world.kill("gateway");
    eventually("the lost request is no longer offered", || world.approvals().is_empty());
    assert_eq!(world.internet.requests(), ["DELETE /items/1"]);
}
