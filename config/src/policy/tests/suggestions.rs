//! The rules that are suggested for denied traffic, and learned from tool calls.

use super::*;

fn logged(evaluator: &Evaluator, protocol: Protocol, text: &str) -> Event {
    let attempt = request(evaluator, text);
    let mut event = Event::of(protocol, &attempt);
    event.set_verdict(&evaluator.evaluate(&attempt));
    event
}

#[test]
fn a_refusal_on_port_80_gets_a_rule_that_leaves_443_as_it_is() {
    let rules = "[[allow]]\nhosts = ['a.test']\nports = [443]\nmethods = ['GET']";
    let event = logged(&evaluator(rules), Protocol::Http, "GET http://a.test/x");
    let rule = evaluator(rules).suggest_rule(&event, Breadth::Request).unwrap();
    assert_eq!(
        rule,
        "[[allow]]\nhosts = [\"a.test\"]\nports = [80]\nmethods = [\"GET\"]\npaths = [\"/x\"]\n"
    );

    let extended = evaluator(&format!("{rules}\n{rule}"));
    assert_verdicts(
        &extended,
        &[("http://a.test/x", "allowed p.toml:6"), ("POST a.test/x", "denied Request")],
    );
    assert_eq!(extended.suggest_rule(&event, Breadth::Request).unwrap_err(), "the policy allows it now");
    assert!(extended.policy.unwrap().has_rules(&rule));
}

#[test]
fn no_rule_is_suggested_that_would_not_help_or_would_lift_a_limit() {
    let event = logged(&evaluator(""), Protocol::Https, "POST a.test/x");
    for (ceiling, rules, breadth, expected) in [
        (
            None,
            "deny = [{ hosts = ['a.test'], methods = ['POST'] }]",
            Breadth::Request,
            "the rule at p.toml:2 denies it",
        ),
        (None, "ask = [{ hosts = ['a.test'] }]", Breadth::Request, "asks for approval"),
        (Some(""), "", Breadth::Request, "under the ceiling `top`"),
        (
            None,
            "allow = [{ hosts = ['a.test'], json = { '/model' = ['a'] } }]",
            Breadth::Request,
            "which are not logged",
        ),
        (None, "[[allow]]\nhosts = ['a.test']\nmethods = ['GET']", Breadth::Host, "would lift the limits"),
    ] {
        let reason = under(ceiling, rules).suggest_rule(&event, breadth).unwrap_err();
        assert!(reason.contains(expected), "{reason}");
    }
    let wildcard = logged(&evaluator(""), Protocol::Https, "GET a.test/*");
    assert!(evaluator("").suggest_rule(&wildcard, Breadth::Request).is_err());
}

#[test]
fn suggested_and_learned_rules_name_the_tools_and_operations() {
    let evaluator = evaluator(
        "[[allow]]\nhosts = ['a.test']\npaths = ['/mcp']\nmcp_tools = ['a']\n[[allow]]\nhosts = ['a.test']\npaths = ['/graphql']\ngraphql.fields = ['a']",
    );
    let requests = [
        "POST a.test/mcp\n\n{\"method\":\"tools/call\",\"params\":{\"name\":\"b\"}}",
        "POST a.test/graphql\n\n{\"query\":\"mutation { c }\"}",
        "POST a.test/mcp\n\n{\"method\":\"ping\"}",
        "GET a.test/health",
    ];
    let events = requests.map(|text| logged(&evaluator, Protocol::Https, text));
    let suggested = |event| evaluator.suggest_rule(event, Breadth::Request).unwrap();
    assert!(suggested(&events[0]).ends_with("paths = [\"/mcp\"]\nmcp_tools = [\"b\"]\n"));
    assert!(
        suggested(&events[1]).ends_with("graphql.operations = [\"mutation\"]\ngraphql.fields = [\"c\"]\n")
    );

    let ssh = Event::of(Protocol::Tcp, &attempt("ssh://a.test"));
    let learned = super::evaluator(&learn(&Name::default_tenant(), &[&events[..], &[ssh]].concat()));
    assert_eq!(learned.evaluate(&attempt("ssh://a.test")).outcome, Outcome::Allowed);
    let outcome = |text: &str| learned.evaluate(&request(&learned, text)).outcome;
    assert_eq!(requests.map(outcome), [Outcome::Allowed; 4]);
    assert_eq!(
        [requests[0].replace("\"b\"", "\"z\""), requests[1].replace("{ c }", "{ z }")]
            .map(|text| outcome(&text)),
        [Outcome::Denied; 2]
    );
}

#[test]
fn no_rule_is_suggested_that_would_allow_every_tool_or_a_private_address() {
    let asking = evaluator("mode = 'ask'");
    for text in ["POST a.test/rpc\n\n{\"method\":\"initialize\"}", "POST a.test/graphql\n\n{\"id\":\"1\"}"] {
        let attempt = read_request(&Reads::default().with_calls(), text);
        let reason =
            asking.suggest_rule(&Event::of(Protocol::Https, &attempt), Breadth::Request).unwrap_err();
        assert!(reason.contains("every tool or operation"), "{reason}");
    }
    let wildcard = evaluator("allow = [{ hosts = ['*'], ports = [8080], private = true }]");
    let rule = wildcard.suggest_rule(&logged(&wildcard, Protocol::Https, "GET a.test/x"), Breadth::Request);
    assert!(!rule.unwrap().contains("private"));
}
