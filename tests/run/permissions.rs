//! What a run may reach, and with which keys.

use super::*;

const REACH: &str = "curl -sS -o /dev/null https://www.example.test && echo got through";

#[test]
fn a_repositorys_policy_counts_only_once_the_user_has_accepted_it() {
    let world = new_machine();
    let propose = |more: &str| {
        world.write(
            "project/.porthole.toml",
            &format!("\u{feff}[[allow]]\r\nhosts = ['www.example.test']\r\n{more}"),
        )
    };
    propose("");
    let unasked = run(&world, "", REACH).feed(b"y\n");
    assert_eq!(unasked.stdout, "");
    assert_contains(&unasked.stderr, "which you have not accepted");

    for (answer, outcome) in [("\r", "refused: www.example.test"), ("y\r", "got through")] {
        let mut terminal = Terminal::run(&mut run(&world, "", REACH));
        terminal.expect("hosts = [\"www.example.test\"]");
        terminal.expect("[y/N]");
        terminal.type_keys(answer);
        terminal.expect(outcome);
        terminal.wait();
    }
    assert_eq!(
        run(&world, "", &format!("echo >>.porthole.toml && exit 1; {REACH}")).run().ok(),
        "got through\n"
    );

    propose("[[allow]]\nhosts = ['*']");
    assert_eq!(run(&world, "", REACH).run().stdout, "");
    assert_eq!(run(&world, "--policy .porthole.toml", REACH).run().ok(), "got through\n");
    propose(
        "[[inject]]\nhosts = ['www.example.test']\nplugin = 'api-key'\nsecrets = { key = 'stored' }\nenv = 'A'",
    );
    assert_contains(&run(&world, "", "true").run().stderr, "is ignored, because it uses secrets");
    propose("[[alow]]");
    let ignored = run(&world, "", "echo ran").run();
    assert_contains(&ignored.stderr, ".porthole.toml:3: unknown key `alow`");
    assert_eq!(ignored.ok(), "ran\n");
    world.write("project/.porthole.toml", "include = ['githb']");
    assert_contains(&run(&world, "", "true").run().stderr, "\"githb\", which is none of the presets");
}

#[test]
fn only_the_agents_own_key_is_used_without_consent() {
    let world = new_machine();
    let call =
        r#"curl -sS -H "Authorization: Bearer $ANTHROPIC_API_KEY$MY_KEY" https://api.example.test/key"#;
    world.write("project/claude", &format!("#!/bin/sh\nenv | grep -e KEY -e TOKEN | sort; {call}"));
    world.sh("chmod +x project/claude");
    let with_keys = |arguments: &str| {
        let mut command =
            in_project(&world, &format!("run --driver process --config ../porthole.toml {arguments}"));
        command.envs(
            ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GITHUB_TOKEN", "MY_KEY"].map(|name| (name, API_KEY)),
        );
        command.env("ANTHROPIC_BASE_URL", "https://api.example.test").run()
    };
    let words = |outcome: Outcome| {
        Vec::from_iter(
            outcome.ok().lines().map(|line| line.split("-placeholder-").next().unwrap().to_owned()),
        )
    };

    let agent = with_keys("./claude");
    assert_contains(&agent.stderr, "allow that with --key GITHUB_TOKEN");
    assert_eq!(words(agent), ["ANTHROPIC_API_KEY=porthole", "accepted"]);
    assert_eq!(words(with_keys("--key GITHUB_TOKEN ./claude"))[1], "GITHUB_TOKEN=porthole");
    assert_eq!(words(with_keys("--key MY_KEY=api.example.test sh claude")), ["MY_KEY=porthole", "accepted"]);
    assert_eq!(with_keys("sh claude").stdout, "");
    with_keys("--key MY_KEY true").refused("--key MY_KEY=api.example.com");
    assert_eq!(world.sh(&format!("grep -rl {API_KEY} home || true")), "");
}
