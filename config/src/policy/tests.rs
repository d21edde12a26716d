use std::net::Ipv4Addr;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::*;
use crate::Host;
use crate::address::Peer;
use crate::log::{Event, Protocol};

const EXAMPLE: &str = include_str!("../../examples/agent.toml");

fn document(name: &str, rules: &str) -> Document {
    let text = if rules.contains("name = ") { rules.into() } else { format!("name = '{name}'\n{rules}") };
    Document { file: format!("{name}.toml"), text }
}

fn parse(rules: &str) -> Result<Policy, Diagnostic> {
    Policy::compile(&document("p", rules), |_| None)
}

fn under(ceiling: Option<&str>, rules: &str) -> Evaluator {
    let ceiling = ceiling.map(|rules| Arc::new(Policy::compile(&document("top", rules), |_| None).unwrap()));
    let policy = Some(Arc::new(parse(rules).unwrap()));
    Evaluator { policy, ceiling, previews: "preview.test".parse().ok(), ..Evaluator::default() }
}

fn evaluator(rules: &str) -> Evaluator {
    under(None, rules)
}

/// `[METHOD] URL [@ADDRESS]`. This machine is 203.0.113.1, and Porthole has its port 7070.
fn attempt(text: &str) -> Attempt {
    let (request, address) =
        text.split_once(" @").map_or((text, None), |(request, at)| (request, at.parse().ok()));
    let (method, url) = request.split_once(' ').unwrap_or(("GET", request));
    let attempt = Attempt::from_url(url, method).unwrap();
    let address = if let Host::Address(address) = attempt.host { Some(address) } else { address };
    let peer =
        address.map(|address| Peer::new(address, &[[203, 0, 113, 1].into()], attempt.port.get() == 7070));
    Attempt { peer, ..attempt }
}

