//! Unmodified SDKs, with only placeholders.

use super::*;

#[test]
fn the_openai_and_anthropic_sdks_stream_in_python_and_in_node() {
    let world = World::start();
    let _apis = apis(&world);
    let inject = |variable| {
        format!(
            "[[inject]]\nhosts = ['model.example.test']\nplugin = 'api-key'\nsecrets = {{ key = 'example' }}\nenv = '{variable}'\n"
        )
    };
    let agent = with_tools(&world, &(inject("OPENAI_API_KEY") + &inject("ANTHROPIC_API_KEY")));
    world.cli("sandbox set agent --env OPENAI_BASE_URL=https://model.example.test/v1 --env ANTHROPIC_BASE_URL=https://model.example.test").ok();

    // The prompt quotes a placeholder, which must reach the model as it is.
    let expected =
        format!("you said {} with {}\n", agent.sh("printf $OPENAI_API_KEY").ok(), "*".repeat(API_KEY.len()));
    for (client, script) in [
        ("/opt/tools/venv/bin/python", "model_clients.py"),
        ("cd /opt/tools; node/bin/node --input-type module", "../browser/model-clients.js"),
    ] {
        let output = agent.exec(client).feed(&read_fixture(script)).ok();
        assert_eq!(output, expected.repeat(2));
        assert_nowhere(&agent, API_KEY, &output);
    }
    assert_contains(&agent.curl("https://model.example.test/v1/messages").ok(), " 401");
}

#[test]
fn java_has_a_trust_store() {
    let world = World::start();
    let agent = agent(&world);
    let java = "/usr/lib/jvm/default-java/bin";
    let output = agent
        .exec(&format!("cat >Call.java; {java}/java Call.java https://api.example.test/key"))
        .feed(&read_fixture("Call.java"))
        .ok();
    assert_eq!(output, "accepted HTTP_2");
    assert_contains(
        &agent
            .sh(&format!("{java}/keytool -list -v -keystore /run/porthole/ca-bundle.jks -storepass changeit"))
            .ok(),
        "Porthole interception",
    );
    assert_nowhere(&agent, API_KEY, &output);
}

#[test]
fn the_models_preset_allows_both_of_togethers_hosts() {
    let world = World::start();
    world.apply("include = ['models']");
    world.create("agent", Driver::Process, "--policy test", "");
    for host in ["api.together.ai", "api.together.xyz"] {
        let explained = world.cli(&format!("policy explain agent https://{host}/v1/models --json")).json();
        assert_eq!(explained["file"], "preset/models.toml");
    }
}
