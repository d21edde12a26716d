//! Property tests against a model that scans every rule.

use std::net::Ipv4Addr;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::*;

const HOSTS: [&str; 8] = ["test", "a.test", "b.test", "a.a.test", "ba.test", "1.0.0.1", "1.0.1.1", "2.0.0.1"];
const PATTERNS: [&str; 6] = ["*", "*.test", "*.a.test", "test", "a.test", "a.a.test"];
const CIDRS: [&str; 4] = ["0.0.0.0/0", "1.0.0.0/16", "1.0.1.0/24", "2.0.0.1/32"];
const RANGES: [(u16, u16); 4] = [(22, 22), (443, 443), (20, 80), (80, 500)];
const PATHS: [&str; 3] = ["/a/**", "/a/b", "/c"];

#[derive(Debug, Clone)]
struct ModelRule {
    deny: bool,
    destinations: Vec<&'static str>,
    ranges: Vec<(u16, u16)>,
    path: Option<&'static str>,
}

impl ModelRule {
    fn is_of_cidrs(&self) -> bool {
        self.destinations[0].contains('/')
    }

    fn covers(&self, host: &str, port: u16, path: &str) -> bool {
        let glob_matches =
            |pattern: &&str| match (pattern.parse::<ipnet::Ipv4Net>(), host.parse::<Ipv4Addr>()) {
                (Ok(network), Ok(address)) => network.contains(&address),
                (Err(_), Err(_)) => {
                    pattern.strip_prefix('*').map_or(*pattern == host, |tail| host.ends_with(tail))
                }
                _ => false,
            };
        self.destinations.iter().any(glob_matches)
            && self.ranges.iter().any(|(first, last)| (first..=last).contains(&&port))
            && self
                .path
                .is_none_or(|own| own.strip_suffix("**").map_or(own == path, |start| path.starts_with(start)))
    }
}

fn model_policy() -> impl Strategy<Value = Vec<ModelRule>> {
    let of_hosts =
        (subsequence(PATTERNS.to_vec(), 1..3), prop::option::weighted(0.3, select(PATHS.to_vec())));
    let destinations = prop_oneof![of_hosts, (subsequence(CIDRS.to_vec(), 1..3), Just(None))];
    let rule = (prop::bool::weighted(0.3), destinations, subsequence(RANGES.to_vec(), 1..3));
    prop::collection::vec(
        rule.prop_map(|(deny, (destinations, path), ranges)| ModelRule { deny, destinations, ranges, path }),
        0..8,
    )
}

fn text_of(rules: &[ModelRule]) -> String {
    let text = |rule: &ModelRule| {
        let (table, key) =
            (if rule.deny { "deny" } else { "allow" }, if rule.is_of_cidrs() { "cidrs" } else { "hosts" });
        let ports: Vec<_> = rule.ranges.iter().map(|(first, last)| format!("{first}-{last}")).collect();
        let path = rule.path.map(|path| format!("paths = [{path:?}]\n")).unwrap_or_default();
        format!("[[{table}]]\n{key} = {:?}\nports = {ports:?}\n{path}", rule.destinations)
    };
    rules.iter().map(text).collect()
}

fn rules_for_addresses() -> impl Strategy<Value = String> {
    let rules = vec![
        "[[allow]]\nhosts = ['*']\nports = [443, 7070]\n",
        "[[allow]]\nhosts = ['*.test']\nports = [443, 7070]\nprivate = true\n",
        "[[allow]]\nhosts = ['a.test']\nports = [443, 7070]\npaths = ['/a/**']\nprivate = true\n",
        "[[allow]]\ncidrs = ['10.0.0.0/8']\n",
        "[[ask]]\nhosts = ['b.test']\n",
        "[[ask]]\ncidrs = ['1.0.0.0/24']\n",
        "[[deny]]\ncidrs = ['1.0.1.0/24', '10.0.0.0/8']\n",
    ];
    subsequence(rules, 0..6).prop_map(|rules| rules.concat())
}