fn in_short(verdict: &Verdict) -> String {
    let cause = verdict.cause().map(|cause| format!("{cause:?}"));
    let parts =
        [Some(verdict.outcome.to_string()), cause, verdict.rule.as_ref().map(SourceLocation::to_string)];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_verdicts(evaluator: &Evaluator, table: &[(&str, &str)]) {
    for (tried, expected) in table {
        assert_eq!(in_short(&evaluator.evaluate(&attempt(tried))), *expected, "{tried}");
    }
}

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
fn a_path_is_refused_only_where_another_reading_changes_the_verdict() {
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
fn a_method_is_judged_as_a_server_may_take_it() {
    let evaluator =
        evaluator("[[allow]]\nhosts = ['a.test']\n[[deny]]\nhosts = ['a.test']\nmethods = ['delete']");
    let passes = |method, overrides: &[&str]| {
        let overrides = overrides.iter().map(ToString::to_string).collect();
        let content = RequestLine { overrides, ..RequestLine::new(method, "/") }.into();
        evaluator.evaluate(&Attempt { content, ..attempt("a.test") }).passes()
    };
    assert!(passes("POST", &["PUT"]));
    assert!(
        !passes("DELETE", &[])
            && !passes("delete", &[])
            && !passes("POST", &["Delete"])
            && !passes("POST", &["PUT", "GET"])
    );
}

#[test]
fn for_a_guest_without_roots_tls_is_ended_only_where_a_rule_must_read_requests() {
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

#[test]
fn only_http_passes_on_the_web_ports_and_the_listed_ports_of_an_injection() {
    let evaluator = evaluator(
        "allow = [{ hosts = ['*.test'], ports = [443, 7000] }]
         inject = [{ hosts = ['any.test'], plugin = 'p' }, { hosts = ['listed.test'], ports = [7000], plugin = 'p' }]",
    );
    assert_verdicts(
        &evaluator,
        &[
            ("tcp://any.test:443", "denied NotHttp p.toml:3"),
            ("ssh://any.test:443", "allowed p.toml:2"),
            ("tcp://any.test:7000", "allowed p.toml:2"),
            ("tcp://listed.test:7000", "denied NotHttp p.toml:3"),
            ("ssh://listed.test:7000", "denied NotHttp p.toml:3"),
        ],
    );
}

#[test]
fn an_injection_that_cannot_work_is_an_error_but_still_loads() {
    for (rule, injection, error) in [
        ("", "env = ['KEY', 'PATH']", Some("`env` cannot be PATH")),
        ("", "env = 'https_proxy'", Some("`env` cannot be https_proxy")),
        ("", "env = 'LD_API_KEY'", None),
        ("ports = [443, 5432]", "ports = [443, 5432]", Some("port 5432 of \"a.test\" is for PostgreSQL")),
        ("ports = [22, 6379]", "", Some("port 6379 of \"a.test\" is for Redis")),
        ("ports = [22, 443]", "", None),
        ("ports = ['1-65535']", "ports = ['1-9999']", None),
        ("ports = [5432]\ninspect = true", "ports = [5432]", None),
    ] {
        let text = format!(
            "[[allow]]\nhosts = ['a.test']\n{rule}\n[[inject]]\nhosts = ['a.test']\nplugin = 'p'\n{injection}"
        );
        let found = parse(&text).unwrap().errors().next().map(|diagnostic| diagnostic.message);
        assert_eq!(found.is_some(), error.is_some(), "{text}: {found:?}");
        assert!(found.unwrap_or_default().contains(error.unwrap_or_default()), "{text}");
    }
}

#[test]
fn what_is_near_needs_a_rule_that_says_so() {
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
fn a_ceiling_caps_reach_and_limits() {
    let evaluator = under(
        Some(
            "[limits]\nconnections = 10\nconnections_per_second = 4000\nbytes_per_second = '1MB'\n[[allow]]\nhosts = ['*']",
        ),
        "[limits]\nconnections = 20\ndns_queries_per_second = '7'\n[[allow]]\nhosts = ['a.test']\nprivate = true",
    );
    assert_verdicts(&evaluator, &[("a.test @10.0.0.1", "denied Ceiling top.toml:6")]);
    let expected = EffectiveLimits {
        connections: 10,
        connections_per_second: 500,
        dns_queries_per_second: 7,
        bytes_per_second: Some(1_000_000),
    };
    assert_eq!(evaluator.limits(), expected);
}

#[test]
fn a_carried_name_can_deny_traffic_to_an_allowed_address() {
    let evaluator =
        evaluator("[[allow]]\nhosts = ['a.test']\ncidrs = ['1.1.1.1']\n[[deny]]\nhosts = ['bad.test']");
    let attempt_for = |name: &str| {
        let attempt = evaluator.attempt_for(
            name.parse().unwrap(),
            Some([1, 1, 1, 1].into()),
            Transport::Tcp,
            Port::HTTPS,
        );
        (attempt.host.to_string(), evaluator.evaluate(&attempt).passes())
    };
    assert_eq!(
        ["a.test", "b.test", "bad.test"].map(attempt_for),
        [("a.test".into(), true), ("1.1.1.1".into(), true), ("bad.test".into(), false)]
    );
}

#[test]
fn only_a_name_on_the_default_ports_gets_its_real_address() {
    let addressing = ["github.com", "db.corp.example", "time.example.com"]
        .map(|name| evaluator(EXAMPLE).addressing(&name.parse().unwrap()));
    assert_eq!(addressing, [Addressing::Real, Addressing::Synthetic, Addressing::Synthetic]);
}

#[test]
fn includes_are_gathered_once_and_a_circle_is_refused() {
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
    let circle = Policy::compile(&document("p", "include = ['loop']"), stored).unwrap_err();
    assert_eq!(circle.to_string(), "loop.toml:2: policies include one another in a circle: p, loop, p");
}

#[test]
fn injections_run_once_each_in_the_order_written_and_allow_nothing() {
    let evaluator = evaluator(
        "inject = [{ hosts = ['*.test'], plugin = 'one' }, { hosts = ['a.test', '*.test'], plugin = 'two' },
         { hosts = ['a.test'], ports = [8443], plugin = 'three' }]",
    );
    let found = evaluator.injections(&attempt("a.test"));
    assert_eq!(
        found.iter().map(|injection| injection.setup.plugin.as_str()).collect::<Vec<_>>(),
        ["one", "two"]
    );
    assert_verdicts(&evaluator, &[("a.test", "denied Host")]);
}

#[test]
fn a_file_as_people_save_it_is_read_like_a_clean_one() {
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
fn a_fault_has_its_line() {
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
            "2: `methods`, `paths` and `inspect` go with `hosts`",
        ),
        ("[[allow]]\nhosts = ['a.test']\nprotocol = 'udp'", "2: missing key `ports`"),
        (
            "[[deny]]\nhosts = ['a.test']\nprivate = true",
            "2: `private` and `inspect` belong in an [[allow]] rule",
        ),
        (
            "[[allow]]\nhosts = ['a.test']\nmode = 'audit'",
            "4: `mode` belongs at the top, above the first table",
        ),
        (
            "[allow]\nhosts = ['a.test']",
            "2: invalid type: table, expected a list in [brackets]; a rule starts with two",
        ),
        ("include = [\n'gihub']", "3: `gihub` is no preset"),
        ("[limits]\nconnections = 0", "3: expected a number from 1 to 8192"),
        ("[[inject]]\nhosts = ['*']\nplugin = 'p'\nsecrets = { k = 's' }", "2: an injection for \"*\""),
        (&huge, "2: the policy passes its limit here"),
    ] {
        let message = parse(rules).unwrap_err().to_string();
        assert!(message.starts_with(&format!("p.toml:{expected}")), "{message}");
    }
}

#[test]
fn what_can_never_work_is_warned_of() {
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

#[test]
fn a_learned_policy_is_short_and_leaves_out_what_was_refused_on_purpose() {
    let auditor = evaluator(
        "mode = 'audit'\n[[allow]]\nhosts = ['in.test']\nprivate = true\n[[deny]]\nhosts = ['bad.test']",
    );
    let tried = [
        "b.test",
        "http://a.test/x",
        "ssh://git.test",
        "git.test",
        "in.test @10.0.0.1",
        "udp://1.1.1.1:123",
        "bad.test",
        "near.test @10.0.0.2",
    ];
    let mut events = Vec::from(tried.map(|tried| {
        let attempt = attempt(tried);
        let mut event =
            Event::of(if tried.starts_with("udp") { Protocol::Udp } else { Protocol::Tcp }, &attempt);
        event.address = attempt.peer.map(|peer| peer.address);
        event.set_verdict(&auditor.evaluate(&attempt));
        event
    }));
    for name in ["c.test", "git.test", "\"]\nmode = 'audit"] {
        events.push(Event { cause: Some(Cause::Host), ..Event::new(Protocol::Dns, Some(name.into()), None) });
    }
    let learned = learn(&"p".parse().unwrap(), &events);
    assert_eq!(learned.matches("[[allow]]").count(), 4, "{learned}");
    assert!(
        learned.contains(r#"hosts = ["a.test", "b.test", "c.test"]"#) && learned.contains("#   bad.test: "),
        "{learned}"
    );
    assert_eq!(
        tried.map(|tried| evaluator(&learned).evaluate(&attempt(tried)).passes()),
        [true, true, true, true, true, true, false, false]
    );
}

const HOSTS: [&str; 8] = ["test", "a.test", "b.test", "a.a.test", "ba.test", "1.0.0.1", "1.0.1.1", "2.0.0.1"];
const PATTERNS: [&str; 6] = ["*", "*.test", "*.a.test", "test", "a.test", "a.a.test"];
const CIDRS: [&str; 4] = ["0.0.0.0/0", "1.0.0.0/16", "1.0.1.0/24", "2.0.0.1/32"];
const RANGES: [(u16, u16); 4] = [(22, 22), (443, 443), (20, 80), (80, 500)];
const PATHS: [&str; 3] = ["/a/**", "/a/b", "/c"];

#[derive(Debug, Clone)]
struct ModelRule {
    deny: bool,
    places: Vec<&'static str>,
    ranges: Vec<(u16, u16)>,
    path: Option<&'static str>,
}

impl ModelRule {
    fn is_of_cidrs(&self) -> bool {
        self.places[0].contains('/')
    }

    fn covers(&self, host: &str, port: u16, path: &str) -> bool {
        let fits = |pattern: &&str| match (pattern.parse::<ipnet::Ipv4Net>(), host.parse::<Ipv4Addr>()) {
            (Ok(network), Ok(address)) => network.contains(&address),
            (Err(_), Err(_)) => {
                pattern.strip_prefix('*').map_or(*pattern == host, |tail| host.ends_with(tail))
            }
            _ => false,
        };
        self.places.iter().any(fits)
            && self.ranges.iter().any(|(first, last)| (first..=last).contains(&&port))
            && self
                .path
                .is_none_or(|own| own.strip_suffix("**").map_or(own == path, |start| path.starts_with(start)))
    }
}

fn model_policy() -> impl Strategy<Value = Vec<ModelRule>> {
    let of_hosts =
        (subsequence(PATTERNS.to_vec(), 1..3), prop::option::weighted(0.3, select(PATHS.to_vec())));
    let places = prop_oneof![of_hosts, (subsequence(CIDRS.to_vec(), 1..3), Just(None))];
    let rule = (prop::bool::weighted(0.3), places, subsequence(RANGES.to_vec(), 1..3));
    prop::collection::vec(
        rule.prop_map(|(deny, (places, path), ranges)| ModelRule { deny, places, ranges, path }),
        0..8,
    )
}

fn text_of(rules: &[ModelRule]) -> String {
    let text = |rule: &ModelRule| {
        let (table, key) =
            (if rule.deny { "deny" } else { "allow" }, if rule.is_of_cidrs() { "cidrs" } else { "hosts" });
        let ports: Vec<_> = rule.ranges.iter().map(|(first, last)| format!("{first}-{last}")).collect();
        let path = rule.path.map(|path| format!("paths = [{path:?}]\n")).unwrap_or_default();
        format!("[[{table}]]\n{key} = {:?}\nports = {ports:?}\n{path}", rule.places)
    };
    rules.iter().map(text).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_evaluator_dns_and_the_firewall_agree_with_reading_every_rule(
        own in model_policy(),
        ceiling in prop::option::of(model_policy()),
    ) {
        let evaluator = under(ceiling.as_deref().map(text_of).as_deref(), &text_of(&own));
        let openings = evaluator.openings().openings;
        for (host, number, path) in HOSTS.iter().flat_map(|host| {
            [19, 22, 80, 81, 443].into_iter().flat_map(move |port| ["/a/b", "/a/c", "/c"].map(|path| (*host, port, path)))
        }) {
            let allows = |rules: &Vec<ModelRule>| {
                let said = |deny| rules.iter().any(|rule| rule.deny == deny && rule.covers(host, number, path));
                said(false) && !said(true)
            };
            let expected = allows(&own) && ceiling.as_ref().is_none_or(allows);
            let attempt = attempt(&format!("https://{host}:{number}{path}"));
            prop_assert_eq!(evaluator.evaluate(&attempt).passes(), expected, "{}:{}{}", host, number, path);

            let address = host.parse().unwrap_or(crate::link::SYNTHETIC_NETWORK);
            let is_open = openings.iter().any(|opening| {
                opening.ports.contains(attempt.port) && opening.addresses.iter().any(|(first, last)| (first..=last).contains(&&address))
            });
            match attempt.host.name() {
                Some(name) => prop_assert!(!expected || (is_open && evaluator.evaluate_lookup(name).passes())),
                None => prop_assert_eq!(is_open, expected),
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
