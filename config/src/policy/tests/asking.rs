//! Ask rules, ask mode, approvals and grants.

use super::*;
use crate::approval::Scope;

const RULES: &str = "[[allow]]\nhosts = ['*.a.test']
    [[ask]]\nhosts = ['api.a.test', 'only.test']\nmethods = ['DELETE']
    [[deny]]\nhosts = ['api.a.test', 'new.test']\npaths = ['/admin']";

fn lookup(evaluator: &Evaluator, name: &str) -> Outcome {
    evaluator.evaluate_lookup(&name.parse().unwrap()).outcome
}

#[test]
fn deny_beats_ask_and_ask_beats_allow() {
    let evaluator = evaluator(RULES);
    assert_verdicts(
        &evaluator,
        &[
            ("api.a.test/x", "allowed p.toml:2"),
            ("DELETE api.a.test/x", "asked Ask p.toml:4"),
            ("POST api.a.test/x?_method=delete", "asked Ask p.toml:4"),
            ("DELETE api.a.test/admin", "denied DenyRule p.toml:7"),
            ("DELETE only.test/x", "asked Ask p.toml:4"),
            ("only.test/x", "denied Request"),
            ("other.test/x", "denied Host"),
        ],
    );
    assert_eq!(
        ["api.a.test", "only.test", "other.test"].map(|name| lookup(&evaluator, name)),
        [Outcome::Allowed, Outcome::Asked, Outcome::Denied]
    );
    assert_verdicts(
        &super::evaluator(&format!("mode = 'audit'\n{RULES}")),
        &[("DELETE api.a.test/x", "audited Ask p.toml:5")],
    );
}

#[test]
fn ask_mode_asks_only_about_what_an_approval_could_let_pass() {
    let evaluator = evaluator(&format!("mode = 'ask'\n{RULES}\n[[deny]]\nhosts = ['bad.test']"));
    assert_verdicts(
        &evaluator,
        &[
            ("new.test/x", "asked Ask"),
            ("tcp://db.test:5432", "asked Ask"),
            ("www.a.test/x", "allowed p.toml:3"),
            ("new.test/admin", "denied DenyRule p.toml:8"),
            ("new.test/x/../admin", "denied AmbiguousRequest p.toml:8"),
            ("tcp://new.test:443", "denied NotHttp p.toml:8"),
            ("udp://db.test:123", "denied Host"),
            ("http://10.0.0.1/", "denied NotPublic"),
            ("new.test/x @10.0.0.1", "denied NotPublic"),
            ("web.preview.test/", "denied Porthole"),
        ],
    );
    assert_eq!(
        ["new.test", "bad.test", "web.preview.test"].map(|name| lookup(&evaluator, name)),
        [Outcome::Asked, Outcome::Denied, Outcome::Denied]
    );
}

#[test]
fn an_approval_lifts_no_denial_and_only_the_operators_answers_the_ceiling() {
    let evaluator = under(
        Some("[[allow]]\nhosts = ['*.a.test']\n[[ask]]\nhosts = ['*']\nmethods = ['PUT']"),
        &format!("mode = 'ask'\n{RULES}"),
    );
    let approved = |approver, tried| {
        summary(&evaluator.evaluate(&Attempt { approved_by: Some(approver), ..attempt(tried) }))
    };
    assert_eq!(approved(Approver::Tenant, "DELETE api.a.test/x"), "allowed p.toml:5");
    assert_eq!(approved(Approver::Tenant, "PUT api.a.test/x"), "asked Ask top.toml:4");
    assert_eq!(approved(Approver::Operator, "PUT api.a.test/x"), "allowed p.toml:3");
    assert_eq!(approved(Approver::Operator, "DELETE api.a.test/admin"), "denied DenyRule p.toml:8");
    assert_eq!(approved(Approver::Operator, "new.test/x"), "denied Ceiling");
    assert_eq!(approved(Approver::Operator, "DELETE api.a.test/x @10.0.0.1"), "denied NotPublic p.toml:5");
}

