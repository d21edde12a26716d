//! A sandbox's limits, and the count of its bytes.

use std::time::{Duration, Instant};

use porthole_config::sandbox::Driver;
use serde_json::json;

use super::*;

const RULES: &str = "[[allow]]\nhosts = ['www.example.test']\nports = [80, 2222]";

#[test]
fn a_guest_at_its_connection_limit_gets_429_and_its_neighbour_is_served() {
    let world = World::start();
    let agent = world.agent_with_policy(&format!("[limits]\nconnections = 3\n{RULES}"));
    let neighbour = world.create("neighbour", Driver::Process, "--policy test", "");
    let script = "held = [create_connection(('www.example.test', 2222)) for _ in range(3)]
                  print([s.recv(6) for s in held], 'held'); input()";
    let mut holder = agent.python(script).in_background();
    holder.line_with("held");

    let refusal = agent.curl("-i http://www.example.test/").ok();
    for part in ["rate_limited", "retry-after", "the limit is 3 open connections", " 429"] {
        assert_contains(&refusal, part);
    }
    assert_eq!([&agent, &neighbour].map(|sandbox| banner(sandbox, "www.example.test")), ["reset", "banner"]);
    world.wait_for_log_entry(json!({ "sandbox": "agent", "verdict": "denied", "cause": "limit" }));
    holder.type_line("");
    eventually("there is room again", || banner(&agent, "www.example.test") == "banner");
}

#[test]
fn new_connections_and_dns_queries_are_rate_limited() {
    let world = World::start();
    let agent = world.agent_with_policy(&format!(
        "[limits]\nconnections_per_second = 1\ndns_queries_per_second = 2\n{RULES}"
    ));
    let started = Instant::now();
    let responses = agent.sh(&format!("curl -sS -H 'Connection: close' --connect-to ::{PUBLIC}: 'http://www.example.test/respond?[1-200]'")).ok();
    let lookups = agent.sh("yes www.example.test | head -200 | dig -f -").ok();
    let seconds = started.elapsed().as_secs() as usize + 2;

    let (served, answered) = (responses.matches("as asked").count(), lookups.matches("NOERROR").count());
    assert!(
        (1..=seconds).contains(&served) && (2..=2 * seconds).contains(&answered),
        "{served} and {answered} in {seconds} s"
    );
    assert_eq!(
        [served + responses.matches("rate_limited").count(), answered + lookups.matches("REFUSED").count()],
        [200; 2]
    );
}

#[test]
fn bandwidth_is_limited_and_byte_counts_survive_deletion() {
    const BYTES: u64 = 16 * 65_536;
    let world = World::start();
    let agent = world.agent_with_policy(&format!("[limits]\nbytes_per_second = '1MiB'\n{RULES}"));
    for transfer in
        ["-o blocks 'http://www.example.test/blocks?count=16'", "-T blocks http://www.example.test/echo"]
    {
        let started = Instant::now();
        agent.curl(transfer).ok();
        // Only a lower bound is asserted, so a slow machine cannot fail the test.
        assert!(started.elapsed() > Duration::from_millis(700), "{transfer}");
    }
    let counted =
        |usage: &serde_json::Value| ["bytes_in", "bytes_out"].map(|field| usage[field].as_u64().unwrap());
    let shown = counted(&agent.show());
    assert!(shown.iter().all(|bytes| (BYTES..BYTES + 2000).contains(bytes)), "{shown:?}");

    world.kill("gateway");
    world.kill("control");
    banner(&agent, "www.example.test");
    agent.act("delete");
    let usage = &world.cli("usage --json").json()[0];
    assert_eq!(
        (counted(usage), usage["deleted_at"].is_string()),
        ([shown[0] + "banner\n".len() as u64, shown[1]], true)
    );
}
