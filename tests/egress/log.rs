//! The egress log, and the list of refusals that a guest can read.

use porthole_config::sandbox::Driver;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::*;

const RULES: &str = "[[allow]]\nhosts = ['www.example.test', 'api.example.test']\ninspect = false
    [[inject]]\nhosts = ['api.example.test']\nplugin = 'api-key'\nsecrets = { key = 'model' }\nconfig = { header = 'x-key' }";

fn total(entries: &[Value]) -> u64 {
    entries.iter().map(|entry| entry["count"].as_u64().unwrap()).sum()
}

#[test]
fn every_verdict_is_recorded_with_no_secret_and_no_query() {
    let world = World::start();
    world.set_secret("model", API_KEY);
    let agent = world.agent_with_policy(RULES);
    agent.curl("-d x 'https://api.example.test/respond?status=201&hush'").ok();
    agent.curl("-k https://www.example.test/").ok();
    agent.curl("http://denied.example.test/");
    agent.curl(&format!("'http://{UNUSED_ADDRESS}/a\u{9b}?hush'")).ok();
    assert_eq!([banner(&agent, "www.example.test"), udp(&agent, UNUSED_ADDRESS, 123)], ["refused"; 2]);

    let expected = [
        json!({ "verdict": "allowed", "protocol": "https", "host": "api.example.test", "port": 443, "address": PUBLIC, "method": "POST",
                "path": "/respond", "status": 201, "rule": "policy.toml:2", "secrets": ["model"], "sandbox": "agent", "policy": "test" }),
        json!({ "verdict": "allowed", "protocol": "tls", "host": "www.example.test", "port": 443 }),
        json!({ "verdict": "denied", "protocol": "dns", "host": "denied.example.test", "rule": "default" }),
        json!({ "verdict": "denied", "host": UNUSED_ADDRESS, "port": 80, "status": 403 }),
        json!({ "verdict": "denied", "protocol": "tcp", "host": "www.example.test", "port": 2222, "cause": "port" }),
        json!({ "verdict": "denied", "protocol": "udp", "host": UNUSED_ADDRESS, "port": 123, "cause": "host" }),
    ];
    expected.into_iter().for_each(|fields| world.wait_for_log_entry(fields));
    let all = world.cli("log").ok() + &world.cli("log --json").ok();
    assert!(!all.contains("hush") && !all.contains(API_KEY) && world.cli("log").ok().is_ascii(), "{all}");

    let about: Value = agent.sh("curl -sS http://porthole.internal/").json();
    assert_eq!((&about["name"], &about["policy"]), (&json!("agent"), &json!("test")));
    assert_contains(&about["refusals"].to_string(), "no rule allows this port of the host");
    assert_eq!(about["refusals"].as_array().unwrap().len(), 4, "{about:#}");
    let neighbour = world.create("neighbour", Driver::Process, "", "");
    assert_eq!(neighbour.sh("curl -sS http://porthole.internal/").json()["refusals"], json!([]));
}

#[test]
fn the_log_is_searched_and_followed_across_sandboxes_and_restarts() {
    let mut world = World::start();
    world.set_secret("model", API_KEY);
    let (agent, other) =
        (world.agent_with_policy(RULES), world.create("other", Driver::Process, "--policy test", ""));
    agent.curl("https://api.example.test/one").ok();
    let follower = world.porthole("log --follow --json --verdict allowed").in_background();
    follower.line_with("/one");
    other.curl("http://www.example.test/two").ok();
    follower.line_with("/two");
    other.act("delete");
    drop(follower);
    world.restart_with_gateway("");

    let paths = |arguments: &str| {
        world.log(arguments).iter().filter_map(|entry| entry["path"].as_str()).collect::<String>()
    };
    let first = world.log("--secret model").remove(0);
    for (arguments, expected) in [
        ("--since 1h", "/one/two"),
        ("agent", "/one"),
        ("other", "/two"),
        ("--host WWW.example.test.", "/two"),
        ("--host *.example.test", "/one/two"),
        (&format!("--host {PUBLIC}"), "/one/two"),
        ("--secret model", "/one"),
        ("--verdict denied", ""),
        ("--since 2999-01-01", ""),
        ("--last 1", "/two"),
        (&format!("--after {}", first["id"]), "/two"),
    ] {
        assert_eq!(paths(arguments), expected, "{arguments}");
    }
    world.cli("log nobody").refused("no sandbox named");
    world.cli("log --since yesterday").refused("is not a time");
    assert_contains(&world.api("GET", "/v1/log?hots=a").send().body, "the nearest known one is `host`");
}

#[test]
fn a_flood_is_aggregated_and_no_entry_is_lost_while_control_is_down() {
    const FLOOD: u64 = 20_000;
    let world = World::start();
    let agent = world.agent_with_policy(RULES);
    let script = format!(
        "s = socket(type=SOCK_DGRAM)
         for n in range({FLOOD}): s.sendto(b'x', ('{UNUSED_ADDRESS}', 1000 + n))"
    );
    agent.python(&script).run().ok();
    eventually("every datagram is accounted for", || total(&world.log("agent")) >= FLOOD);
    let entries = world.log("agent");
    assert!(
        total(&entries) == FLOOD && entries.len() < FLOOD as usize / 2,
        "{} in {}",
        total(&entries),
        entries.len()
    );

    let preview = world.app("app").preview("3000");
    world.cli("sandbox set app --policy test").ok();
    let control = world.pid_of("control");
    signal(control, Signal::STOP);
    preview.get("/look_up?name=unseen.example.test").ok();
    signal(control, Signal::KILL);
    eventually("control is back", || world.cli("status").status == 0);
    assert_eq!(total(&world.log("--host unseen.example.test")), 1);
}

#[test]
fn a_full_log_is_trimmed_from_the_sandbox_that_filled_it() {
    let mut world = World::new();
    world.restart_with_gateway("[log]\nmax_size = '200kB'");
    let (agent, quiet) = (world.agent_with_policy(RULES), world.create("quiet", Driver::Process, "", ""));
    quiet.curl("http://early.example.test/");
    agent.sh(&format!("curl -s 'http://{PUBLIC}/{}[1-1500]' >/dev/null", "x".repeat(450))).ok();

    eventually("the log has been trimmed", || world.log("agent").len() < 300);
    assert_contains(&world.log("agent --last 1")[0]["path"].to_string(), "x1500");
    assert!(!world.log("--host early.example.test").is_empty());
}

#[test]
fn policy_check_warns_without_a_server() {
    let world = World::new();
    world.write("base.toml", "name = 'base'\n[[deny]]\nhosts = ['*.test']");
    world.write("p.toml", &format!("name = 'p'\ninclude = ['base', 'packages']\n{RULES}"));
    let checked = world.cli("policy check p.toml");
    assert_eq!(checked.status, 0);
    for warning in [
        "p.toml:2: `packages` is not a preset",
        "p.toml:3: for \"www.example.test\", this rule can never match: the rule at",
        "p.toml:6: \"api.example.test\" is not allowed",
    ] {
        assert_contains(&checked.stderr, warning);
    }
}
