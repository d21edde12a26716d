//! Responses to a guest's DNS queries.

use super::*;

fn dig(agent: &Sandbox<'_>, arguments: &str) -> String {
    agent.sh(&format!("dig +time=100 {arguments}")).ok()
}

#[test]
fn the_gateway_intercepts_queries_to_any_resolver_and_never_forwards_a_denied_name() {
    let world = World::start();
    let agent = world.agent_with_policy("[[allow]]\nhosts = ['www.example.test']");
    for how in ["", "+tcp", &format!("@{UNUSED_ADDRESS}"), &format!("+tcp @{UNUSED_ADDRESS}")] {
        assert_eq!(dig(&agent, &format!("{how} +short wWw.example.test")), format!("{PUBLIC}\n"));
        for kind in ["A", "AAAA", "TXT", "SRV"] {
            assert_contains(&dig(&agent, &format!("{how} secret.example.test {kind}")), "NXDOMAIN");
        }
    }
    let smuggled = "_far-too-much-data._tcp.www.example.test";
    assert_contains(&dig(&agent, &format!("{smuggled} SRV")), "NXDOMAIN");
    assert!(
        !["secret.example.test", smuggled].iter().any(|name| world.internet.resolver.was_asked_for(name))
    );
}

#[test]
fn srv_and_long_txt_queries_are_answered() {
    let world = World::start();
    let agent = world
        .agent_with_policy("[[allow]]\nhosts = ['records.example.test', 'www.example.test']\nports = [5432]");
    assert_eq!(dig(&agent, "+short _db._tcp.records.example.test SRV"), "1 2 5432 db.example.test.\n");
    assert_contains(&dig(&agent, "+noedns +ignore records.example.test TXT"), " tc ");
    assert_eq!(dig(&agent, "+noedns +short records.example.test TXT").matches("\"xxx").count(), 4);
    assert_contains(&dig(&agent, "records.example.test A"), "NOERROR");
    assert_eq!(dig(&agent, "+short -x $(dig +short www.example.test)"), "www.example.test.\n");
}

#[test]
fn guests_get_ipv4_and_upstreams_may_be_ipv6() {
    let world = World::start();
    let agent = world.agent_with_policy("[[allow]]\nhosts = ['*.example.test']");
    for kind in ["AAAA", "HTTPS"] {
        let response = dig(&agent, &format!("both.example.test {kind}"));
        assert!(response.contains("NOERROR") && response.contains("ANSWER: 0"), "{response}");
    }
    assert_eq!(agent.curl(&format!("http://[{PUBLIC_V6}]/")).status, 7);
    assert_eq!(udp(&agent, "both.example.test", 443), "refused", "QUIC falls back");
    for host in ["both", "v6"] {
        assert_eq!(agent.curl(&format!("http://{host}.example.test/respond")).ok(), "as asked 200");
    }
}

#[test]
fn an_address_that_a_client_has_cached_keeps_working() {
    let world = World::start();
    let agent = world.agent_with_policy("[[allow]]\nhosts = ['rotating.example.test']\nports = [2222]");
    let kept = dig(&agent, "+short rotating.example.test");
    // The name's CNAME changes with each upstream query, and has a TTL of one second.
    eventually("the alias has changed", || {
        assert_eq!(banner(&agent, kept.trim()), "banner");
        world.internet.resolver.was_asked_for("edge1.cdn.test")
    });
    world.kill("gateway");
    assert_eq!(banner(&agent, kept.trim()), "banner");
}
