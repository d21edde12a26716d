//! Tests of the shipped `api-key` plugin.

use super::*;

async fn api_key(
    config: &str,
    key: &str,
    target: &str,
    headers: &[(&str, &str)],
) -> Result<Request<Body>, String> {
    let grant = grant(&format!("env = 'KEY'\nconfig = {config}"), &[("key", key)]);
    forwarded(&Invocation::new(plugin("api-key"), grant), request(&format!("GET {target}"), headers, ""))
        .await
}

#[tokio::test]
async fn it_sets_its_header_over_whatever_the_guest_sent() {
    let sent = [("authorization", "one"), ("authorization", "two"), ("x-other", "placeholder")];
    for (config, expected) in [
        ("{ header = 'Authorization', prefix = 'Bearer ' }", "Bearer KEY"),
        ("{ username = 'git' }", "Basic Z2l0OktFWQ=="),
        ("{ password = '' }", "Basic S0VZOg=="),
    ] {
        let sent = api_key(config, "KEY", "/", &sent).await.unwrap();
        assert_eq!([values(&sent, "authorization"), values(&sent, "x-other")], [[expected], ["placeholder"]]);
    }
}

#[tokio::test]
async fn it_sets_its_parameter_and_leaves_the_others_unchanged() {
    for (target, expected) in [("/a", "/a?key=K%26%2B"), ("/a?key=x&b=%20+&&key", "/a?b=%20+&&key=K%26%2B")] {
        assert_eq!(api_key("{ query = 'key' }", "K&+", target, &[]).await.unwrap().uri(), expected);
    }
}

#[tokio::test]
async fn it_swaps_the_placeholder_inside_basic_credentials_too() {
    // The base64 texts are `git:placeholder` and `git:KEY`.
    let sent = [("authorization", "Basic Z2l0OnBsYWNlaG9sZGVy"), ("x-key", "a"), ("x-key", "k=placeholder;")];
    let sent = api_key("{ headers = ['X-Key'] }", "KEY", "/", &sent).await.unwrap();
    assert_eq!(values(&sent, "authorization"), ["Basic Z2l0OktFWQ=="]);
    assert_eq!(values(&sent, "x-key"), ["a", "k=KEY;"]);
}

#[tokio::test]
async fn it_swaps_the_placeholder_only_in_headers_that_carry_credentials() {
    let names =
        ["x-api-key", "sec-websocket-protocol", "user-agent", "idempotency-key", "x-amz-meta-api-key"];
    let sent = api_key("{}", "KEY", "/", &names.map(|name| (name, "placeholder"))).await.unwrap();
    assert_eq!(names.map(|name| values(&sent, name)[0] == "KEY"), [true, true, false, false, false]);
}

#[tokio::test]
async fn its_check_refuses_each_header_that_the_host_protects() {
    for name in [
        "host",
        "content-length",
        "content-encoding",
        "transfer-encoding",
        "connection",
        "upgrade",
        "te",
        "porthole-error",
    ] {
        for config in [format!("header = '{name}'"), format!("headers = ['{}']", name.to_uppercase())] {
            let grant = grant(&format!("env = 'KEY'\nconfig = {{ {config} }}"), &[("key", "value")]);
            let error = Invocation::new(plugin("api-key"), grant).check().await.unwrap_err();
            assert!(error.to_string().starts_with("no plugin may set"), "{config}: {error}");
        }
    }
}

#[tokio::test]
async fn no_plugin_can_redirect_or_split_a_request_or_leak_its_secret_in_an_error() {
    assert_eq!(
        api_key("{ header = 'host' }", "change", "/", &[]).await.unwrap_err(),
        "a plugin may not *** `host`"
    );
    assert!(
        api_key("{ header = 'x-key' }", "KEY\r\nHost: b", "/", &[]).await.unwrap_err().contains("line break")
    );
}

#[tokio::test]
async fn an_error_masks_the_secrets_of_earlier_plugins_too() {
    let earlier = Invocation::new(plugin("api-key"), grant("", &[("key", "change")]));
    let grant = grant("config = { header = 'host' }", &[("key", "KEY")]);
    let invocation = Invocation::after(&[earlier], plugin("api-key"), grant);
    let error = forwarded(&invocation, request("GET /", &[], "")).await.unwrap_err();
    assert_eq!(error, "a plugin may not *** `host`");
}

