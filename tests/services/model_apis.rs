//! The services of the model APIs.

use super::*;

#[test]
fn three_lines_give_each_sdk_its_key_and_every_call_is_counted() {
    let world = World::start();
    let _api = serve_model_api(&world);
    // One mock plays all three APIs, and a policy has one service for a host, so each API gets its turn.
    let agent = world.agent_with_tools("");
    for (name, calls) in [("openai", 4), ("anthropic", 2), ("gemini", 2)] {
        world.apply(&model_service(name, "budget = { tokens = 1000000, per = '1d' }"));
        let output = agent
            .exec(&format!("/opt/tools/venv/bin/python - {name}"))
            .feed(&read_fixture("token_clients.py"))
            .ok();
        assert_eq!(output.matches(": hello there\n").count(), calls, "{output}");
    }
    agent.set("--label team=red");
    eventually("every call is counted", || tokens_used(&world) == 8 * 120);
    let table = |flags| {
        Vec::from_iter(world.cli(&format!("usage {flags}")).ok().split_whitespace().map(String::from))
            .join(" ")
    };
    for row in ["gpt-x 4 400 80", "claude-x 2 200 40", "gemini-x 2 200 40"] {
        assert_contains(&table("--by-model"), row);
    }
    assert_contains(&table("--by-label team"), "red");
    assert!(!agent.sh("env").ok().contains(API_KEY));
}

#[test]
fn a_guest_cannot_use_a_key_of_its_own_or_read_the_services() {
    let world = World::start();
    world.set_secret("example", API_KEY);
    let service =
        |name| format!("[[service]]\nname = '{name}'\nsecret = 'example'\nhosts = ['{name}.example.test']\n");
    let agent = world.agent_with_policy(&["anthropic", "gemini", "openai"].map(service).concat());
    for name in ["anthropic", "gemini", "openai"] {
        for theirs in [
            "-H 'Authorization: Bearer theirs'",
            "-u theirs:",
            "-H 'X-Api-Key: theirs'",
            "-H 'X-Goog-Api-Key: theirs'",
            "-H 'Api-Key: theirs'",
            "-H 'Cookie: session=theirs'",
            "--url-query key=theirs",
            "--url-query access_token=theirs",
        ] {
            let echoed = agent.curl(&format!("{theirs} https://{name}.example.test/v1/files")).ok();
            assert!(
                ![API_KEY, "theirs", "dGhlaXJz"].iter().any(|key| echoed.contains(key)),
                "{name} {theirs}: {echoed}"
            );
        }
        assert!(!agent.curl(&format!("http://{name}.example.test/")).stdout.ends_with(" 200"));
    }
    assert_eq!(
        agent.curl("-H 'Authorization: Bearer theirs' https://openai.example.test/key").ok(),
        "accepted 200"
    );
}

#[test]
fn a_service_without_hosts_reaches_its_maker() {
    let world = World::start();
    world.set_secret("example", API_KEY);
    let agent = world.agent_with_policy("[[service]]\nname = 'openai'\nsecret = 'example'");
    assert_eq!(
        agent.curl("-H \"Authorization: Bearer $OPENAI_API_KEY\" https://api.openai.com/key").ok(),
        "accepted 200"
    );
}
