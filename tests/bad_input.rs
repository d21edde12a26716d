//! Wrong files, wrong usage and missing programs.

use std::net::TcpListener;

use crate::harness::*;

#[test]
fn wrong_settings_are_refused_before_anything_starts() {
    let world = World::new();
    world.write("bad.toml", "[edge]\n\nhtps = '127.0.0.1:1'");
    world
        .cli("up --config bad.toml")
        .refused("bad.toml:3: unknown key `htps`; the nearest known one is `https`");
    world.cli("up --config absent.toml").refused("cannot read absent.toml");
    world.write("bad.toml", "[gateway]\nextra_roots = ['absent.pem']");
    world.cli("up --config bad.toml").refused("bad.toml:2: expected a file at");
    assert!(!world.path("state").exists());

    world.write("bad.toml", "[gateway]\nresolvers = ['127.0.0.1']\nextra_roots = ['bad.toml']");
    world.cli("up --config bad.toml").refused("it holds no certificate");
    let _taken = TcpListener::bind("127.0.0.1:8443").unwrap();
    world
        .cli("up --config porthole.toml")
        .refused("cannot listen on 127.0.0.1:8443; free that port, or set [edge] https");
}

#[test]
fn an_invalid_policy_is_refused_and_the_active_policy_stays() {
    let world = World::start();
    let agent = world.agent_with_policy("[[allow]]\nhosts = ['www.example.test']");
    let inject = "[[inject]]\nhosts = ['a.test']\nsecrets = { key = 'k' }";
    for (rules, fault) in [
        (
            "[[allow]]\nhosts = ['https://github.com']",
            "bad.toml:3: \"https://github.com\" is not a host name: write \"github.com\"",
        ),
        ("[[alow]]", "bad.toml:2: unknown key `alow`; the nearest known one is `allow`"),
        (
            &format!("{inject}\nplugin = 'api-key'\nconfig = {{ heder = 'a' }}"),
            "bad.toml:6: plugin `api-key`: unknown key `heder`; the nearest known one is `header`",
        ),
    ] {
        world.write("bad.toml", &format!("name = 'test'\n{rules}"));
        world.cli("policy apply bad.toml").refused(fault);
        world.cli("policy check bad.toml --dir /nowhere").refused(fault);
    }
    world.write("bad.toml", &format!("name = 'test'\n{inject}\nplugin = 'apikey'"));
    world
        .cli("policy apply bad.toml")
        .refused("bad.toml:5: plugin `apikey`: there is no such plugin (known: api-key, ");
    assert_contains(
        &world.cli("policy check bad.toml").stderr,
        "the plugin `apikey` is not a shipped plugin",
    );
    assert_eq!(agent.curl("http://www.example.test/respond").ok(), "as asked 200");
    world
        .cli(concat!(
            "policy check --dir /nowhere ",
            env!("CARGO_MANIFEST_DIR"),
            "/config/examples/agent.toml"
        ))
        .ok();
}

#[test]
fn wrong_usage_exits_2_and_an_absent_server_1() {
    let world = World::new();
    for arguments in [
        "sandbox create Web",
        "sandbox create a --driver xen",
        "url a 0",
        "url a 80 --ttl 5",
        "exec a",
        "nonsense",
    ] {
        assert_eq!(world.cli(arguments).status, 2, "{arguments}");
    }
    world.cli("sandbox list").refused("start `porthole up`");
}

#[test]
fn a_missing_program_is_named_with_the_command_that_installs_it() {
    let world = World::new();
    let bin = world.path("bin");
    std::fs::create_dir(&bin).unwrap();
    let _up = world.porthole("up --config porthole.toml").env("PATH", &bin).in_background();
    world.cli("status --wait 120s").ok();
    world.cli("sandbox create a").refused("sudo apt-get install bubblewrap");
    world.cli("sandbox create a --driver qemu --image /usr").refused("sudo apt-get install qemu-system-x86");

    let doctor = world.porthole("doctor --config porthole.toml").env("PATH", &bin).run();
    assert_eq!(doctor.status, 1);
    assert_contains(&doctor.stdout, "sudo apt-get install bubblewrap");
}

#[test]
fn familiar_spellings_work_and_hints_are_close() {
    let world = World::start();
    for name in ["a", "b", "c"] {
        world.cli(&format!("sandbox create {name} --memory 1G")).ok();
    }
    assert_eq!(world.sandbox("a").show()["memory"], "1GiB");
    assert_eq!(world.cli("sandbox pause a b").ok(), "a is paused\nb is paused\n");
    world.cli("sandbox rm a missing b").refused("missing: there is no sandbox named `missing`");
    assert_eq!(world.cli("sandbox ls --json").json().as_array().unwrap().len(), 1);
    assert_contains(&world.cli("policy show anthropic").ok(), "api.anthropic.com");

    assert_contains(&world.cli("sandbox craete x").stderr, "a similar subcommand exists: 'create'");
    for far in ["sandbox remove x", "sandbox create x --driver docker", "sandbox create x --port 80"] {
        let stderr = world.cli(far).stderr;
        assert!(
            stderr.starts_with("error") && !stderr.contains("similar") && !stderr.contains("nearest"),
            "{stderr}"
        );
    }
}
