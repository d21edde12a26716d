//! Which requests get a key injected, and which do not.

use serde_json::json;

use super::*;

#[test]
fn a_key_goes_only_to_its_host_and_only_over_verified_tls() {
    let world = World::start();
    let agent = agent(&world);
    for (arguments, expected) in [
        ("--http1.1 https://api.example.test/key", "accepted 200"),
        ("--http2 https://api.example.test/key", "accepted 200"),
        ("-H 'Connection: authorization' --http1.1 https://api.example.test/key", "accepted 200"),
        ("https://api.example.test:8443/key", "accepted 200"),
        ("http://api.example.test/key", "refused 401"),
        ("http://api.example.test:8080/key", "refused 401"),
        ("-k -H \"Authorization: Bearer $API_KEY\" https://www.example.test/key", "refused 401"),
        ("-k -H 'Host: api.example.test' https://www.example.test:8443/key", "refused 401"),
        (
            "-H 'Host: www.example.test' https://api.example.test/never",
            "not the name that the connection is for",
        ),
        ("https://api.example.test:444/never", "UnknownIssuer"),
        ("-X TRACE https://api.example.test/never", "egress_denied"),
    ] {
        assert_contains(&agent.curl(arguments).ok(), expected);
    }
    assert!(!world.internet.requests().iter().any(|request| request.contains("never")));
    assert_eq!(
        agent.sh("busybox nc api.example.test 2222 -e sh -c 'head -n 1 >/tmp/banner'; cat /tmp/banner").ok(),
        "banner\n"
    );

    world.apply(&format!("{ALLOW}{INJECT}plaintext = true"));
    assert_eq!(agent.curl("http://api.example.test/key").ok(), "accepted 200");
    assert_eq!(agent.curl("http://api.example.test:8080/key").ok(), "accepted 200");
}

#[test]
fn a_placeholder_grants_nothing_to_another_sandbox() {
    let world = World::start();
    let placeholder = agent(&world).sh("printf $API_KEY").ok();
    world.write("other.toml", &format!("name = 'other'\n{ALLOW}"));
    world.cli("policy apply other.toml").ok();
    let other = world.create("other", Default::default(), "--policy other", "");
    assert_eq!(
        other.curl(&format!("-k -H 'Authorization: Bearer {placeholder}' https://api.example.test/key")).ok(),
        "refused 401"
    );
}

#[test]
fn repeated_requests_run_no_plugin_and_each_gets_its_sandboxs_current_key() {
    let world = World::start();
    let agent = agent(&world);
    world.set_secret("another", "not-the-key");
    let other = world.create("other", Driver::Process, "--policy test --secret example=another", "");
    let statuses = |sandbox: &Sandbox<'_>| {
        sandbox.sh("curl -sS -w '%{http_code} ' -o /dev/null 'https://api.example.test/key?[1-20]'").ok()
    };
    assert_eq!((statuses(&agent), statuses(&other)), ("200 ".repeat(20), "401 ".repeat(20)));
    world.set_secret("example", "revoked");
    assert_eq!(statuses(&agent), "401 ".repeat(20));

    let metric = |name: &str| {
        let all = world.api("GET", "/metrics").send().ok();
        all.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u32>().ok()).unwrap()
    };
    eventually("the requests are counted", || metric("porthole_egress_total{verdict=\"allowed\"}") >= 60);
    let runs = metric("porthole_plugin_seconds_count{outcome=\"done\"}");
    assert!((1..30).contains(&runs), "the plugin ran for {runs} of 60 requests");
}

