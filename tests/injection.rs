//! Keys that are added on the way out.

use std::process::Command;

use crate::harness::*;

const ALLOW: &str = "[[allow]]\nhosts = ['*.example.test']\nports = [80, 443, 444, 2222, 8080, 8443]\n";
const INJECT: &str =
    "[[inject]]\nhosts = ['api.example.test']\nplugin = 'api-key'\nsecrets = { key = 'example' }
    env = 'API_KEY'\nconfig = { header = 'authorization', prefix = 'Bearer ' }\n";

fn agent(world: &World) -> Sandbox<'_> {
    world.set_secret("example", API_KEY);
    world.governed_by(&format!("{ALLOW}{INJECT}"))
}

#[test]
fn a_key_goes_only_to_its_host_and_only_over_verified_tls() {
    let world = World::start();
    let agent = agent(&world);
    for (arguments, expected) in [
        ("--http1.1 https://api.example.test/key", "accepted 200"),
        ("--http2 https://api.example.test/key", "accepted 200"),
        ("-H 'Connection: authorization' --http1.1 https://api.example.test/key", "accepted 200"),
        ("https://api.example.test:8443/key", "accepted 200"),
        ("http://api.example.test/key", "refused 401"),
        ("http://api.example.test:8080/key", "refused 401"),
        ("-k -H \"Authorization: Bearer $API_KEY\" https://www.example.test/key", "refused 401"),
        ("-k -H 'Host: api.example.test' https://www.example.test/key", "refused 401"),
        (
            "-H 'Host: www.example.test' https://api.example.test/never",
            "not the name that the connection is for",
        ),
        ("https://api.example.test:444/never", "UnknownIssuer"),
        ("-X TRACE https://api.example.test/never", "egress_denied"),
    ] {
        assert_contains(&agent.curl(arguments).ok(), expected);
    }
    assert!(!world.internet.requests().iter().any(|request| request.contains("never")));
    assert_eq!(
        agent.sh("busybox nc api.example.test 2222 -e sh -c 'head -n 1 >/tmp/banner'; cat /tmp/banner").ok(),
        "banner\n"
    );

    world.apply(&format!("{ALLOW}{INJECT}plaintext = true"));
    assert_eq!(agent.curl("http://api.example.test/key").ok(), "accepted 200");
    assert_eq!(agent.curl("http://api.example.test:8080/key").ok(), "accepted 200");
}

#[test]
fn a_placeholder_grants_nothing_to_another_sandbox() {
    let world = World::start();
    let placeholder = agent(&world).sh("printf $API_KEY").ok();
    world.write("other.toml", &format!("name = 'other'\n{ALLOW}"));
    world.cli("policy apply other.toml").ok();
    let other = world.create("other", Default::default(), "--policy other", "");
    assert_eq!(
        other.curl(&format!("-k -H 'Authorization: Bearer {placeholder}' https://api.example.test/key")).ok(),
        "refused 401"
    );
}

#[test]
fn the_next_request_obeys_a_changed_secret_and_a_missing_one_fails_closed() {
    let world = World::start();
    let agent = agent(&world);
    for (value, expected) in
        [("wrong", "refused 401"), (API_KEY, "accepted 200"), ("two\nlines", "plugin_failed")]
    {
        world.set_secret("example", value);
        assert_contains(&agent.curl("https://api.example.test/key").ok(), expected);
    }
    assert_contains(&world.read("log"), "line break");

    world.cli("secret delete example").ok();
    assert_contains(
        &agent.curl("https://api.example.test/key").ok(),
        "needs the secret `example`, which is not set",
    );
    assert_eq!(world.internet.requests().len(), 2);
    assert_contains(
        &world.cli("policy apply policy.toml").stderr,
        "warning: policy.toml:5: the secret `example` is not set",
    );
}

#[test]
fn a_secret_is_sealed_at_rest_and_never_returned() {
    let world = World::start();
    assert_eq!(agent(&world).curl("https://api.example.test/key").ok(), "accepted 200");
    assert_eq!(
        Command::new("grep").args(["-rlsaF", "--exclude=netns", API_KEY]).arg(world.path("")).run().stdout,
        ""
    );
    assert_eq!(world.api("GET", "/v1/secrets/example").send().status, 405);
    let listed = world.api("GET", "/v1/secrets").send().ok();
    assert!(listed.contains("example") && !listed.contains(API_KEY), "{listed}");
}

#[test]
fn a_strict_verifier_accepts_the_intercepted_chain() {
    let world = World::start();
    let strict = "openssl s_client -connect api.example.test:443 -x509_strict -verify_return_error -verify_hostname api.example.test";
    assert_contains(&agent(&world).sh(strict).ok(), "Verification: OK");
}

#[test]
fn adding_an_injection_cuts_what_was_spliced_without_it() {
    let world = World::start();
    world.set_secret("example", API_KEY);
    let agent = world.governed_by(ALLOW);
    let mut stream = agent.exec("curl -sk -D - https://api.example.test/events").in_background();
    stream.line_with("text/event-stream");
    world.apply(&format!("{ALLOW}{INJECT}"));
    assert_ne!(stream.wait(), Some(0));
}
