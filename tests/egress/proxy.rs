//! Egress through an upstream HTTP proxy, Tinyproxy.

use std::process::Command;

use serde_json::json;

use super::*;

#[test]
fn tcp_goes_through_the_proxy_and_the_policy_still_applies() {
    let mut world = World::new();
    let log = world.path("proxy.log");
    let settings = format!(
        "Listen {SERVICES}\nPort 3128\nBasicAuth me hush\nLogFile {log:?}\nConnectPort 443\nConnectPort 2222\n"
    );
    world.write("proxy.conf", &settings);
    // Only the proxy can resolve `far.test`.
    world.write("hosts", &format!("{PUBLIC} www.example.test api.example.test far.test"));
    let mut proxy = Command::new("bwrap");
    proxy
        .args(["--die-with-parent", "--dev-bind", "/", "/", "--bind"])
        .arg(world.path("hosts"))
        .arg("/etc/hosts");
    let _proxy =
        world.internet.serve(proxy.args(["tinyproxy", "-d", "-c"]).arg(world.path("proxy.conf")), 3128);
    world.write("credentials", "me:hush\n");
    let through = "proxy = 'http://proxy.example.test:3128'\nproxy_credentials = 'credentials'\ndirect_hosts = ['direct.example.test']";
    world.restart_with_gateway(through);

    let agent = world.agent_with_policy(
        "[[allow]]\nhosts = ['*.example.test', 'private.test', 'far.test']\nports = [80, 443, 2222, 8443]
         [[allow]]\nhosts = ['api.example.test']\ninspect = true",
    );
    for url in [
        "http://www.example.test/",
        "https://api.example.test/",
        "-k https://www.example.test/",
        "http://direct.example.test/",
    ] {
        let seen = agent.curl(url).ok();
        assert!(seen.ends_with(" 200") && !seen.contains("authorization"), "{seen}");
    }
    assert_eq!(banner(&agent, "www.example.test"), "banner");
    assert_contains(&agent.curl("http://private.test/").ok(), "is not public");
    assert_eq!(agent.curl("http://far.test/").status, 6);
    agent.curl("-k https://www.example.test:8443/");
    world.wait_for_log_entry(json!({ "port": 8443, "reason": "the proxy responded with 403" }));

    let proxied = world.read("proxy.log");
    for request in [
        "GET http://www.example.test:80/",
        "CONNECT api.example.test:443",
        "CONNECT www.example.test:443",
        "CONNECT www.example.test:2222",
    ] {
        assert_contains(&proxied, request);
    }
    assert!(!proxied.contains("direct.example.test") && !proxied.contains("private.test"), "{proxied}");

    world.restart_with_gateway(&format!("{through}\nproxy_resolves = true"));
    assert_eq!(world.sandbox("agent").curl("http://far.test/respond").ok(), "as asked 200");
}
