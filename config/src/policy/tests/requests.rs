//! Rules that filter by method and path.

use super::*;

#[test]
fn a_path_is_ambiguous_only_if_another_interpretation_changes_the_verdict() {
    let evaluator = evaluator(
        "[[allow]]\nhosts = ['a.test']\npaths = ['/repos/acme/**', '/p/*/x', '/npm/@s%2fn', '/café']
         [[deny]]\nhosts = ['a.test']\npaths = ['/repos/acme/secret/**', '/repos/acme/keys']",
    );
    let allowed = "/repos/acme/a%2Fb /repos/acme/a//b /repos/acme/a/../b /repos/acme/a;b /repos/acme/%zz \
                   /repos/acme/.git /p/a%20b/x /npm/@s%2Fn /caf%c3%a9";
    let ambiguous = "/repos/acme/../other /repos/acme/%2e%2e/other /repos/acme/..%2Fother /repos/acme/%252e%252e/o \
                     /repos/acme/..;/other /repos/acme/..\\other /repos/acme/%73ecret/a /repos/acme//secret/a \
                     /repos/acme/./keys /repos/acme/keys%00.png /repos/acme/keys;a /repos/acme/a//../../b /p/a%2Fb/x";
    let denied = "/repos/acme/secret /repos/acme/SECRET/a /repos/acme/keys/";
    for (paths, expected) in [
        (allowed, None),
        (ambiguous, Some(Cause::AmbiguousRequest)),
        (denied, Some(Cause::DenyRule)),
        ("/repos/%61cme/a /repos/acme /", Some(Cause::Request)),
    ] {
        for path in paths.split_whitespace() {
            assert_eq!(evaluator.evaluate(&attempt(&format!("a.test{path}"))).cause(), expected, "{path}");
        }
    }
}

#[test]
fn method_case_and_override_headers_cannot_evade_a_deny_rule() {
    let evaluator =
        evaluator("[[allow]]\nhosts = ['a.test']\n[[deny]]\nhosts = ['a.test']\nmethods = ['delete']");
    let passes = |method, overrides: &[&str]| {
        let overrides = overrides.iter().map(ToString::to_string).collect();
        let content = RequestLine { overrides, ..RequestLine::new(method, "/") }.into();
        is_forwarded(&evaluator.evaluate(&Attempt { content, ..attempt("a.test") }))
    };
    assert!(passes("POST", &["PUT"]));
    assert!(
        !passes("DELETE", &[])
            && !passes("delete", &[])
            && !passes("POST", &["Delete"])
            && !passes("POST", &["PUT", "GET"])
    );
}
