//! Verdicts by host, port, address scope, mode and ceiling.

use super::*;

#[test]
fn verdicts_name_the_deciding_rule() {
    assert_verdicts(
        &evaluator(EXAMPLE),
        &[
            ("github.com", "allowed preset/github.toml:4"),
            ("http://a.b.GitHub.com.", "allowed preset/github.toml:4"),
            ("postgres://me@db.corp.example/db @10.0.0.1", "allowed p.toml:15"),
            ("docs.example.com/manual/a?x=/..", "allowed p.toml:10"),
            ("203.0.113.9:8100", "allowed p.toml:20"),
            ("udp://time.example.com:123", "allowed p.toml:24"),
            ("gist.github.com", "denied DenyRule p.toml:29"),
            ("ssh://github.com", "denied Port"),
            ("udp://github.com:443", "denied Port"),
            ("time.example.com:123", "denied Port"),
            ("203.0.113.9:8101", "denied Port"),
            ("203.0.114.9:22", "denied Host"),
            ("notgithub.com", "denied Host"),
            ("github.com.evil.test", "denied Host"),
            ("POST docs.example.com/manual/a", "denied Request"),
            ("tcp://docs.example.com:443", "denied NotHttp p.toml:10"),
        ],
    );
}

#[test]
fn private_and_local_addresses_need_an_explicit_rule() {
    let rules = "[[allow]]\nhosts = ['*']\nports = [443]
                 [[allow]]\nhosts = ['*.corp.test', 'api.test', '3000-a.preview.test']\nports = [443, 7070]\nprivate = true
                 [[allow]]\ncidrs = ['0.0.0.0/0', '10.0.0.0/8']
                 [[deny]]\ncidrs = ['10.6.0.0/16', '198.51.100.0/24']";
    assert_verdicts(
        &evaluator(rules),
        &[
            ("a.test @10.0.0.1", "denied NotPublic p.toml:2"),
            ("a.test @::ffff:169.254.169.254", "denied NotPublic p.toml:2"),
            ("a.test @203.0.113.1", "denied NotPublic p.toml:2"),
            ("a.test @64:ff9b::198.51.100.1", "denied DenyRule p.toml:11"),
            ("a.corp.test @127.0.0.1", "allowed p.toml:5"),
            ("a.corp.test @10.6.0.1", "denied DenyRule p.toml:11"),
            ("a.corp.test:7070 @127.0.0.1", "denied Porthole p.toml:5"),
            ("api.test:7070 @127.0.0.1", "allowed p.toml:5"),
            ("3000-b.preview.test @1.1.1.1", "denied Porthole"),
            ("3000-a.preview.test @1.1.1.1", "allowed p.toml:5"),
            ("10.0.0.1:22", "allowed p.toml:9"),
            ("169.254.169.254:80", "denied NotPublic p.toml:9"),
            ("203.0.113.1:22", "denied NotPublic p.toml:9"),
        ],
    );
}

#[test]
fn audit_mode_passes_what_its_own_rules_deny_and_nothing_else() {
    let ceiling =
        "mode = 'audit'\n[[allow]]\nhosts = ['*.test']\nprivate = true\n[[deny]]\nhosts = ['never.test']
                   [[deny]]\nhosts = ['a.test']\nmethods = ['PUT']";
    let evaluator = under(
        Some(ceiling),
        "mode = 'audit'\n[[allow]]\nhosts = ['in.test']\nprivate = true\npaths = ['/a']\n[[deny]]\nhosts = ['b.test']",
    );
    assert_verdicts(
        &evaluator,
        &[
            ("a.test", "audited Host"),
            ("b.test", "audited DenyRule p.toml:7"),
            ("in.test/b @10.0.0.1", "audited Request"),
            ("a.test @10.0.0.1", "denied NotPublic"),
            ("1-a.preview.test", "denied Porthole"),
            ("never.test", "denied Ceiling top.toml:6"),
            ("PUT a.test", "denied Ceiling top.toml:8"),
            ("a.test:22", "denied Ceiling"),
            ("1.1.1.1", "denied Ceiling"),
        ],
    );
    assert!(evaluator.evaluate(&attempt("a.test")).inspects_http());
    let look_ups = ["a.test", "never.test", "1-a.preview.test"]
        .map(|name| evaluator.evaluate_lookup(&name.parse().unwrap()).outcome);
    assert_eq!(look_ups, [Outcome::Audited, Outcome::Denied, Outcome::Denied]);
}

#[test]
fn a_ceiling_caps_address_scope_and_limits() {
    let evaluator = under(
        Some(
            "[limits]\nconnections = 10\nconnections_per_second = 4000\nbytes_per_second = '1MB'\n[[allow]]\nhosts = ['*']",
        ),
        "[limits]\nconnections = 20\ndns_queries_per_second = '7'\n[[allow]]\nhosts = ['a.test']\nprivate = true",
    );
    assert_verdicts(&evaluator, &[("a.test @10.0.0.1", "denied Ceiling top.toml:6")]);
    let expected = EffectiveLimits {
        approval_seconds: 300,
        connections: 10,
        connections_per_second: 500,
        dns_queries_per_second: 7,
        bytes_per_second: Some(1_000_000),
    };
    assert_eq!(evaluator.limits(), expected);
}

#[test]
fn a_claimed_name_can_deny_traffic_to_an_allowed_address() {
    let evaluator =
        evaluator("[[allow]]\nhosts = ['a.test']\ncidrs = ['1.1.1.1']\n[[deny]]\nhosts = ['bad.test']");
    let attempt_for = |name: &str| {
        let attempt = evaluator.attempt_for(
            name.parse().unwrap(),
            Some([1, 1, 1, 1].into()),
            Transport::Tcp,
            Port::HTTPS,
        );
        (attempt.host.to_string(), is_forwarded(&evaluator.evaluate(&attempt)))
    };
    assert_eq!(
        ["a.test", "b.test", "bad.test"].map(attempt_for),
        [("a.test".into(), true), ("1.1.1.1".into(), true), ("bad.test".into(), false)]
    );
}

#[test]
fn only_a_name_that_is_allowed_on_a_web_port_gets_its_real_address() {
    let addressing = ["github.com", "db.corp.example", "time.example.com"]
        .map(|name| evaluator(EXAMPLE).addressing(&name.parse().unwrap()));
    assert_eq!(addressing, [Addressing::Real, Addressing::Synthetic, Addressing::Synthetic]);

    let mixed = evaluator(
        "name = 'p'\nallow = [{ hosts = ['*.a.test'], ports = [22] }, { hosts = ['git.a.test'] }, { hosts = ['db.test'], ports = [5432] }]",
    );
    let addressing = ["git.a.test", "other.a.test"].map(|name| mixed.addressing(&name.parse().unwrap()));
    assert_eq!(addressing, [Addressing::Recorded, Addressing::Synthetic]);
    assert_eq!(mixed.policy.unwrap().ports_at_recorded_addresses().ranges(), [crate::Port::SSH.into()]);
}