#[test]
fn an_ask_rule_reaches_a_private_address_only_where_an_allow_rule_does() {
    let evaluator = evaluator(
        "[[allow]]\nhosts = ['a.test']\nprivate = true\npaths = ['/a']\n[[ask]]\nhosts = ['a.test']\nmethods = ['PUT']",
    );
    assert_verdicts(
        &evaluator,
        &[
            ("PUT a.test/a @10.0.0.1", "asked Ask p.toml:6"),
            ("PUT a.test/b @10.0.0.1", "denied NotPublic p.toml:6"),
        ],
    );
}

#[test]
fn a_grant_covers_only_requests_of_its_kind() {
    let evaluator = evaluator(&format!("mode = 'ask'\n{RULES}"));
    let scope = |text: &str| {
        let attempt = read_request(&Reads::default().with_calls(), text);
        Scope::of(&attempt, &evaluator.evaluate(&attempt))
    };
    let call = |params: &str| {
        scope(&format!("POST only.test/mcp\n\n{{\"method\":\"tools/call\",\"id\":1,\"params\":{params}}}"))
    };
    let read = call(r#"{"name":"read","arguments":1}"#);
    assert!(
        read.covers(&call(r#"{"name":"read","arguments":2}"#)) && !read.covers(&call(r#"{"name":"write"}"#))
    );
    let ping = scope("POST only.test/mcp\n\n{\"method\":\"ping\",\"id\":1}");
    assert!(!ping.covers(&call(r#"{"name":"read","name":"write"}"#)) && !ping.covers(&read));

    let host = read.whole_host().unwrap();
    assert!(host.covers(&scope("GET only.test/other")) && !host.covers(&scope("GET http://only.test/other")));
    assert!(!host.covers(&scope("DELETE only.test/x")) && scope("DELETE only.test/x").whole_host().is_none());
}

#[test]
fn a_name_whose_traffic_is_all_held_is_not_resolved_though_a_wider_rule_allows_it() {
    let evaluator = evaluator("allow = [{ hosts = ['*'] }]\nask = [{ hosts = ['*.a.test'] }]");
    assert_eq!(
        ["data.a.test", "b.test"].map(|name| lookup(&evaluator, name)),
        [Outcome::Asked, Outcome::Allowed]
    );
}

#[test]
fn ask_mode_alone_reaches_no_private_address() {
    let evaluator =
        evaluator("mode = 'ask'\nallow = [{ hosts = ['a.test'], private = true, paths = ['/a'] }]");
    assert_verdicts(
        &evaluator,
        &[("a.test/a @10.0.0.1", "allowed p.toml:3"), ("a.test/b @10.0.0.1", "denied NotPublic p.toml:3")],
    );
}

#[test]
fn a_grant_survives_a_move_of_its_rule() {
    let scope = |rules: &str| {
        Scope::of(&attempt("DELETE only.test/x"), &evaluator(rules).evaluate(&attempt("DELETE only.test/x")))
    };
    assert!(scope(RULES).covers(&scope(&format!("# a comment\n{RULES}"))));
}

#[test]
fn an_ask_rule_without_ports_overrides_allow_rules_on_any_port_and_opens_only_the_web() {
    let evaluator = evaluator(
        "allow = [{ hosts = ['a.test', 'b.test'], ports = [22, 8443] }]
         ask = [{ hosts = ['a.test'], methods = ['PUT'] }, { hosts = ['b.test'] }]",
    );
    assert_verdicts(
        &evaluator,
        &[
            ("PUT https://a.test:8443/", "asked Ask p.toml:3"),
            ("https://a.test:8443/", "allowed p.toml:2"),
            ("ssh://a.test", "allowed p.toml:2"),
            ("PUT https://a.test:9000/", "denied Port"),
            ("ssh://b.test", "asked Ask p.toml:3"),
            ("tcp://b.test:9000", "denied Port"),
        ],
    );
}