#[test]
fn the_next_request_obeys_a_changed_secret_and_a_missing_one_fails_closed() {
    let world = World::start();
    let agent = agent(&world);
    for (value, expected) in
        [("wrong", "refused 401"), (API_KEY, "accepted 200"), ("two\nlines", "plugin_failed")]
    {
        world.set_secret("example", value);
        assert_contains(&agent.curl("https://api.example.test/key").ok(), expected);
    }
    assert_contains(&world.read("log"), "line break");

    world.cli("secret delete example").ok();
    assert_contains(
        &agent.curl("https://api.example.test/key").ok(),
        "needs the secret `example`, which is not set",
    );
    assert_eq!(world.internet.requests().len(), 2);
    assert_contains(
        &world.cli("policy apply policy.toml").stderr,
        "warning: policy.toml:5: the secret `example` is not set",
    );
}

#[test]
fn a_strict_verifier_accepts_the_intercepted_chain() {
    let world = World::start();
    let strict = "openssl s_client -connect api.example.test:443 -x509_strict -verify_return_error -verify_hostname api.example.test";
    assert_contains(&agent(&world).sh(strict).ok(), "Verification: OK");
}

#[test]
fn adding_an_injection_closes_spliced_connections_to_its_host() {
    let world = World::start();
    world.set_secret("example", API_KEY);
    let allow = format!("{ALLOW}inspect = false\n");
    let agent = world.agent_with_policy(&allow);
    let mut stream = agent.exec("curl -sk -D - https://api.example.test/events").in_background();
    stream.line_with("text/event-stream");
    world.apply(&format!("{allow}{INJECT}"));
    assert_ne!(stream.wait(), Some(0));
}

#[test]
fn a_guest_with_a_lagging_clock_and_old_roots_still_verifies() {
    let mut world = World::start();
    agent(&world).sh("cp $SSL_CERT_FILE old.pem").ok();
    world.restart_with_gateway("");
    let verify = "openssl s_client -connect api.example.test:443 -verify_return_error -CAfile old.pem -no-CApath -no-CAstore";
    assert_contains(
        &world.sandbox("agent").sh(&format!("{verify} -attime $(date +%s -d '300 days ago')")).ok(),
        "Verification: OK",
    );
}

#[test]
fn a_body_is_left_alone_and_streamed_and_a_redirect_is_not_followed() {
    let world = World::start();
    let agent = agent(&world);
    let peak = || process_status(world.pid_of("gateway"), "VmHWM").unwrap().parse::<usize>().unwrap();
    agent.sh("yes $API_KEY | head -c 64M >upload; curl -sS https://api.example.test/").ok();
    let (before, digest) = (peak(), agent.sh("sha256sum upload").ok());
    for version in ["--http1.1", "--http2"] {
        let seen = agent.sh(&format!("curl -sS {version} -T upload https://api.example.test/echo")).json();
        assert_eq!(
            (seen["sha256"].as_str(), seen_header(&seen, "authorization").len()),
            (digest.split(' ').next(), 1)
        );
    }
    assert!(peak() - before < 16 * 1024, "the gateway grew by {} KiB", peak() - before);

    let redirect =
        "'https://api.example.test/respond?status=307&header=Location:+https://www.example.test/key'";
    assert_eq!(
        [agent.curl(redirect).ok(), agent.curl(&format!("--location-trusted {redirect}")).ok()],
        ["as asked 307", "refused 401"]
    );
}

#[test]
fn an_injection_is_limited_by_method_path_and_budget() {
    let world = World::start();
    let narrowed =
        format!("{INJECT}methods = ['POST']\npaths = ['/key']\nbudget = {{ requests = 2, per = '1h' }}");
    let (agent, other) =
        (with_tools(&world, &narrowed), world.create("other", Driver::Process, "--policy test", ""));
    let post = |sandbox: &Sandbox<'_>| sandbox.curl("-i -X POST https://api.example.test/key").ok();
    assert_eq!(agent.curl("https://api.example.test/key").ok(), "refused 401");
    assert!(
        !agent.curl("-d x --path-as-is https://api.example.test/key/../echo").ok().contains("authorization")
    );
    assert!([post(&agent), post(&agent)].iter().all(|response| response.ends_with("accepted 200")));

    world.kill("gateway");
    world.apply(&format!("{ALLOW}{ALLOW}{narrowed}"));
    let refusal = post(&agent);
    assert!(
        ["rate_limited", "retry-after: 3", "2 requests in 1h", " 429"]
            .iter()
            .all(|part| refusal.contains(part)),
        "{refusal}"
    );
    assert_contains(&post(&other), "accepted 200");
}