#[test]
fn the_verdict_on_a_name_holds_at_a_public_address_that_no_rule_lists() {
    let evaluator = evaluator("[[allow]]\nhosts = ['a.test']\n[[deny]]\ncidrs = ['1.0.1.0/24']");
    let verdict = evaluator.evaluate(&attempt("a.test"));
    let holds_at = |address: &str| evaluator.holds_at(&verdict, Peer::at(address.parse().unwrap()));
    assert_eq!(["1.0.0.1", "1.0.1.1", "10.0.0.1"].map(holds_at), [true, false, false]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_evaluator_dns_and_the_firewall_agree_with_the_model(
        own in model_policy(),
        ceiling in prop::option::of(model_policy()),
    ) {
        let evaluator = under(ceiling.as_deref().map(text_of).as_deref(), &text_of(&own));
        let openings = evaluator.openings().openings;
        let recorded_ports = evaluator.policy.as_ref().unwrap().ports_at_recorded_addresses();
        for (host, number, path) in HOSTS.iter().flat_map(|host| {
            [19, 22, 80, 81, 443].into_iter().flat_map(move |port| ["/a/b", "/a/c", "/c"].map(|path| (*host, port, path)))
        }) {
            let allows = |rules: &Vec<ModelRule>| {
                let said = |deny| rules.iter().any(|rule| rule.deny == deny && rule.covers(host, number, path));
                said(false) && !said(true)
            };
            let expected = allows(&own) && ceiling.as_ref().is_none_or(allows);
            let attempt = attempt(&format!("https://{host}:{number}{path}"));
            prop_assert_eq!(is_forwarded(&evaluator.evaluate(&attempt)), expected, "{}:{}{}", host, number, path);

            let is_recorded = attempt.host.name().is_some_and(|name| evaluator.addressing(name) == Addressing::Recorded);
            let answered = if is_recorded { [1, 0, 2, 1].into() } else { crate::link::SYNTHETIC_NETWORK };
            let address = host.parse().unwrap_or(answered);
            let is_open = openings.iter().any(|opening| {
                opening.ports.contains(attempt.port) && opening.addresses.iter().any(|(first, last)| (first..=last).contains(&&address))
            });
            match attempt.host.name() {
                Some(name) => prop_assert!(!expected || ((is_open || attempt.port.is_web()) && is_forwarded(&evaluator.evaluate_lookup(name)))),
                None if recorded_ports.contains(attempt.port) => prop_assert!(is_open || !expected),
                None => prop_assert_eq!(is_open, expected),
            }
        }
    }

    #[test]
    fn a_verdict_that_holds_at_an_address_is_the_verdict_there(
        own in rules_for_addresses(),
        ceiling in prop::option::of(rules_for_addresses()),
        mode in select(vec!["enforce", "audit", "ask"]),
    ) {
        let evaluator = under(ceiling.as_deref(), &format!("mode = '{mode}'\n{own}"));
        for url in ["a.test/a/b", "a.test/c", "a.test:7070/a/b", "b.test/", "a.preview.test/"] {
            let unresolved = evaluator.evaluate(&attempt(url));
            for address in ["1.0.0.1", "1.0.1.1", "::ffff:1.0.1.1", "10.0.0.1", "127.0.0.1", "203.0.113.1"] {
                let resolved = attempt(&format!("{url} @{address}"));
                if evaluator.holds_at(&unresolved, resolved.peer.unwrap()) {
                    prop_assert_eq!(&evaluator.evaluate(&resolved), &unresolved, "{} at {}", url, address);
                }
            }
        }
    }

    #[test]
    fn what_is_allowed_can_be_reached_and_can_be_denied(
        rules in model_policy(),
        host in select(&HOSTS),
        rest in r"(:22|:80)?/[ac](/b|/\.\.|%2f){0,2}",
    ) {
        invariants::check(&format!("GET https://{host}{rest}\nname = 'p'\n{}", text_of(&rules)));
    }
}
