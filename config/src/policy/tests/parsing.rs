//! Policy files: includes, errors and warnings.

use super::*;

#[test]
fn includes_are_resolved_once_and_a_cycle_is_refused() {
    let stored = |name: &Name| match name.as_str() {
        "base" => {
            Some(document("base", "mode = 'audit'\ninclude = ['models']\n[[deny]]\nhosts = ['api.x.ai']"))
        }
        "github" => Some(document("github", "include = ['github', 'base']\n[[allow]]\nhosts = ['ghcr.io']")),
        "loop" => Some(document("loop", "include = ['p']")),
        _ => None,
    };
    let policy = Policy::compile(&document("p", "include = ['base', 'github']"), stored).unwrap();
    let policy = Some(Arc::new(Policy::from_sources(policy.sources()).unwrap()));
    assert_verdicts(
        &Evaluator { policy, ..evaluator("") },
        &[
            ("api.anthropic.com", "allowed preset/anthropic.toml:3"),
            ("api.x.ai", "denied DenyRule base.toml:4"),
            ("ghcr.io", "allowed github.toml:3"),
            ("github.com", "allowed preset/github.toml:4"),
        ],
    );
    let cycle = Policy::compile(&document("p", "include = ['loop']"), stored).unwrap_err();
    assert_eq!(cycle.to_string(), "loop.toml:2: policies include one another in a cycle: p, loop, p");
}

#[test]
fn byte_order_mark_crlf_and_case_do_not_matter() {
    let saved = "\u{feff}name = 'p'\r\n\r\n[[allow]]\r\nhosts = ['API.Example.COM.', '*.Bücher.example']\r\n\
                 ports = ['8443']\r\nmethods = ['get']\r\nprotocol = 'TCP'\r\n";
    assert_verdicts(
        &evaluator(saved),
        &[
            ("https://api.example.com:8443", "allowed p.toml:3"),
            ("https://a.xn--bcher-kva.example:8443", "allowed p.toml:3"),
        ],
    );
}

#[test]
fn an_error_names_its_line() {
    let many = |what: &str| {
        (1..=100).map(|n| format!("'{}',", what.replace('N', &n.to_string()))).collect::<String>()
    };
    let huge = format!(
        "[[allow]]\nhosts = [{}]\nports = [{}]\npaths = [{}]",
        many("hN.test"),
        many("N"),
        many("/N")
    );
    for (rules, expected) in [
        ("[[allow]]\nhost = ['a.test']", "3: unknown key `host`; the nearest known one is `hosts`"),
        ("[[allow]]\nhosts = [\n'a.test',\n'https://b.test']", "5: \"https://b.test\" is not a host name"),
        ("[[allow]]\nhosts = []", "3: expected at least one entry"),
        ("[[allow]]\nhosts = ['a.test']\nports = [70000]", "4: \"70000\" is not a port"),
        ("[[allow]]\nhosts = ['a.test']\nports = ['9-1']", "4: \"9-1\" runs backwards"),
        ("\n[[allow]]\nports = [1]", "3: missing key `hosts` or `cidrs`"),
        (
            "[[allow]]\ncidrs = ['10.0.0.5/8']",
            "3: \"10.0.0.5/8\" starts inside its range: write \"10.0.0.0/8\"",
        ),
        ("[[allow]]\nhosts = ['a.test']\npaths = ['a/b']", "4: \"a/b\" is not a path: write \"/a/b\""),
        ("[[allow]]\nhosts = ['a.test']\npaths = ['/a?b=1']", "4: \"/a?b=1\" is not a path"),
        ("[[allow]]\nhosts = ['a.test']\npaths = ['/a**']", "4: \"/a**\" has a misplaced **"),
        ("[[allow]]\nhosts = ['a.test']\nmethods = ['*']", "4: \"*\" is not a method"),
        (
            "[[allow]]\ncidrs = ['1.1.1.1']\nmethods = ['GET']",
            "2: `methods`, `paths`, `inspect` and the other keys for HTTP go with `hosts`",
        ),
        ("[[allow]]\nhosts = ['a.test']\nprotocol = 'udp'", "2: missing key `ports`"),
        (
            "[[deny]]\nhosts = ['a.test']\nprivate = true",
            "2: `private` and `inspect` belong in an [[allow]] or [[ask]] rule",
        ),
        (
            "[[allow]]\nhosts = ['a.test']\nmode = 'audit'",
            "4: `mode` belongs at the top, above the first table",
        ),
        (
            "[allow]\nhosts = ['a.test']",
            "2: invalid type: table, expected a list in [brackets]; a rule starts with two",
        ),
        ("include = [\n'gihub']", "3: `gihub` is not a preset"),
        ("[limits]\nconnections = 0", "3: expected a number from 1 to 8192"),
        ("[[inject]]\nhosts = ['*']\nplugin = 'p'\nsecrets = { k = 's' }", "2: an injection for \"*\""),
        (&huge, "2: the policy exceeds its limit here"),
    ] {
        let message = parse(rules).unwrap_err().to_string();
        assert!(message.starts_with(&format!("p.toml:{expected}")), "{message}");
    }
}

#[test]
fn rules_and_injections_that_can_never_apply_get_warnings() {
    let warnings =
        |rules: &str| parse(rules).unwrap().warnings().iter().map(Diagnostic::to_string).collect::<String>();
    let (a, inject) = ("[[allow]]\nhosts = ['a.b.test']\n", "[[inject]]\nplugin = 'p'\nhosts = ");
    for (rules, expected) in [
        (
            format!("{a}[[deny]]\nhosts = ['*.test']"),
            "p.toml:2: for \"a.b.test\", this rule can never match: the rule at p.toml:4",
        ),
        (format!("{a}paths = ['/a/*']\n[[deny]]\nhosts = ['*']\npaths = ['/a/**']"), "can never match"),
        (format!("{a}paths = ['/a/{{id}}']"), "write * for any one segment"),
        (format!("{a}paths = ['/a/../b']"), "can never match"),
        (format!("{a}methods = ['GTE']"), "did you mean GET?"),
        (format!("{a}ports = [53]"), "answers port 53 itself"),
        (
            format!("{a}methods = ['GET']\n[[allow]]\nhosts = ['*.b.test']"),
            "narrow nothing: the rule at p.toml:5",
        ),
        ("[[allow]]\ncidrs = ['10.1.0.0/16']\n[[deny]]\ncidrs = ['10.0.0.0/8']".into(), "can never match"),
        ("[[allow]]\ncidrs = ['2001:db8::/32']".into(), "guests have only IPv4"),
        (format!("{a}{inject}['b.test']"), "p.toml:4: \"b.test\" is not allowed"),
        (format!("{a}ports = [80]\n{inject}['a.b.test']"), "needs `plaintext = true`"),
    ] {
        assert!(warnings(&rules).contains(expected), "{rules}\n{}", warnings(&rules));
    }
    let sound = [
        format!("{a}[[deny]]\nhosts = ['*.test']\nports = [80]\n{inject}['*.b.test']"),
        format!("{a}paths = ['/a/**']\n[[deny]]\nhosts = ['*']\npaths = ['/a/*']"),
        EXAMPLE.into(),
    ];
    for rules in sound.iter().map(String::as_str).chain(PRESETS.map(|(_, text)| text)) {
        assert_eq!(warnings(rules), "", "{rules}");
    }
}
