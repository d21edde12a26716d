//! What each kind of rule lets a sandbox reach.

use porthole_config::sandbox::Driver;
use serde_json::json;

use super::*;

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
fn rules_match_on_host_name_and_port() {
    let world = World::start();
    let agent = world.agent_with_policy(
        "[[allow]]\nhosts = ['*.example.test']
         [[allow]]\nhosts = ['alt.example.test']\nports = [8080]
         [[allow]]\nhosts = ['other.example.test']\nports = [8443]
         [[deny]]\nhosts = ['bad.example.test']",
    );
    for (arguments, expected) in [
        ("http://a.b.example.test/respond", "as asked 200"),
        ("http://WWW.example.test./respond", "as asked 200"),
        ("http://alt.example.test:8080/respond", "as asked 200"),
        ("http://www.example.test:8080/", "no rule allows this port of the host"),
        ("http://www.example.test:2222/", " 000"),
        ("http://other.example.test:8080/", "no rule allows this port of the host"),
        ("http://bad.example.test/", " 000"),
        ("-H 'Host: bad.example.test' http://www.example.test/", "the rule at policy.toml:10 denies it"),
        ("-k --connect-to ::www.example.test: https://bad.example.test/", " 000"),
        // The gateway dials the requested name, whichever address the guest connected to.
        (&format!("--connect-to ::{UNUSED_ADDRESS}: http://www.example.test/respond"), "as asked 200"),
        (&format!("-k --connect-to ::{UNUSED_ADDRESS}: https://www.example.test/respond"), "as asked 200"),
    ] {
        assert_contains(&agent.curl(arguments).stdout, expected);
    }
    assert_eq!(world.internet.requests(), ["GET /respond"; 5]);
}

#[test]
fn a_name_that_is_allowed_only_on_the_web_ports_has_its_real_address() {
    let world = World::start();
    let agent = world.agent_with_policy("[[allow]]\nhosts = ['www.example.test']");
    assert_contains(&agent.sh("getent hosts www.example.test").ok(), &PUBLIC.to_string());
}

#[test]
fn a_name_that_is_allowed_on_other_ports_too_has_its_real_address_for_all_of_them() {
    let world = World::start();
    let agent = world
        .agent_with_policy("[[allow]]\nhosts = ['git.cdn.test', 'www.example.test']\nports = [443, 2222]");
    let greet = format!("print(create_connection(('{PUBLIC}', 2222)).recv(6))");
    assert!(!agent.python(&greet).run().stdout.contains("banner"), "no name has that address yet");
    for name in ["git.cdn.test", "www.example.test"] {
        assert_contains(&agent.sh(&format!("getent hosts {name}")).ok(), &PUBLIC.to_string());
        assert_eq!(agent.python(&greet).run().ok(), "b'banner'\n");
        world.wait_for_log_entry(json!({ "host": name, "port": 2222, "verdict": "allowed" }));
    }
    world.kill("gateway");
    assert_eq!(agent.python(&greet).run().ok(), "b'banner'\n");
    assert_eq!(agent.curl("https://www.example.test/respond").ok(), "as asked 200");
    world.apply("[[allow]]\nhosts = ['other.example.test']\nports = [443, 2222]");
    assert!(!agent.python(&greet).run().stdout.contains("banner"));
}

