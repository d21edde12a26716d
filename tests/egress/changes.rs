//! Changes of policy, of the ceiling and of quarantine, while traffic flows.

use serde_json::json;

use super::*;

fn established(port: u16) -> usize {
    shell(&format!("ss -Htn state established dport = {port}")).ok().lines().count()
}

fn open_banner(agent: &Sandbox<'_>, host: &str) -> Background {
    let stream = agent.exec(&format!("busybox nc {host}.example.test 2222")).in_background();
    stream.line_with("banner");
    stream
}

#[test]
fn a_policy_change_closes_exactly_the_connections_that_it_forbids() {
    let world = World::start();
    let rule = |host| format!("[[allow]]\nhosts = ['{host}.example.test']\nports = [2222]\n");
    let agent = world.agent_with_policy(&(rule("kept") + &rule("cut")));
    let [mut kept, mut cut] = ["kept", "cut"].map(|host| open_banner(&agent, host));

    world.apply(&rule("kept"));
    assert_eq!(established(2222), 1, "closed before the API responds");
    cut.wait();
    kept.type_line("still here");
    kept.line_with("still here");
    world.wait_for_log_entry(
        json!({ "host": "cut.example.test", "reason": "closed, since no rule allows this host" }),
    );
}

#[test]
fn a_path_rule_change_closes_only_the_forbidden_stream_to_a_host() {
    let world = World::start();
    let rule = |methods| format!("[[allow]]\nhosts = ['api.example.test']\nmethods = {methods}");
    let agent = world.agent_with_policy(&rule("['GET', 'PUT']"));
    let [kept, mut cut] = ["GET", "PUT"].map(|method| {
        let stream =
            agent.exec(&format!("curl -sN -D- -X {method} https://api.example.test/events")).in_background();
        stream.line_with("text/event-stream");
        stream
    });
    world.apply(&rule("['GET']"));
    assert_eq!(established(443), 1);
    assert_ne!(cut.wait(), Some(0));
    agent.sh("curl -sS https://api.example.test/release https://api.example.test/release").ok();
    kept.line_with("data: tick");
}

#[test]
fn quarantine_closes_an_upload_that_continues_after_its_response() {
    let world = World::start();
    let agent = world.agent_with_policy("[[allow]]\nhosts = ['www.example.test']");
    let script = r"s = create_connection(('www.example.test', 80))
                   s.send(b'POST /sink HTTP/1.1\r\nHost: www.example.test\r\nContent-Length: 99\r\n\r\nx')
                   print(s.recv(999)); input()";
    let upload = agent.python(script).in_background();
    upload.line_with("200 OK");
    assert_eq!(established(80), 1);
    agent.act("quarantine");
    assert_eq!(established(80), 0);
}

#[test]
fn a_policy_change_ends_a_forbidden_udp_flow() {
    let world = World::start();
    let agent =
        world.agent_with_policy("[[allow]]\nhosts = ['www.example.test']\nports = [7777]\nprotocol = 'udp'");
    let script = "s = socket(type=SOCK_DGRAM); s.connect(('www.example.test', 7777)); s.send(b'one'); print('got', s.recv(9))
                  input()
                  try: s.send(b'two'); print('got', s.recv(9))
                  except ConnectionRefusedError: print('got refused')";
    let mut flow = agent.python(script).in_background();
    assert_contains(&flow.line_with("got"), "one");
    // Another rule keeps the port open in the firewall, so the gateway itself must refuse the datagram.
    world.apply("[[allow]]\nhosts = ['other.example.test']\nports = [7777]\nprotocol = 'udp'");
    flow.type_line("");
    assert_eq!(flow.line_with("got"), "got refused");
    world.wait_for_log_entry(json!({ "verdict": "denied", "protocol": "udp", "host": "www.example.test" }));
}

#[test]
fn includes_and_the_ceiling_apply_live_and_survive_a_restart() {
    let mut world = World::start();
    let apply = |world: &World, name: &str, hosts: &str| {
        world.write("other.toml", &format!("name = '{name}'\n[[allow]]\nhosts = {hosts}\nports = [2222]"));
        world.cli("policy apply other.toml").ok();
    };
    apply(&world, "base", "['a.example.test', 'b.example.test', 'c.example.test']");
    apply(&world, "top", "['*']");
    let agent = world.agent_with_policy("include = ['base', 'github']");
    world.cli("policy ceiling top").ok();
    let streams = ["a", "b", "c"].map(|host| open_banner(&agent, host));

    apply(&world, "base", "['a.example.test', 'b.example.test']");
    assert_eq!(established(2222), 2);
    apply(&world, "top", "['a.example.test']");
    assert_eq!(established(2222), 1);
    world.cli("policy delete base").refused("the policy `test` includes");
    world.cli("policy delete top").refused("the ceiling is");
    world.write("other.toml", "name = 'base'\ninclude = ['test']");
    world.cli("policy apply other.toml").refused("in a cycle");

    drop(streams);
    world.restart_with_gateway("");
    let agent = world.sandbox("agent");
    assert_eq!(banner(&agent, "a.example.test"), "banner");
    assert_eq!(agent.sh("getent hosts b.example.test").status, 2);
    world.cli("policy ceiling --none").ok();
    assert_eq!(banner(&agent, "b.example.test"), "banner");
    let explained = world.cli("policy explain agent https://api.github.com/ --json").json();
    assert_eq!((&explained["file"], &explained["line"]), (&json!("preset/github.toml"), &json!(4)));
}

