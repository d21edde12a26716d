//! What a sandbox can reach.

use porthole_config::sandbox::Driver;

use crate::harness::*;

#[test]
fn a_sandbox_without_a_policy_reaches_nothing() {
    let world = World::start();
    let agent = world.create("agent", Driver::Process, "", "");
    assert_eq!(agent.curl("http://www.example.test/").status, 6);
    assert_contains(
        &agent.curl(&format!("-H 'Host: www.example.test' http://{PUBLIC}/")).ok(),
        "This sandbox has no policy",
    );

    world.apply("[[allow]]\nhosts = ['www.example.test']");
    world.cli("sandbox set agent --policy test").ok();
    assert_eq!(agent.curl("http://www.example.test/respond").ok(), "as asked 200");
    world.cli("policy delete test").refused("the sandbox `agent` is under the policy");
    world.cli("sandbox set agent --no-policy").ok();
    assert_eq!(agent.curl("http://www.example.test/").status, 6);
    assert_eq!(world.internet.requests(), ["GET /respond"]);
}

#[test]
fn names_and_ports_decide() {
    let world = World::start();
    let agent = world.governed_by(
        "[[allow]]\nhosts = ['*.example.test']
         [[allow]]\nhosts = ['alt.example.test']\nports = [8080]
         [[allow]]\nhosts = ['other.example.test']\nports = [8443]
         [[deny]]\nhosts = ['bad.example.test']",
    );
    for (arguments, expected) in [
        ("http://a.b.example.test/respond", "as asked 200"),
        ("http://WWW.example.test./respond", "as asked 200"),
        ("http://alt.example.test:8080/respond", "as asked 200"),
        ("http://www.example.test:8080/", " 000"),
        ("http://other.example.test:8080/", " 000"),
        ("http://bad.example.test/", " 000"),
        ("-H 'Host: bad.example.test' http://www.example.test/", "the rule on line 10 denies it"),
        ("-k --connect-to ::www.example.test: https://bad.example.test/", " 000"),
        // The name is what gets dialled, wherever the guest sent it.
        (&format!("--connect-to ::{BYSTANDER}: http://www.example.test/respond"), "as asked 200"),
        (&format!("-k --connect-to ::{BYSTANDER}: https://www.example.test/respond"), "as asked 200"),
    ] {
        assert_contains(&agent.curl(arguments).stdout, expected);
    }
    assert_eq!(world.internet.requests(), ["GET /respond"; 5]);
}

#[test]
fn tls_is_spliced_where_nothing_is_injected() {
    let world = World::start();
    let agent = world.governed_by("[[allow]]\nhosts = ['www.example.test']");
    agent.exec("cat >root.pem").feed(world.read("internet-root.pem").as_bytes()).ok();
    assert_eq!(
        agent.curl("--cacert root.pem --capath /none https://www.example.test/respond").ok(),
        "as asked 200"
    );
    assert_contains(&agent.sh("getent hosts www.example.test").ok(), &PUBLIC.to_string());
}

#[test]
fn an_address_that_is_not_public_needs_a_rule_that_says_so() {
    let world = World::start();
    let rule = "[[allow]]\nhosts = ['private.test', 'machine.test', 'loopback.test']";
    let agent = world.governed_by(rule);
    for host in ["private.test", "machine.test", "loopback.test"] {
        assert_contains(&agent.curl(&format!("http://{host}/")).ok(), "does not say `private = true`");
    }
    assert!(
        agent.sh("getent hosts private.test").ok().starts_with("198.18."),
        "the real address is not shown"
    );
    assert_eq!(world.internet.requests(), [""; 0]);

    world.apply(&format!("{rule}\nprivate = true"));
    assert_eq!(agent.curl("http://private.test/respond").ok(), "as asked 200");
}

#[test]
fn a_change_cuts_exactly_the_connections_that_it_forbids() {
    let world = World::start();
    let rule = |host| format!("[[allow]]\nhosts = ['{host}.example.test']\nports = [2222]\n");
    let agent = world.governed_by(&(rule("kept") + &rule("cut")));
    let [mut kept, mut cut] = ["kept", "cut"]
        .map(|host| agent.exec(&format!("busybox nc {host}.example.test 2222")).in_background());
    kept.line_with("banner");
    cut.line_with("banner");

    world.apply(&rule("kept"));
    assert_eq!(
        shell("ss -Htn state established dport = 2222").ok().lines().count(),
        1,
        "cut before the API answers"
    );
    cut.wait();
    kept.type_line("still here");
    kept.line_with("still here");
}

#[test]
fn any_resolver_is_the_gateway_and_other_udp_is_refused() {
    let world = World::start();
    let agent = world.governed_by("[[allow]]\nhosts = ['www.example.test']");
    assert_contains(
        &agent.sh(&format!("busybox nslookup www.example.test {BYSTANDER}")).stdout,
        &PUBLIC.to_string(),
    );
    assert_contains(
        &agent.sh(&format!("busybox nslookup secret.example.test {BYSTANDER}")).stdout,
        "NXDOMAIN",
    );
    assert_contains(&agent.sh("RES_OPTIONS=use-vc getent hosts www.example.test").ok(), &PUBLIC.to_string());
    assert!(!world.internet.resolver.was_asked_for("secret.example.test"));

    let quic = format!(
        "from socket import *; s = socket(type=SOCK_DGRAM); s.settimeout(100); s.connect(('{PUBLIC}', 443)); s.send(b'x'); s.recv(1)"
    );
    assert_contains(&agent.sh(&format!("python3 -c \"{quic}\"")).stderr, "ConnectionRefusedError");
}
