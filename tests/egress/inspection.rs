//! TLS to public names is ended by default, so that a guest cannot reach one site under another's name.

use serde_json::json;

use super::*;

const RULE: &str = "[[allow]]\nhosts = ['www.example.test']";

/// Asks the allowed host for another site, as a CDN would serve it.
fn front(agent: &Sandbox<'_>) -> String {
    agent.curl("-H 'Host: hidden.example.test' https://www.example.test/respond").ok()
}

#[test]
fn fronting_is_refused_unless_a_rule_opts_out() {
    let world = World::start();
    let agent = world.governed_by(RULE);
    assert_contains(&front(&agent), "not the name that the connection is for");
    assert_eq!(agent.curl("https://www.example.test/respond").ok(), "as asked 200");
    assert_eq!(world.cli("policy explain agent https://www.example.test --json").json()["intercepted"], true);

    // Only the server's own root is trusted, so these pass only where TLS is spliced.
    agent.exec("cat >root.pem").feed(world.read("internet-root.pem").as_bytes()).ok();
    for spliced in [
        format!("{RULE}\ninspect = false"),
        format!("[[allow]]\nhosts = ['*.example.test']\n{RULE}\ninspect = false"),
        format!("{RULE}\nprivate = true"),
        format!("mode = 'audit'\n{RULE}"),
        "[[allow]]\nhosts = ['*']".into(),
    ] {
        world.apply(&spliced);
        let answer = agent.curl("--cacert root.pem --capath /none https://www.example.test/respond");
        assert_eq!(answer.stdout, "as asked 200", "{spliced}");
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
fn a_request_that_the_gateway_takes_for_another_protocol_does_not_pass_unread() {
    let world = World::start();
    // With a further port, the name has an address of its own, and so traffic need not say a name.
    let rule = format!("{RULE}\nports = [22, 80, 443]");
    let agent = world.governed_by(&rule);
    let disguised = r"s = create_connection(('www.example.test', 80))
        s.send(b'GET /respond HTTP/1.9\r\nHost: hidden.example.test\r\n\r\n'); print(s.recv(99))";
    assert_ne!(agent.python(disguised).run().status, 0);
    assert_eq!(world.internet.requests(), [""; 0]);
    assert_contains(&world.cli("log --verdict denied").ok(), "add `inspect = false`");

    world.apply(&format!("{rule}\ninspect = false"));
    assert_contains(&agent.python(disguised).run().ok(), "200 OK");
}

#[test]
fn a_server_that_only_the_guest_trusts_needs_an_opt_out_and_the_answer_says_so() {
    let world = World::start();
    let listener = format!("{SERVICES}:443:{}", world.path("stranger.pem").display());
    let _server = world.internet.serve(fixture("app.py").arg(listener), 443);
    let agent = world.governed_by("[[allow]]\nhosts = ['model.example.test']");
    let answer = agent.curl("https://model.example.test/").ok();
    assert!(answer.contains("add `inspect = false`") && answer.ends_with(" 502"), "{answer}");
}

#[test]
fn a_client_that_cannot_be_inspected_is_told_the_line_to_add() {
    let world = World::start();
    let agent = world.governed_by("[[allow]]\nhosts = ['*.example.test']");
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
        world.logged(json!({ "host": host, "verdict": "denied", "protocol": "tls" }));
        let told = &agent.sh("curl -sS porthole.internal").json()["refusals"][0]["reason"];
        assert_eq!(told, &world.log(&format!("--host {host} --verdict denied"))[0]["reason"]);
        assert_contains(told.as_str().unwrap(), problem);
        assert_contains(
            told.as_str().unwrap(),
            &format!("add `inspect = false` to an [[allow]] rule for \"{host}\" in the policy `test`"),
        );
    }
}
