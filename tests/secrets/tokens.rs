//! OAuth 2.0, against a server that checks each grant and has single-use refresh tokens.

use serde_json::json;

use super::*;

const WHOAMI: &str = "curl -fsS https://model.example.test/whoami";

fn oauth2(secrets: &str, grant: &str, query: &str) -> String {
    format!(
        "[[inject]]\nhosts = ['model.example.test']\nplugin = 'oauth2'\nfetch = ['auth.example.test']\n{secrets}
         config = {{ grant = '{grant}', client_id = 'agent', scopes = ['a', 'b'], token_url = 'https://auth.example.test/token{query}' }}\n"
    )
}

fn set_service_account(world: &World) {
    let key = shell(&format!("openssl pkey -in {:?}", world.path("rsa.pem"))).ok();
    world.set_secret(
        "account",
        &format!(
            "{:#}",
            json!({ "type": "service_account", "client_email": "robot@example.test", "private_key": key })
        ),
    );
}

fn assert_no_token_shows(agent: &Sandbox<'_>, output: &str) {
    let tokens = grants()["tokens"].clone();
    tokens
        .as_array()
        .unwrap()
        .iter()
        .for_each(|token| assert_nowhere(agent, token.as_str().unwrap(), output));
}

#[test]
fn fifty_calls_at_once_cause_one_refresh() {
    let world = World::start();
    let _apis = apis(&world);
    let agent =
        with_tools(&world, &oauth2("secrets = { client_secret = 'example' }", "client_credentials", ""));
    let fifty =
        || agent.sh(&format!("{WHOAMI}'?[1-50]' --no-progress-meter --parallel --parallel-immediate")).ok();
    let output = fifty();
    assert_eq!(
        output.matches(r#""grant": {"type": "client_credentials", "scope": "a b"}"#).count(),
        50,
        "{output}"
    );
    assert_eq!(grants()["grants"].as_array().unwrap().len(), 1);
    world.wait_for_log_entry(json!({ "host": "auth.example.test", "plugin": "oauth2", "status": 200 }));

    // Setting the secret invalidates the access token that was obtained with the old value.
    world.set_secret("example", API_KEY);
    assert_no_token_shows(&agent, &(output + &fifty()));
    assert_eq!(grants()["grants"].as_array().unwrap().len(), 2);
}

#[test]
fn a_rotated_refresh_token_is_stored_durably_and_never_used_twice() {
    let mut world = World::start();
    let _apis = apis(&world);
    world.set_secret("refresh", "first-refresh-token");
    let secrets =
        "secrets = { client_secret = 'example', refresh_token = 'refresh' }\nwritable = ['refresh_token']";
    // Each token has a lifetime of zero, so that every request refreshes.
    let injection = oauth2(secrets, "refresh_token", "?lifetime=0");
    let agent = with_tools(&world, &injection);
    world.write("other.toml", &format!("name = 'other'\n{ALLOW}{injection}"));
    world.cli("policy apply other.toml").ok();
    let other = world.create("other", Driver::Process, "--policy other", "");
    let racing = [&agent, &other].map(|sandbox| {
        sandbox.exec(&format!("{WHOAMI}'?[1-3]' --no-progress-meter --parallel --fail-early")).in_background()
    });
    assert_eq!(racing.map(|mut racer| racer.wait()), [Some(0); 2]);

    world.end(rustix::process::Signal::TERM);
    world.up();
    let agent = world.sandbox("agent");
    let output = agent.sh(WHOAMI).ok();
    assert_eq!(grants()["grants"].as_array().unwrap().len(), 7);

    world.set_secret("refresh", "first-refresh-token");
    let output = output + &agent.curl("https://model.example.test/whoami").ok();
    assert!(output.contains("plugin_failed") && world.read("log").contains("invalid_grant"), "{output}");
    assert_nowhere(&agent, "first-refresh-token", &output);
    assert_no_token_shows(&agent, &output);
}

#[test]
fn a_service_account_signs_its_assertion_and_the_ceiling_applies_to_plugin_fetches() {
    let world = World::start();
    let _apis = apis(&world);
    set_service_account(&world);
    let agent =
        with_tools(&world, &oauth2("secrets = { service_account = 'account' }", "jwt_bearer", "?lifetime=0"));
    let grant = &agent.sh(WHOAMI).json()["grant"];
    assert_eq!(json!([grant["iss"], grant["scope"]]), json!(["robot@example.test", "a b"]));

    world.write("top.toml", "name = 'top'\n[[allow]]\nhosts = ['model.example.test']");
    world.cli("policy apply top.toml").ok();
    world.cli("policy ceiling top").ok();
    assert_contains(&agent.curl("https://model.example.test/whoami").ok(), "plugin_failed");
    world.wait_for_log_entry(json!({ "host": "auth.example.test", "plugin": "oauth2", "cause": "ceiling" }));
}

#[test]
fn a_service_account_sends_no_empty_scope_and_gets_id_tokens_for_a_target_audience() {
    let world = World::start();
    let _apis = apis(&world);
    set_service_account(&world);
    let injection = |settings: &str, query: &str| {
        oauth2("secrets = { service_account = 'account' }", "jwt_bearer", query)
            .replace("scopes = ['a', 'b']", settings)
    };
    let agent = with_tools(&world, &injection("scopes = []", ""));
    let grant = &agent.sh(WHOAMI).json()["grant"];
    assert_eq!((grant["iss"].as_str(), grant.get("scope")), (Some("robot@example.test"), None));

    // Only an ID token's own `exp` says whether it can be used again.
    let audience = "target_audience = 'https://run.example.test'";
    for (query, grants_so_far) in [("", 2), ("?lifetime=0", 4)] {
        world.apply(&format!("{ALLOW}{}", injection(audience, query)));
        let [_, seen] = [(); 2].map(|()| agent.sh(WHOAMI).json());
        assert_eq!(seen["grant"]["target_audience"], "https://run.example.test");
        assert_eq!(seen["grant"].get("scope"), None);
        assert_eq!(grants()["grants"].as_array().unwrap().len(), grants_so_far);
        assert_no_token_shows(&agent, &seen.to_string());
    }

    for (rules, reason) in [
        (injection(&format!("scopes = ['a'], {audience}"), ""), "only one of `scopes` and `target_audience`"),
        (
            injection("scopes = ['']", "").replace("auth.example.test", "oauth2.googleapis.com"),
            "Google needs `scopes`",
        ),
    ] {
        world.write("bad.toml", &format!("name = 'bad'\n{rules}"));
        world.cli("policy apply bad.toml").refused(reason);
    }
}

#[test]
fn a_token_endpoint_is_not_called_again_before_its_retry_after() {
    let world = World::start();
    let _apis = apis(&world);
    let agent = with_tools(
        &world,
        &oauth2("secrets = { client_secret = 'example' }", "client_credentials", "?busy=5"),
    );
    eventually("a token is issued", || agent.sh(WHOAMI).status == 0);
    let calls: Vec<f64> = serde_json::from_value(grants()["token_calls"].clone()).unwrap();
    assert!(calls.len() == 2 && calls[1] - calls[0] >= 5.0, "{calls:?}");
    assert_contains(&world.read("log"), "answered 429, and asked for a wait of 5 s");
}