#[test]
fn a_policy_can_be_dry_run_against_the_log_and_rolled_back() {
    let world = World::start();
    let wide = "[[allow]]\nhosts = ['*.example.test']\ninspect = false";
    let agent = world.agent_with_policy(wide);
    world.cli("policy rollback test").refused("no earlier revision");
    agent.sh("curl -sSk http://a.example.test/keep http://a.example.test/drop http://b.example.test/ https://a.example.test/").ok();

    let narrow = "[[allow]]\nhosts = ['a.example.test']\npaths = ['/keep']";
    world.write("new.toml", &format!("name = 'test'\n{narrow}"));
    let tried = world.cli("policy apply --dry-run new.toml --json").json();
    let denied =
        tried["denied"].as_array().unwrap().iter().map(|denied| json!([denied["host"], denied["path"]]));
    let expected = json!([["a.example.test", "/drop"], ["b.example.test", "/"], ["b.example.test", null]]);
    assert_eq!((json!(denied.collect::<Vec<_>>()), &tried["unknown"]), (expected, &json!(1)));
    assert_contains(&world.cli("policy apply --dry-run new.toml").ok(), "GET http://a.example.test:80/drop");
    world.write("new.toml", "name = 'other'");
    assert_contains(
        &world.cli("policy apply --dry-run new.toml --sandbox agent").ok(),
        "tls://a.example.test:443",
    );
    world.cli("policy show other").refused("no policy named");

    let reaches_b = || agent.curl("http://b.example.test/").status == 0;
    assert!(reaches_b() && world.cli("policy explain agent http://b.example.test").status == 0);
    world.apply(narrow);
    world.apply(narrow);
    assert!(!reaches_b());
    assert_contains(&world.cli("policy rollback test").ok(), "revision 3");
    assert!(reaches_b());
    assert_eq!(world.cli("policy history test --json").json().as_array().unwrap().len(), 3);
    assert_contains(&world.cli("policy show test --revision 2").ok(), "/keep");
    world.cli("policy rollback test 9").refused("no revision 9");
}

#[test]
fn quarantine_closes_all_connections_and_keeps_the_memory() {
    let mut world = World::start();
    world.apply("[[allow]]\nhosts = ['www.example.test']\nports = [80, 2222]");
    let (app, other) = (world.app("app"), world.app("other"));
    world.cli("sandbox set app --policy test --label team=red").ok();
    world.cli("port app 8080 --public").ok();
    let preview = app.preview("3000");
    let (mut socket, mut stream) = (preview.socket(), open_banner(&app, "www"));

    world.cli("sandbox quarantine --label team=blue").refused("no sandbox has these labels");
    assert_eq!(world.cli("sandbox quarantine --label team=red").ok(), "app is in quarantine\n");
    assert!(established(2222) == 0 && !echoes(&mut socket));
    stream.wait();
    preview.get("/").assert_refused(503, "quarantined");
    preview.at(8080).anonymous("/").send().assert_refused(503, "quarantined");
    preview.anonymous("/").send().assert_refused(401, "token_missing");
    assert_eq!(app.curl("http://www.example.test/").status, 6);
    assert_contains(&app.curl(&format!("-H 'Host: www.example.test' http://{PUBLIC}/")).ok(), "quarantined");
    other.preview("3000").get("/").ok();

    app.act("pause");
    let (origin, token) = (preview.origin.clone(), preview.token.clone());
    world.restart_with_gateway("");
    let (app, preview) =
        (world.sandbox("app"), Preview { world: &world, origin, token, link: String::new() });
    preview.get("/").assert_refused(503, "quarantined");
    for command in ["exec app -- true", "sandbox stop app", "sandbox delete app"] {
        world.cli(command).refused("quarantine");
    }
    app.assert_is("paused", 0);

    app.act("release");
    assert_eq!(preview.get("/seen").json(), json!(["GET /socket"]), "it has kept its memory");
    assert_eq!(banner(&app, "www.example.test"), "banner");
}
