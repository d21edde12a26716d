//! What a person sees of a held request, and what each decision does.

use super::*;

#[test]
fn the_request_that_was_shown_is_sent_once_and_secrets_are_masked() {
    let world = World::start();
    world.set_secret("example", API_KEY);
    let agent = world.agent_with_policy(&format!("{ASK_BEFORE_WRITING}{INJECT_API_KEY}"));
    agent.sh(&format!("(printf 'note {API_KEY} \\033[2J'; seq 100000) >body; gzip -k body")).ok();
    let call = "-H \"Authorization: Bearer $API_KEY\" -H 'Cookie: a=mine' -H 'X-Why: test' -H 'Content-Encoding: gzip' \
                --data-binary @body.gz 'https://api.example.test/items?force=1'";
    let held = agent.held_curl(call);
    let expected = json!({ "sandbox": "agent", "method": "POST", "host": "api.example.test", "path": "/items", "secrets": ["example"] });
    assert!(has_fields(&held.shown, &expected), "{}", held.shown);

    let shown = world.cli(&format!("approvals {}", held.id)).ok();
    for part in
        ["| POST /items?force=1", "| x-why: test", "| cookie: [a credential of 6 bytes]", "ONLY THE START"]
    {
        assert_contains(&shown, part);
    }
    let body = world.cli(&format!("approvals {} --body", held.id)).ok();
    assert!(body.ends_with("\n99999\n100000\n") && !shown.contains('\x1b'));
    assert!(![&shown, &body, &held.shown.to_string()].iter().any(|text| text.contains(API_KEY)));
    assert_eq!(world.internet.requests(), [""; 0]);

    let id = held.id.clone();
    world.cli(&format!("approve {id}")).ok();
    let received: Value = serde_json::from_str(&held.ends_with(200)).unwrap();
    assert_contains(&agent.sh("sha256sum body.gz").ok(), received["sha256"].as_str().unwrap());
    assert_eq!(seen_header(&received, "x-why"), ["test"]);
    world.cli(&format!("approve {id}")).refused("it has been decided");
    world.wait_for_log_entry(json!({ "verdict": "asked", "approval": id }));
    world.wait_for_log_entry(json!({ "verdict": "allowed", "approval": id, "status": 200 }));

    let again = agent.held_curl(call);
    world.cli(&format!("reject {}", again.id)).ok();
    assert_contains(&again.ends_with(403), "rejected");
    assert_eq!(world.internet.requests(), ["POST /items?force=1"]);
    let expected =
        ["rejected", "approved once"].map(|what| format!("first: {what}: POST api.example.test:443/items"));
    assert_eq!(decisions(&world), expected);
}

#[test]
fn a_grant_covers_one_kind_of_request_of_one_sandbox_until_it_ends() {
    let mut world = World::start();
    let agent = world.agent_with_policy(ASK_BEFORE_WRITING);
    let held = agent.held_curl(DELETE);
    let id = held.id.clone();
    world.cli(&format!("approve {id} --for 1h --whole-host")).refused("the whole host cannot be allowed");
    world.cli(&format!("approve {id} --for 1h")).ok();
    held.ends_with(200);

    world.end(rustix::process::Signal::TERM);
    world.up();
    let agent = world.sandbox("agent");
    assert_contains(&agent.curl(DELETE).ok(), " 200");
    let other = world.create("other", porthole_config::sandbox::Driver::Process, "--policy test", "");
    let _held = [
        other.held_curl(DELETE),
        agent.held_curl("-X DELETE https://api.example.test/items/2"),
        agent.held_curl("-X POST https://api.example.test/items/1"),
    ];
    assert_contains(&world.cli("grant list").ok(), "DELETE api.example.test:443/items/1");
    world.cli(&format!("grant revoke {id}")).ok();

    let held = agent.held_curl(DELETE);
    world.cli(&format!("approve {} --for 2s", held.id)).ok();
    held.ends_with(200);
    eventually("the grant has ended", || world.cli("grant list --json").json() == json!([]));
    agent.held_curl(DELETE);
}

