//! What a guest's look-ups get.

use super::*;

fn dig(agent: &Sandbox<'_>, arguments: &str) -> String {
    agent.sh(&format!("dig +time=100 {arguments}")).ok()
}

#[test]
fn any_resolver_is_the_gateway_and_a_denied_name_goes_nowhere() {
    let world = World::start();
    let agent = world.governed_by("[[allow]]\nhosts = ['www.example.test']");
    for how in ["", "+tcp", &format!("@{BYSTANDER}"), &format!("+tcp @{BYSTANDER}")] {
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
fn services_and_long_texts_are_answered() {
    let world = World::start();
    let agent =
        world.governed_by("[[allow]]\nhosts = ['records.example.test', 'www.example.test']\nports = [5432]");
    assert_eq!(dig(&agent, "+short _db._tcp.records.example.test SRV"), "1 2 5432 db.example.test.\n");
    assert_contains(&dig(&agent, "+noedns +ignore records.example.test TXT"), " tc ");
    assert_eq!(dig(&agent, "+noedns +short records.example.test TXT").matches("\"xxx").count(), 4);
    assert_contains(&dig(&agent, "records.example.test A"), "NOERROR");
    assert_eq!(dig(&agent, "+short -x $(dig +short www.example.test)"), "www.example.test.\n");
}

#[test]
fn guests_get_ipv4_and_upstreams_may_be_ipv6() {
    let world = World::start();
    let agent = world.governed_by("[[allow]]\nhosts = ['*.example.test']");
    for kind in ["AAAA", "HTTPS"] {
        let answer = dig(&agent, &format!("both.example.test {kind}"));
        assert!(answer.contains("NOERROR") && answer.contains("ANSWER: 0"), "{answer}");
    }
    assert_eq!(agent.curl(&format!("http://[{PUBLIC_V6}]/")).status, 7);
    assert_eq!(udp(&agent, "both.example.test", 443), "refused", "QUIC falls back");
    for host in ["both", "v6"] {
        assert_eq!(agent.curl(&format!("http://{host}.example.test/respond")).ok(), "as asked 200");
    }
}

#[test]
fn an_address_that_a_client_has_kept_goes_on_working() {
    let world = World::start();
    let agent = world.governed_by("[[allow]]\nhosts = ['rotating.example.test']\nports = [2222]");
    let kept = dig(&agent, "+short rotating.example.test");
    // The upstream's alias changes with each query, and lasts for a second.
    eventually("the alias has changed", || {
        assert_eq!(banner(&agent, kept.trim()), "banner");
        world.internet.resolver.was_asked_for("edge1.cdn.test")
    });
    world.kill("gateway");
    assert_eq!(banner(&agent, kept.trim()), "banner");
}
