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