/// Sends `first` through the plugin, and `second` through the cached edits. `None` if they do not apply.
async fn repeated(config: &str, first: Request<Body>, mut second: Request<Body>) -> Option<Request<Body>> {
    let new_grant = || grant(&format!("env = 'KEY'\nconfig = {config}"), &[("key", "the-key")]);
    let own = new_grant();
    let next = Grant { share: Arc::clone(&own.share), memory: Arc::clone(&own.memory), ..new_grant() };
    let [ran, cached] = [own, next].map(|grant| Invocation::new(plugin("api-key"), grant));
    forwarded(&ran, first).await.unwrap();
    if !cached.apply_cached_edits(&mut second) {
        return None;
    }
    let scrubbed = |invocation: &Invocation| {
        Vec::from_iter(invocation.secrets_to_scrub().iter().map(|value| value.expose().to_owned()))
    };
    assert_eq!(scrubbed(&cached), scrubbed(&ran));
    assert!(cached.has_edits_besides(&[]));
    assert!(cached.watches(&http::Response::builder().header("set-cookie", "a=b").body(()).unwrap()));
    Some(second)
}

#[tokio::test]
async fn its_edits_are_repeated_only_where_it_would_make_the_same() {
    let own = ("authorization", "Basic Z2l0OnBsYWNlaG9sZGVy");
    for (line, headers, is_repeated) in [
        ("POST /v2/other?page=2", &[own, ("x-request-id", "2")][..], true),
        ("GET /", &[], false),
        ("GET /", &[("authorization", "Bearer placeholder")], false),
        ("GET /", &[own, own], false),
        ("GET /", &[own, ("x-api-key", "placeholder")], false),
        ("GET /", &[own, ("cookie", "a=porthole-sealed-x")], false),
        ("POST /oauth/token", &[own], false),
        ("POST /v1/LogIn.json", &[own], false),
        ("POST /%74oken", &[own], false),
        ("POST /to\u{212a}en", &[own], false),
        ("PUT /-/user/org.couchdb.user:me", &[own], false),
    ] {
        let sent = repeated("{}", request("GET /", &[own], ""), request(line, headers, "")).await;
        assert_eq!(sent.is_some(), is_repeated, "{line} {headers:?}");
        sent.inspect(|sent| assert_eq!(values(sent, "authorization"), ["Basic Z2l0OnRoZS1rZXk="]));
    }
    for (config, first) in [
        ("{}", "POST /token"),
        ("{}", "GET /authors"),
        ("{ query = 'key' }", "GET /"),
        ("{ json = '/key' }", "GET /"),
        ("{ token_paths = ['/session'] }", "GET /"),
    ] {
        let [first, second] = [first, "GET /"].map(|line| request(line, &[own], ""));
        assert!(repeated(config, first, second).await.is_none(), "{config}");
    }
}

#[tokio::test]
async fn cached_edits_serve_one_sandbox_injection_visitor_and_key() {
    let with_key = |key| grant("config = { header = 'x-key' }", &[("key", key)]);
    let first = with_key("old");
    let (share, memory) = (Arc::clone(&first.share), Arc::clone(&first.memory));
    let same = |key| Grant { share: Arc::clone(&share), memory: Arc::clone(&memory), ..with_key(key) };
    forwarded(&Invocation::new(plugin("api-key"), first), request("GET /", &[], "")).await.unwrap();
    let grants = [
        same("old"),
        same("new"),
        Grant { share: Arc::default(), ..same("old") },
        Grant { memory: Arc::default(), ..same("old") },
        Grant { visitor: Some("alice".into()), ..same("old") },
        Grant { placeholder: Some("other".into()), ..same("old") },
    ];
    let applied = grants.map(|grant| {
        Invocation::new(plugin("api-key"), grant).apply_cached_edits(&mut request("GET /", &[], ""))
    });
    assert_eq!(applied, [true, false, false, false, false, false]);
}

#[tokio::test]
async fn cached_edits_do_not_apply_if_the_key_is_withdrawn_during_the_request() {
    struct Revocable(Mutex<Option<Secret>>);

    impl HostServices for Revocable {
        fn secret(&self, _: &str) -> Option<Secret> {
            self.0.lock().clone()
        }
    }

    let services = Arc::new(Revocable(Mutex::new(Some(Secret::new("the-key".into())))));
    let (share, memory) = (Arc::default(), Arc::default());
    let [first, held] = [(); 2].map(|()| {
        let (share, memory, services) = (Arc::clone(&share), Arc::clone(&memory), Arc::clone(&services));
        let own = grant("config = { header = 'x-key' }", &[("key", "")]);
        Invocation::new(plugin("api-key"), Grant { share, memory, services, ..own })
    });
    forwarded(&first, request("GET /", &[], "")).await.unwrap();
    assert!(held.apply_cached_edits(&mut request("GET /", &[], "")));
    services.0.lock().take();
    assert!(!held.apply_cached_edits(&mut request("GET /", &[], "")));
}