#[test]
fn an_added_rule_allows_no_more_than_the_request() {
    let world = World::start();
    let agent = world.agent_with_policy("mode = 'ask'");
    let held = agent.held_curl("https://api.example.test/items");
    world.cli(&format!("approve {} --add-rule", held.id)).ok();
    held.ends_with(200);
    assert_contains(&agent.curl("https://api.example.test/items").ok(), " 200");
    let _held = [
        "-X PUT https://api.example.test/items",
        "https://api.example.test/",
        "http://api.example.test/items",
    ]
    .map(|other| agent.held_curl(other));

    // Asking beats allowing, so a rule would not help.
    world.apply(ASK_BEFORE_WRITING);
    let held = agent.held_curl(DELETE);
    world.cli(&format!("approve {} --add-rule", held.id)).refused("asks");
    assert_eq!(world.wait_for_approval(json!({ "method": "DELETE" }))["id"], held.id);
}

#[test]
fn no_answer_in_time_is_a_refusal() {
    let world = World::start();
    let agent = world.agent_with_policy(&format!("{ASK_BEFORE_WRITING}[limits]\napproval_timeout = '1s'"));
    let refusal = agent.curl(&format!("-i {DELETE}")).ok();
    ["egress_denied", "nobody approved it in time", " 403"]
        .into_iter()
        .for_each(|part| assert_contains(&refusal, part));
    eventually("the audit has the timeout", || {
        decisions(&world).iter().any(|entry| entry.starts_with("timeout: "))
    });
    assert!(world.approvals().is_empty() && world.internet.requests().is_empty());
}

#[test]
fn a_policy_change_or_a_quarantine_decides_a_waiting_request() {
    let world = World::start();
    let agent = world.agent_with_policy("mode = 'ask'");
    let [allowed, denied, waiting] =
        ["a", "b", "c"].map(|host| agent.held_curl(&format!("https://{host}.example.test/{host}")));
    world.apply("mode = 'ask'\n[[allow]]\nhosts = ['a.example.test']\n[[deny]]\nhosts = ['b.example.test']");
    allowed.ends_with(200);
    denied.ends_with(403);
    assert_eq!(world.wait_for_approval(json!({}))["id"], waiting.id);

    agent.act("quarantine");
    eventually("nothing waits", || world.approvals().is_empty());
    assert_eq!(world.internet.requests(), ["GET /a"]);
}

#[test]
fn a_request_is_asked_about_again_if_it_would_now_get_a_secret() {
    let world = World::start();
    world.set_secret("example", API_KEY);
    let held = world.agent_with_policy(ASK_BEFORE_WRITING).held_curl(DELETE);
    world.apply(&format!("{ASK_BEFORE_WRITING}{INJECT_API_KEY}"));
    let again = world.wait_for_approval(json!({ "secrets": ["example"] }));
    world.cli(&format!("approve {}", held.id)).refused("no request waits");
    world.cli(&format!("approve {}", again["id"].as_str().unwrap())).ok();
    held.ends_with(200);
}

#[test]
fn explain_dry_run_learn_and_audit_mode_know_of_asking() {
    let world = World::start();
    let agent = world.agent_with_policy(&format!("mode = 'audit'\n{ASK_BEFORE_WRITING}"));
    assert_contains(&agent.curl(DELETE).ok(), " 200");
    world.wait_for_log_entry(json!({ "method": "DELETE", "verdict": "audited" }));

    world.write("asking.toml", &format!("name = 'test'\n{ASK_BEFORE_WRITING}"));
    assert_contains(&world.cli("policy apply asking.toml --dry-run").ok(), "ask");
    world.apply(ASK_BEFORE_WRITING);
    let explained = world.cli("policy explain agent https://api.example.test/items/1 --method DELETE --json");
    assert_contains(&explained.stdout, "\"asked\"");

    world.apply("mode = 'ask'");
    let [approved, rejected] =
        ["yes", "no"].map(|host| agent.held_curl(&format!("https://{host}.example.test/")));
    world.cli(&format!("approve {}", approved.id)).ok();
    world.cli(&format!("reject {}", rejected.id)).ok();
    world.wait_for_log_entry(json!({ "host": "yes.example.test", "status": 200 }));
    world.wait_for_log_entry(json!({ "host": "no.example.test", "verdict": "denied" }));
    let delete = agent.held_curl("-X DELETE https://yes.example.test/");
    world.cli(&format!("reject {}", delete.id)).ok();
    world.wait_for_log_entry(json!({ "host": "yes.example.test", "cause": "rejected" }));
    let learned = world.cli("policy learn agent").ok();
    assert_contains(&learned, "methods = [\"GET\"]");
    let rules = String::from_iter(learned.lines().filter(|line| !line.starts_with('#')));
    assert!(rules.contains("yes.example.test") && !rules.contains("no.example.test"), "{learned}");
}
