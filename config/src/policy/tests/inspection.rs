//! When TLS is inspected and when it is spliced.

use super::*;

#[test]
fn a_guest_without_the_root_certificate_is_inspected_only_where_a_rule_requires() {
    let evaluator = evaluator(
        "allow = [{ hosts = ['*.open.test'] }, { hosts = ['a.open.test', 'narrow.test'], methods = ['GET'] },
                  { hosts = ['seen.open.test'], inspect = true }]
         deny = [{ hosts = ['b.open.test'], paths = ['/x'] }]",
    );
    let reads = ["a.open.test", "narrow.test", "seen.open.test", "b.open.test"]
        .map(|host| evaluator.evaluate(&attempt(host)).inspects_http());
    assert_eq!(reads, [false, true, true, true]);
}

#[test]
fn public_names_are_inspected_by_default() {
    let with_roots = |ceiling, rules| Evaluator { guest_has_roots: true, ..under(ceiling, rules) };
    let named = "allow = [{ hosts = ['*.test'], ports = [80, 443, 8443] }, { hosts = ['pinned.test'], inspect = false },
                          { hosts = ['corp.test'], private = true }, { cidrs = ['1.1.1.1'] }]";
    let (any, audit) = ("allow = [{ hosts = ['*'] }]", &*format!("mode = 'audit'\n{named}"));
    for (ceiling, rules, tried, is_inspected) in [
        (None, named, "a.test", true),
        (None, named, "https://a.test:8443", false),
        (None, named, "pinned.test", false),
        (None, named, "corp.test", false),
        (None, named, "1.1.1.1", false),
        (None, any, "a.test", false),
        (None, audit, "a.test", false),
        (Some(any), named, "a.test", true),
        (Some(named), any, "a.test", true),
        (Some(named), audit, "a.test", true),
        (Some(named), any, "pinned.test", false),
        (Some("allow = [{ hosts = ['pinned.test'] }]"), named, "pinned.test", true),
    ] {
        let verdict = with_roots(ceiling, rules).evaluate(&attempt(tried));
        assert_eq!(
            (verdict.outcome, verdict.inspects_http()),
            (Outcome::Allowed, is_inspected),
            "{tried} {rules}"
        );
    }

    assert_verdicts(
        &with_roots(None, named),
        &[
            ("tcp://a.test:443", "denied NotHttp p.toml:2"),
            ("tcp://a.test:80", "denied NotHttp p.toml:2"),
            ("ssh://a.test:443", "allowed p.toml:2"),
            ("tcp://pinned.test:443", "allowed p.toml:2"),
            // No rule is about paths, so no path is too long or ambiguous.
            (&format!("a.test/{}", "%252e".repeat(4000)), "allowed p.toml:2"),
        ],
    );
    let advice = |ceiling, rules| with_roots(ceiling, rules).how_to_splice(&attempt("a.test"));
    assert!(advice(Some(named), any).unwrap().ends_with(r#"for "a.test" in the ceiling `top`"#));
    assert!(advice(Some(named), named).unwrap().ends_with("in the policy `p` and in the ceiling `top`"));
    assert_eq!(advice(None, "allow = [{ hosts = ['a.test'], methods = ['GET'] }]"), None);
}
