//! TLS inspection. The gateway terminates TLS to public names by default, to prevent domain fronting.

use serde_json::json;

use super::*;

const RULE: &str = "[[allow]]\nhosts = ['www.example.test']";

/// Attempts domain fronting: TLS to the allowed host, with another site in the `Host` header.
fn front(agent: &Sandbox<'_>) -> String {
    agent.curl("-H 'Host: hidden.example.test' https://www.example.test/respond").ok()
}

#[test]
fn fronting_is_refused_unless_a_rule_opts_out() {
    let world = World::start();
    let agent = world.agent_with_policy(RULE);
    assert_contains(&front(&agent), "not the name that the connection is for");
    assert_eq!(agent.curl("https://www.example.test/respond").ok(), "as asked 200");
    assert_eq!(world.cli("policy explain agent https://www.example.test --json").json()["intercepted"], true);

    // curl trusts only the upstream's root here, so a request succeeds only if the gateway splices TLS.
    agent.exec("cat >root.pem").feed(world.read("internet-root.pem").as_bytes()).ok();
    for spliced in [
        format!("{RULE}\ninspect = false"),
        format!("[[allow]]\nhosts = ['*.example.test']\n{RULE}\ninspect = false"),
        format!("{RULE}\nprivate = true"),
        format!("mode = 'audit'\n{RULE}"),
        "[[allow]]\nhosts = ['*']".into(),
    ] {
        world.apply(&spliced);
        let response = agent.curl("--cacert root.pem --capath /none https://www.example.test/respond");
        assert_eq!(response.stdout, "as asked 200", "{spliced}");
    }

    let mut stream = agent.exec("curl -s -D - https://www.example.test/events").in_background();
    stream.line_with("text/event-stream");
    world.write("top.toml", &format!("name = 'top'\n{RULE}"));
    world.cli("policy apply top.toml").ok();
    world.cli("policy ceiling top").ok();
    assert_ne!(stream.wait(), Some(0));
    assert_contains(&front(&agent), "not the name that the connection is for");
}

#[test]
fn an_external_guest_is_not_inspected_since_its_roots_are_unknown() {
    let world = World::start();
    world.apply(RULE);
    let slot = &world.cli("sandbox create box --driver external --veth --policy test --json").json()["slot"];
    let curl = format!(
        "nsenter --net={} curl -sS --cacert {:?} --capath /none --connect-to ::{PUBLIC}: https://www.example.test/respond",
        slot["netns"],
        world.path("internet-root.pem"),
    );
    assert_eq!(shell(&curl).ok(), "as asked");
}

#[test]
fn a_malformed_http_request_does_not_pass_uninspected_as_another_protocol() {
    let world = World::start();
    // With a non-web port in the rule, the name gets a synthetic address, so the gateway knows the host without `Host`
    // or SNI.
    let rule = format!("{RULE}\nports = [22, 80, 443]");
    let agent = world.agent_with_policy(&rule);
    let disguised = r"s = create_connection(('www.example.test', 80))
        s.send(b'GET /respond HTTP/1.9\r\nHost: hidden.example.test\r\n\r\n'); print(s.recv(99))";
    assert_ne!(agent.python(disguised).run().status, 0);
    assert_eq!(world.internet.requests(), [""; 0]);
    assert_contains(&world.cli("log --verdict denied").ok(), "add `inspect = false`");

    world.apply(&format!("{rule}\ninspect = false"));
    assert_contains(&agent.python(disguised).run().ok(), "200 OK");
}

#[test]
fn an_upstream_that_the_gateway_does_not_trust_gets_a_502_that_suggests_the_opt_out() {
    let world = World::start();
    let listener = format!("{SERVICES}:443:{}", world.path("untrusted.pem").display());
    let _server = world.internet.serve(fixture("app.py").arg(listener), 443);
    let agent = world.agent_with_policy("[[allow]]\nhosts = ['model.example.test']");
    let response = agent.curl("https://model.example.test/").ok();
    assert!(response.contains("add `inspect = false`") && response.ends_with(" 502"), "{response}");
}

#[test]
fn a_client_that_cannot_be_inspected_is_told_the_line_to_add() {
    let world = World::start();
    let agent = world.agent_with_policy("[[allow]]\nhosts = ['*.example.test']");
    agent.exec("cat >root.pem").feed(world.read("internet-root.pem").as_bytes()).ok();
    let pin = format!("sha256//{}=", "A".repeat(43));
    for (host, client, problem) in [
        ("a", "curl --cacert root.pem --capath /none https://HOST/", "refused the gateway's certificate"),
        (
            "b",
            &format!("curl --pinnedpubkey {pin} https://HOST/"),
            "may have refused the gateway's certificate",
        ),
        ("c", "openssl s_client -alpn mqtt -connect HOST:443", "does not speak HTTP inside TLS"),
        ("d", r"printf '\0\1' | openssl s_client -quiet -connect HOST:443", "does not speak HTTP inside TLS"),
    ] {
        let host = format!("{host}.example.test");
        agent.sh(&client.replace("HOST", &host));
        world.wait_for_log_entry(json!({ "host": host, "verdict": "denied", "protocol": "tls" }));
        let told = &agent.sh("curl -sS porthole.internal").json()["refusals"][0]["reason"];
        assert_eq!(told, &world.log(&format!("--host {host} --verdict denied"))[0]["reason"]);
        assert_contains(told.as_str().unwrap(), problem);
        assert_contains(
            told.as_str().unwrap(),
            &format!("add `inspect = false` to an [[allow]] rule for \"{host}\" in the policy `test`"),
        );
    }
}
