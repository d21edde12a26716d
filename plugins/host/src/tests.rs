use std::sync::LazyLock;

use http::request::Parts;
use porthole_config::document::Document;
use porthole_config::policy::Policy;

use super::*;

static PLUGINS: LazyLock<Plugins> = LazyLock::new(|| {
    // Grows its memory a page at a time, and traps if it gets past the limit or is stopped short of it.
    let glutton = format!(
        "(loop (br_if 0 (i32.and (i32.ne (memory.grow (i32.const 1)) (i32.const -1)) (i32.lt_u (memory.size) (i32.const 2000)))))
         (if (i32.ne (memory.size) (i32.const {})) (then unreachable))",
        MEMORY_LIMIT / 65536
    );
    let odd = [
        ("loops", component("(loop (br 0))")),
        ("traps", component("unreachable")),
        ("glutton", component(&glutton)),
        ("garbage", &b"not wasm"[..]),
    ];
    Plugins::of(&[&SHIPPED[..], &odd].concat()).unwrap()
});

/// A plugin whose two exports run `body` and then succeed.
fn component(body: &str) -> &'static [u8] {
    let text = format!(
        r#"(component
            (import "porthole:plugin/http@0.1.0" (instance $http (export "request" (type (sub resource)))))
            (alias export $http "request" (type $request))
            (core module $module
                (memory (export "memory") 1)
                (func $check (export "check") (result i32) {body} (i32.const 0))
                (func (export "on-request") (param i32) (result i32) (call $check)))
            (core instance $core (instantiate $module))
            (alias core export $core "memory" (core memory $memory))
            (func (export "check") (result (result (error string)))
                (canon lift (core func $core "check") (memory $memory)))
            (func (export "on-request") (param "request" (borrow $request)) (result (result (error string)))
                (canon lift (core func $core "on-request") (memory $memory))))"#
    );
    wat::parse_str(text).unwrap().leak()
}

fn policy(injection: &str) -> Policy {
    let text = format!("name = 'p'\n[[inject]]\nhosts = ['api.test']\n{injection}");
    Policy::link(&Document { file: "p.toml".into(), text }, |_| None).unwrap()
}

async fn check(injection: &str) -> Result<(), Error> {
    PLUGINS.check(policy(injection).injections().next().unwrap().1).await
}

async fn api_key(config: &str, key: &str, headers: &[(&str, &str)]) -> Result<Parts, Error> {
    let policy = policy(&format!("plugin = 'api-key'\nsecrets = {{ key = 's' }}\nconfig = {config}"));
    let grant = Grant {
        injection: policy.injections().next().unwrap().1,
        secrets: [("key".into(), Secret::new(key.into()))].into(),
        placeholder: Some("PLACE"),
    };
    let request =
        headers.iter().fold(http::Request::builder(), |request, (name, value)| request.header(*name, *value));
    PLUGINS.on_request(grant, request.body(()).unwrap().into_parts().0).await
}

fn values<'a>(head: &'a Parts, name: &str) -> Vec<&'a str> {
    head.headers.get_all(name).iter().map(|value| value.to_str().unwrap()).collect()
}

#[tokio::test]
async fn api_key_sets_its_header_over_whatever_the_guest_sent() {
    let sent = [("authorization", "one"), ("authorization", "two"), ("x-other", "PLACE")];
    let head = api_key("{ header = 'Authorization', prefix = 'Bearer ' }", "KEY", &sent).await.unwrap();
    assert_eq!(values(&head, "authorization"), ["Bearer KEY"]);
    assert_eq!(values(&head, "x-other"), ["PLACE"]);
}

#[tokio::test]
async fn api_key_swaps_the_placeholder_inside_basic_credentials_too() {
    // git:PLACE, and git:KEY
    let sent = [("authorization", "Basic Z2l0OlBMQUNF"), ("x-key", "a"), ("x-key", "k=PLACE;")];
    let head = api_key("{}", "KEY", &sent).await.unwrap();
    assert_eq!(values(&head, "authorization"), ["Basic Z2l0OktFWQ=="]);
    assert_eq!(values(&head, "x-key"), ["a", "k=KEY;"]);
}

#[tokio::test]
async fn a_plugin_cannot_redirect_or_split_a_request() {
    let refusal = |outcome: Result<Parts, Error>| outcome.unwrap_err().to_string();
    assert_eq!(refusal(api_key("{ header = 'host' }", "KEY", &[]).await), "a plugin may not change `host`");
    assert!(refusal(api_key("{ header = 'x-key' }", "KEY\r\nHost: b", &[]).await).contains("line break"));
}

#[tokio::test]
async fn a_plugins_words_never_hold_its_secret() {
    let error = api_key("{ header = 'host' }", "change", &[]).await.unwrap_err();
    assert_eq!(error.to_string(), "a plugin may not *** `host`");
}

#[tokio::test]
async fn a_plugin_checks_its_own_settings() {
    for (injection, expected) in [
        ("env = 'KEY'", "it needs a secret"),
        ("secrets = { key = 's' }", "it needs `env`"),
        ("secrets = { key = 's' }\nconfig = { heder = 'a' }", "unknown field `heder`, expected"),
    ] {
        let error = check(&format!("plugin = 'api-key'\n{injection}")).await.unwrap_err();
        assert!(error.to_string().starts_with(expected), "{error}");
    }
    assert_eq!(check("plugin = 'api-key'\nsecrets = { key = 's' }\nenv = 'KEY'").await, Ok(()));
}

#[tokio::test]
async fn a_plugin_that_loops_is_stopped_and_holds_up_no_other() {
    PLUGINS.prepare(&"glutton".parse().unwrap()).await.unwrap();
    PLUGINS.prepare(&"loops".parse().unwrap()).await.unwrap();
    let mut looping = std::pin::pin!(check("plugin = 'loops'"));
    tokio::select! {
        biased;
        outcome = &mut looping => panic!("the loop kept the thread: {outcome:?}"),
        outcome = check("plugin = 'glutton'") => assert_eq!(outcome, Ok(())),
    }
    assert_eq!(looping.await, Err(Error::TooSlow));
}

#[tokio::test]
async fn memory_ends_at_the_limit() {
    assert_eq!(check("plugin = 'glutton'").await, Ok(()));
}

#[tokio::test]
async fn what_is_no_working_plugin_fails_closed() {
    assert!(matches!(check("plugin = 'traps'").await, Err(Error::Crashed(_))));
    assert!(matches!(check("plugin = 'garbage'").await, Err(Error::Invalid(_))));
    assert!(matches!(check("plugin = 'absent'").await, Err(Error::Unknown(_))));
}
