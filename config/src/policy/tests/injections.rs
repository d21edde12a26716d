//! Which injections run, and what they require of traffic.

use super::*;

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
fn injections_run_once_each_in_the_order_written_and_allow_nothing() {
    let evaluator = evaluator(
        "inject = [{ hosts = ['*.test'], plugin = 'one' }, { hosts = ['a.test', '*.test'], plugin = 'two' },
         { hosts = ['a.test'], ports = [8443], plugin = 'three' }]",
    );
    let found = evaluator.injections(&attempt("a.test"));
    assert_eq!(
        found.iter().map(|injection| injection.setup.as_ref().unwrap().plugin.as_str()).collect::<Vec<_>>(),
        ["one", "two"]
    );
    assert_verdicts(&evaluator, &[("a.test", "denied Host")]);
}