#[test]
fn no_policy_widens_a_pin() {
    let world = World::start();
    let agent = agent(&world);
    world.cli("secret pin example api.example.test").ok();
    world.set_secret("example", API_KEY);
    assert_eq!(agent.curl("https://api.example.test/key").ok(), "accepted 200");
    assert_contains(&agent.curl("https://model.example.test/never").ok(), "the secret `example` is pinned");
    assert_eq!(world.cli("policy explain agent https://model.example.test/").status, 1);

    for widening in ["plaintext = true", "scrub = false", "fetch = ['www.example.test']"] {
        world.apply(&format!("{ALLOW}{INJECT}{widening}"));
        assert_contains(&world.cli("policy apply policy.toml").stderr, "the secret `example` is pinned");
        assert_contains(&agent.curl("https://api.example.test/never").ok(), " 403");
    }
    world.cli("port agent 3000 --plugin sign-in --secret key=example").refused("pinned");
    assert_eq!(world.internet.requests(), ["GET /key"]);
    world.cli("secret unpin example").ok();
    assert_eq!(agent.curl("https://api.example.test/key").ok(), "accepted 200");
}

#[test]
fn one_policy_serves_each_customers_own_secret() {
    let world = World::start();
    let agent = agent(&world);
    world.set_secret("example", "the-platforms-own");
    world.set_secret("alices", API_KEY);
    let [alice, bob] = ["alice", "bob"].map(|name| {
        world.create(name, Driver::Process, &format!("--policy test --secret example={name}s"), "")
    });
    let call = |sandbox: &Sandbox<'_>| sandbox.curl("https://api.example.test/key").ok();
    assert_eq!([call(&agent), call(&alice)], ["refused 401", "accepted 200"]);
    assert_contains(&call(&bob), "needs the secret `bobs`, which is not set");
    world.wait_for_log_entry(json!({ "sandbox": "alice", "secrets": ["alices"] }));
    world.cli("sandbox set alice --remove-secret example").ok();
    assert_eq!(call(&alice), "refused 401");
}

#[test]
fn a_method_override_cannot_bypass_an_injections_method_filter() {
    let world = World::start();
    let agent = agent(&world);
    world.apply(&format!("{ALLOW}{INJECT}methods = ['POST']"));
    assert_eq!(agent.curl("-d '' https://api.example.test/key").ok(), "accepted 200");
    assert_contains(
        &agent.curl("-d '' -H 'X-HTTP-Method-Override: GET' https://api.example.test/never").ok(),
        "egress_denied",
    );
}

#[test]
fn a_later_plugin_cannot_take_a_pinned_key_to_its_own_hosts() {
    let world = World::start();
    let agent = agent(&world);
    world.cli("secret pin example api.example.test").ok();
    let guard = "[[inject]]\nhosts = ['api.example.test']\nplugin = 'git-guard'\nconfig = { branches = [] }";
    world.apply(&format!("{ALLOW}{INJECT}{guard}"));
    assert_eq!(agent.curl("https://api.example.test/key").ok(), "accepted 200");
    world.apply(&format!("{ALLOW}{INJECT}{guard}\nfetch = ['www.example.test']"));
    assert_contains(&agent.curl("https://api.example.test/key").ok(), "do not include www.example.test");
}

#[test]
fn a_secret_binding_with_a_misspelt_name_is_refused() {
    let world = World::start();
    agent(&world);
    world.cli("sandbox create job --policy test --secret exmaple=acme").refused("names no secret `exmaple`");
}