#[test]
fn a_private_address_needs_a_rule_with_private_true() {
    let world = World::start();
    let rule = "[[allow]]\nhosts = ['private.test', 'machine.test', 'loopback.test', 'mapped.example.test']";
    let agent = world.agent_with_policy(rule);
    for host in ["private.test", "machine.test", "loopback.test", "mapped.example.test"] {
        assert_eq!(world.cli(&format!("policy explain agent http://{host}/")).status, 1);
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
fn no_wildcard_reaches_the_api_or_another_sandbox() {
    let world = World::start();
    let neighbour = world.app("app").preview("3000");
    world.cli("port app 3000 --public").ok();
    let (host, ports) = (neighbour.authority().replace(":8443", ""), "ports = [7070, 8443]\nprivate = true");
    let wide =
        format!("mode = 'audit'\n[[allow]]\nhosts = ['*', '*.preview.test']\ncidrs = ['0.0.0.0/0']\n{ports}");
    let agent = world.agent_with_policy(&wide);

    assert_contains(
        &agent.curl("http://loopback.test:7070/openapi.json").ok(),
        "this is Porthole itself or another sandbox",
    );
    assert_eq!(agent.curl(&format!("-k {}/", neighbour.origin)).status, 6);
    for via in ["loopback.test", &PUBLIC.to_string()] {
        assert_ne!(agent.curl(&format!("-k --connect-to ::{via}: {}/", neighbour.origin)).status, 0);
    }
    assert_ne!(agent.curl(&format!("-k -H 'Host: {host}' https://loopback.test:8443/")).status, 0);
    assert_eq!(world.sandbox("app").requests(), [""; 0]);

    world.apply(&format!("[[allow]]\nhosts = ['{host}']\n{ports}"));
    assert_eq!(agent.curl(&format!("-k {}/respond", neighbour.origin)).ok(), "as asked 200");
}

#[test]
fn ranges_allow_addresses_and_deny_names_too() {
    let world = World::start();
    let agent = world.agent_with_policy(&format!(
        "[[allow]]\ncidrs = ['203.0.113.0/24']\nports = [80, 443, '2000-3000']
         [[allow]]\ncidrs = ['10.9.0.0/16']
         [[deny]]\nhosts = ['bad.example.test']\ncidrs = ['{UNUSED_ADDRESS}']"
    ));
    assert_eq!(
        [PUBLIC, UNUSED_ADDRESS, MACHINE].map(|host| banner(&agent, host)),
        ["banner", "refused", "reset"]
    );
    for (arguments, expected) in [
        (format!("http://{PUBLIC}/respond"), "as asked 200"),
        (format!("http://{PRIVATE}/respond"), "as asked 200"),
        (format!("-k https://{PUBLIC}/respond"), "as asked 200"),
        (format!("-k --connect-to ::{PUBLIC}: https://any.name.test/respond"), "as asked 200"),
        (format!("-k --connect-to ::{PUBLIC}: https://bad.example.test/"), " 000"),
        (format!("http://{PUBLIC}:8080/"), " 000"),
        (format!("http://{MACHINE}/"), "is not public"),
    ] {
        assert_contains(&agent.curl(&arguments).stdout, expected);
    }

    world.apply(&format!("[[allow]]\nhosts = ['www.example.test']\n[[deny]]\ncidrs = ['{PUBLIC}']"));
    assert_contains(&agent.curl("http://www.example.test/").ok(), "the rule at policy.toml:4 denies it");
    assert_eq!(world.internet.requests().len(), 4);
}

#[test]
fn methods_and_paths_are_evaluated_and_the_path_is_forwarded_unchanged() {
    let world = World::start();
    let agent = world.agent_with_policy(
        "[[allow]]\nhosts = ['api.example.test']\nports = [80, 443, 2222, 8080, 8443]\nmethods = ['GET']\npaths = ['/repos/acme/**']
         [[deny]]\nhosts = ['api.example.test']\npaths = ['/repos/acme/secret/**']",
    );
    let odd = "/repos/acme/a%2Fb//c/../d;e?x=/../../..";
    for origin in [
        "http://api.example.test",
        "https://api.example.test",
        "http://api.example.test:8080",
        "https://api.example.test:8443",
    ] {
        assert_contains(
            &agent.curl(&format!("--path-as-is '{origin}{odd}'")).ok(),
            &format!("\"target\": \"{odd}\""),
        );
        for (method, path, reason) in [
            ("POST", "/repos/acme/a", "no rule allows this method and path"),
            ("GET", "/repos/other", "no rule allows this method and path"),
            ("GET", "/repos/acme/secret/a", "the rule at policy.toml:7 denies it"),
            ("GET", "/repos/acme/%2e%2e/other", "could decode or normalise"),
            ("GET", "/repos/acme/%73ecret/a", "could decode or normalise"),
        ] {
            let response = agent.curl(&format!("--path-as-is -X {method} {origin}{path}")).ok();
            assert!(
                response.contains(reason)
                    && response.contains("The policy `test`")
                    && response.ends_with(" 403"),
                "{response}"
            );
            let explained = world.cli(&format!("policy explain agent {origin}{path} --method {method}"));
            assert!(explained.status == 1 && explained.stdout.contains(reason), "{explained:?}");
        }
    }
    let disguised = agent.curl("-H 'X-HTTP-Method-Override: DELETE' https://api.example.test/repos/acme/a");
    assert_contains(&disguised.ok(), " 403");
    assert_ne!(
        agent
            .python("s = create_connection(('api.example.test', 2222)); s.send(b'\\0'); s.recv(1)")
            .run()
            .status,
        0
    );
    world.wait_for_log_entry(json!({ "port": 2222, "cause": "not_http" }));
    assert_eq!(world.internet.requests().len(), 4);
}

#[test]
fn inspect_true_prevents_fronting_on_other_ports_too() {
    let world = World::start();
    let rule = "[[allow]]\nhosts = ['www.example.test']\nports = [8080, 8443]";
    let agent = world.agent_with_policy(rule);
    let front = || agent.curl("-H 'Host: hidden.example.test' https://www.example.test:8443/respond").ok();
    assert_eq!(front(), "as asked 200");
    world.apply(&format!("{rule}\ninspect = true"));
    assert_contains(&front(), "not the name that the connection is for");
    assert_contains(&agent.curl("-H 'Host: 10.0.0.1' http://www.example.test:8080/").ok(), " 403");
    assert_eq!(agent.curl("https://www.example.test:8443/respond").ok(), "as asked 200");
}

#[test]
fn a_server_that_speaks_first_is_reached_on_port_443_of_a_synthetic_address() {
    let world = World::start();
    let _server = world.internet.serve(fixture("app.py").arg(format!("{SERVICES}:443:banner")), 443);
    let agent = world.agent_with_policy("[[allow]]\nhosts = ['ssh.example.test']\nports = [22, 443]");
    // The second greeting imitates an SSH client, which sends its version before the server's.
    for greeting in ["", r"SSH-2.0-client\r\n"] {
        let script = format!(
            "s = create_connection(('ssh.example.test', 443)); s.send(b'{greeting}'); print(s.recv(6))"
        );
        assert_eq!(agent.python(&script).run().ok(), "b'banner'\n");
    }
    agent.python(&format!("create_connection(('{UNUSED_ADDRESS}', 443)).close()")).run().ok();
    world.wait_for_log_entry(json!({ "verdict": "denied", "host": UNUSED_ADDRESS, "port": 443 }));
}

#[test]
fn unusual_but_valid_http_clients_are_served() {
    let world = World::start();
    let agent = world.agent_with_policy("[[allow]]\nhosts = ['www.example.test']\nports = [80, 8080]");
    for (port, request) in [
        (80, r"GET /respond HTTP/1.1\r\nHost: www.example.test"),
        (8080, r"GET /respond HTTP/1.1\r\nHost: localhost"),
        (8080, r"GET /respond?<a> HTTP/1.1"),
        (8080, r"GET /respond HTTP/1.0"),
    ] {
        let script = format!(
            r"s = create_connection(('www.example.test', {port})); s.send(b'{request}\r\n\r\n'); s.shutdown(SHUT_WR)
              print(s.makefile().read())"
        );
        assert_contains(&agent.python(&script).run().ok(), "as asked");
    }
}

#[test]
fn udp_needs_a_rule_of_its_own() {
    let world = World::start();
    let names = "[[allow]]\nhosts = ['www.example.test', 'private.test']\nports = [7777, 7778]";
    let agent = world.agent_with_policy(names);
    assert_eq!([udp(&agent, "www.example.test", 7777), udp(&agent, PUBLIC, 443)], ["refused"; 2]);

    world.apply(&format!("{names}\nprotocol = 'udp'"));
    assert_eq!(udp(&agent, "www.example.test", 7777), "echoed");
    let refused =
        [udp(&agent, "www.example.test", 7778), udp(&agent, "private.test", 7777), udp(&agent, PUBLIC, 7777)];
    assert_eq!(refused, ["refused"; 3]);

    world.apply(&format!("[[allow]]\ncidrs = ['{PUBLIC}']\nprotocol = 'udp'"));
    assert_eq!([udp(&agent, PUBLIC, 7777), banner(&agent, PUBLIC)], ["echoed", "refused"]);
    world.kill("host");
    eventually("UDP passes again", || udp(&agent, PUBLIC, 7777) == "echoed");
}

#[test]
fn audit_mode_passes_and_records_but_not_past_the_ceiling_or_to_private_addresses() {
    let world = World::start();
    world.write(
        "top.toml",
        "name = 'top'
        [[allow]]\nhosts = ['*']\nports = ['1-65535']\nprivate = true
        [[allow]]\nhosts = ['*']\nports = [7777]\nprotocol = 'udp'\nprivate = true
        [[deny]]\nhosts = ['never.example.test']",
    );
    world.cli("policy apply top.toml").ok();
    world.cli("policy ceiling top").ok();
    let agent = world.agent_with_policy("mode = 'audit'\n[[deny]]\nhosts = ['bad.example.test']");

    assert_eq!(agent.curl("http://bad.example.test/respond").ok(), "as asked 200");
    assert_eq!([banner(&agent, "a.example.test"), udp(&agent, "b.example.test", 7777)], ["banner", "echoed"]);
    world.wait_for_log_entry(
        json!({ "verdict": "audited", "host": "bad.example.test", "status": 200, "rule": "policy.toml:3" }),
    );
    world.wait_for_log_entry(json!({ "verdict": "audited", "host": "a.example.test", "port": 2222 }));
    world.wait_for_log_entry(json!({ "verdict": "audited", "host": "b.example.test", "protocol": "udp" }));

    assert_eq!(agent.curl("http://never.example.test/").status, 6);
    assert!(!world.internet.resolver.was_asked_for("never.example.test"));
    assert_contains(&agent.curl(&format!("http://{PUBLIC}/")).ok(), "under the ceiling `top`");
    assert_contains(&agent.curl("http://private.test/").ok(), "is not public");
    assert_eq!([udp(&agent, "private.test", 7777), udp(&agent, "b.example.test", 443)], ["refused"; 2]);
    assert_eq!(world.internet.requests(), ["GET /respond"]);
}

#[test]
fn the_firewall_accepts_many_ranges_and_boundary_values() {
    let world = World::start();
    let many = Vec::from_iter((0..1500).map(|number| format!("'11.{}.{}.0/25'", number / 256, number % 256)));
    let agent = world.agent_with_policy(&format!(
        "[[allow]]\ncidrs = [{}, '12.0.0.0/8', '13.0.0.0/8', '{PUBLIC}/32', '255.0.0.0/8']
         ports = [1, 8080, '65000-65535']\nprivate = true",
        many.join(", ")
    ));
    assert_eq!(agent.curl(&format!("http://{PUBLIC}:8080/respond")).ok(), "as asked 200");
    assert_eq!(agent.curl(&format!("http://{PUBLIC}:8443/")).status, 7);

    let slot = world.path("state/host/slots").join(agent.id());
    let rules =
        shell(&format!("nsenter --net={} nft list chain ip porthole tcp_openings", slot.display())).ok();
    assert_eq!(rules.matches("/25").count(), many.len());
    for part in ["11.5.219.0/25, 12.0.0.0/7, ", "255.0.0.0/8 }", "{ 1, 8080, 65000-65535 }"] {
        assert_contains(&rules, part);
    }
}
