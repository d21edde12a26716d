use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::*;

fn parse(text: &str) -> Result<Policy, Fault> {
    Policy::parse(&Document { file: "p.toml".into(), text: text.into() })
}

fn example() -> Policy {
    parse(include_str!("../../examples/agent.toml")).unwrap()
}

fn host(name: &str) -> HostName {
    name.parse().unwrap()
}

fn port(number: u16) -> Port {
    Port::new(number).unwrap()
}

#[test]
fn verdicts_name_the_deciding_rule() {
    for (name, number, expected) in [
        ("github.com", 443, Verdict::Allowed { line: 4, private: false }),
        ("a.b.GitHub.com.", 80, Verdict::Allowed { line: 4, private: false }),
        ("db.corp.example", 5432, Verdict::Allowed { line: 7, private: true }),
        ("gist.github.com", 443, Verdict::Denied(Denial::ByRule { line: 12 })),
        ("github.com", 22, Verdict::Denied(Denial::PortNotAllowed)),
        ("db.corp.example", 443, Verdict::Denied(Denial::PortNotAllowed)),
        ("notgithub.com", 443, Verdict::Denied(Denial::HostNotAllowed)),
        ("github.com.evil.test", 443, Verdict::Denied(Denial::HostNotAllowed)),
    ] {
        assert_eq!(example().judge(&host(name), port(number)), expected, "{name}:{number}");
    }
}

#[test]
fn dns_and_the_firewall_follow_the_rules() {
    assert_eq!(example().addressing(&host("github.com")), Some(Addressing::Real));
    assert_eq!(example().addressing(&host("db.corp.example")), Some(Addressing::StandIn));
    assert_eq!(example().addressing(&host("gist.github.com")), None);
    assert_eq!(example().other_ports(), [port(5432)].into());
}

#[test]
fn injections_run_once_each_in_the_order_written_and_allow_nothing() {
    let policy = parse(
        "name = 'p'\ninject = [{ hosts = ['*.test'], plugin = 'one' }, { hosts = ['a.test', '*.test'], plugin = 'two' },
         { hosts = ['a.test'], ports = [8443], plugin = 'three' }]",
    )
    .unwrap();
    let found = policy.injections_for(&host("a.test"), Port::HTTPS);
    assert_eq!(found.iter().map(|injection| injection.plugin.as_str()).collect::<Vec<_>>(), ["one", "two"]);
    assert_eq!(policy.judge(&host("a.test"), Port::HTTPS), Verdict::Denied(Denial::HostNotAllowed));
}

#[test]
fn a_fault_has_its_line() {
    for (rules, expected) in [
        ("[[allow]]\nhost = ['a.test']", "p.toml:3: unknown key `host`; the nearest known one is `hosts`"),
        (
            "[[allow]]\nhosts = [\n'a.test',\n'https://b.test']",
            "p.toml:5: \"https://b.test\" is not a host name",
        ),
        ("[[allow]]\nhosts = []", "p.toml:3: expected at least one entry"),
        ("[[allow]]\nhosts = ['a.test']\nports = [70000]", "p.toml:4: \"70000\" is not a port"),
        ("\n[[allow]]\nports = [1]", "p.toml:3: missing key `hosts`"),
        (
            "[[inject]]\nhosts = ['*']\nplugin = 'p'\nsecrets = { k = 's' }",
            "p.toml:2: an injection for \"*\"",
        ),
    ] {
        let message = parse(&format!("name = 'p'\n{rules}")).unwrap_err().to_string();
        assert!(message.starts_with(expected), "{message}");
    }
}

const NAMES: [&str; 5] = ["test", "a.test", "b.test", "a.a.test", "ba.test"];
const PATTERNS: [&str; 6] = ["*", "*.test", "*.a.test", "test", "a.test", "a.a.test"];
const PORTS: [u16; 3] = [80, 443, 22];

#[derive(Debug, Clone)]
struct ModelRule {
    deny: bool,
    hosts: Vec<&'static str>,
    ports: Vec<u16>,
}

impl ModelRule {
    fn covers(&self, name: &str, port: u16) -> bool {
        let matches =
            |pattern: &&str| pattern.strip_prefix('*').map_or(*pattern == name, |tail| name.ends_with(tail));
        self.hosts.iter().any(matches) && self.ports.contains(&port)
    }
}

fn model_rule() -> impl Strategy<Value = ModelRule> {
    (prop::bool::weighted(0.3), subsequence(PATTERNS.to_vec(), 1..3), subsequence(PORTS.to_vec(), 1..3))
        .prop_map(|(deny, hosts, ports)| ModelRule { deny, hosts, ports })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_evaluator_agrees_with_reading_every_rule(
        rules in prop::collection::vec(model_rule(), 0..6),
        name in select(NAMES.to_vec()),
    ) {
        let mut text = String::from("name = 'p'\n");
        for rule in &rules {
            let table = if rule.deny { "deny" } else { "allow" };
            text += &format!("[[{table}]]\nhosts = {:?}\nports = {:?}\n", rule.hosts, rule.ports);
        }
        let policy = parse(&text).unwrap();
        let allowed = |port| {
            let said = |deny| rules.iter().any(|rule| rule.deny == deny && rule.covers(name, port));
            said(false) && !said(true)
        };
        for number in PORTS {
            let verdict = policy.judge(&host(name), port(number));
            prop_assert_eq!(matches!(verdict, Verdict::Allowed { .. }), allowed(number));
        }
        prop_assert_eq!(policy.addressing(&host(name)).is_some(), PORTS.into_iter().any(allowed));
    }
}
