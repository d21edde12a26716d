//! Token budgets.

use porthole_config::sandbox::Driver;

use super::*;

const STREAMED: &str = r#"--json '{"model": "gpt-x", "stream": true}'"#;

fn budget(tokens: u64) -> String {
    model_service("openai", &format!("budget = {{ tokens = {tokens}, per = '1d' }}"))
}

fn calls_received(world: &World) -> usize {
    world.internet.seen_by_service().iter().filter(|line| line.starts_with("POST")).count()
}

fn release(hold: &str) {
    shell(&format!("curl -sSk https://{SERVICES}/release/{hold}")).ok();
}

#[test]
fn a_spent_budget_stays_spent_through_reloads_restarts_and_edits() {
    let mut world = World::start();
    let _api = serve_model_api(&world);
    let agent = world.agent_with_policy(&budget(241));
    assert_eq!([(); 4].map(|()| chat_status(&agent)), [200, 200, 200, 429]);
    let refusal = agent.curl(&format!("-i {STREAMED} {CHAT}")).ok();
    ["rate_limited", "retry-after: 86", "budget of 241 tokens"]
        .into_iter()
        .for_each(|part| assert_contains(&refusal, part));
    assert_eq!(chat_status(&world.create("other", Driver::Process, "--policy test", "")), 200);

    world.cli("reload").ok();
    assert_eq!(chat_status(&agent), 429);
    world.kill("gateway");
    world.apply(&format!("[[allow]]\nhosts = ['www.example.test']\n{}", budget(360)));
    assert_eq!(chat_status(&agent), 429);
    world.end(rustix::process::Signal::TERM);
    world.up();
    let agent = world.sandbox("agent");
    assert_eq!(chat_status(&agent), 429);
    world.apply(&budget(361));
    assert_eq!([(); 2].map(|()| chat_status(&agent)), [200, 429]);
}

#[test]
fn forks_share_a_budget_that_outlives_their_parent() {
    let world = World::start();
    let _api = serve_model_api(&world);
    world.apply(&budget(300));
    let parent = world.create("parent", *VM, "--policy test", "");
    assert_eq!(chat_status(&parent), 200);
    world.cli("sandbox fork parent child").ok();
    world.cli("sandbox fork child grandchild").ok();
    let [child, grandchild] = ["child", "grandchild"].map(|name| world.sandbox(name));
    assert_eq!([&child, &grandchild, &parent, &child].map(chat_status), [200, 200, 429, 429]);
    parent.act("delete");
    world.cli("reload").ok();
    assert_eq!(chat_status(&grandchild), 429);
}

#[test]
fn events_are_not_delayed_and_hanging_up_does_not_escape_the_count() {
    let world = World::start();
    let _api = serve_model_api(&world);
    let agent = world.agent_with_policy(&budget(1_000_000));
    // The mock sends one event, and holds back the rest.
    let first =
        agent.sh(&format!("curl -sSN -H 'X-Hold: a' {STREAMED} {CHAT} | (head -n 1; pkill curl)")).ok();
    assert_contains(&first, "chat.completion.chunk");
    release("a");
    eventually("the abandoned stream is counted", || tokens_used(&world) == 120);

    let mut client = agent.start_curl(&format!(r#"-H 'X-Hold: b' --json '{{"model": "gpt-x"}}' {CHAT}"#));
    eventually("the call has arrived", || calls_received(&world) == 2);
    agent.sh("pkill curl").ok();
    client.wait();
    release("b");
    eventually("the abandoned call is counted", || tokens_used(&world) == 240);

    let unwanted =
        r#"--json '{"model": "gpt-x", "stream": true, "stream_options": {"include_usage": false}}'"#;
    let stream = agent.curl(&format!("{unwanted} {CHAT}")).ok();
    assert!(stream.contains("[DONE]") && !stream.contains("total_tokens"), "{stream}");
    assert_contains(
        &agent.curl(&format!("{} {CHAT}", unwanted.replace("false", "true"))).ok(),
        "total_tokens",
    );
    eventually("both streams are counted", || tokens_used(&world) == 480);

    // A call that is cut off at both ends counts as having spent all that it asked for.
    let _client = agent
        .start_curl(&format!(r#"-H 'X-Hold: c' --json '{{"model": "gpt-x", "max_tokens": 1000}}' {CHAT}"#));
    eventually("the call has arrived", || calls_received(&world) == 5);
    agent.act("stop");
    eventually("its limit is counted", || tokens_used(&world) > 1480);
}

#[test]
fn parallel_calls_overshoot_by_no_more_than_one_call() {
    let world = World::start();
    let _api = serve_model_api(&world);
    let agent = world.agent_with_policy(&budget(500));
    let body = r#"{"model": "gpt-x", "max_tokens": 120}"#;
    let calls = format!(
        "curl -sZ --no-progress-meter --parallel-immediate -o /dev/null -w '%{{http_code}}\\n' -H 'X-Hold: a' --json '{body}' '{CHAT}?[1-20]'"
    );
    let mut flood = agent.exec(&calls).in_background();
    eventually("the first calls have arrived", || calls_received(&world) >= 4);
    release("a");
    assert_eq!(flood.wait(), Some(0));
    assert_eq!(calls_received(&world), 5);
}

#[test]
fn what_cannot_be_counted_is_refused_under_a_budget() {
    let world = World::start();
    let _api = serve_model_api(&world);
    let inject = "[[allow]]\nhosts = ['model.example.test']\n[[inject]]\nhosts = ['model.example.test']\nplugin = 'api-key'
        secrets = { key = 'example' }\nconfig = { header = 'authorization', prefix = 'Bearer ' }\nbudget = { tokens = 120, per = '1h' }";
    let agent = world.agent_with_policy(inject);
    for (path, body) in [
        ("batches", "{}"),
        ("responses", r#"{"model": "gpt-x", "background": true}"#),
        ("chat/completions", r#"{"model": "gpt-x", "stream": false, "stream": true}"#),
    ] {
        let refusal = agent.curl(&format!("--json '{body}' https://model.example.test/v1/{path}")).ok();
        assert!(refusal.contains("under a token budget") && refusal.ends_with(" 403"), "{refusal}");
    }
    assert_eq!(world.cli("policy explain agent https://model.example.test/v1/batches -d {}").status, 1);
    assert_eq!(world.internet.seen_by_service(), [""; 0]);
    assert_contains(&agent.curl(&format!("--json {{}} {CHAT}")).ok(), " 400");
    assert_eq!([(); 2].map(|()| chat_status(&agent)), [200, 429]);
}
