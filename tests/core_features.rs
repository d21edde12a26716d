//! The four core features, on each driver: private previews, wake on request, egress policy and key injection.

use porthole_config::sandbox::Driver;

use crate::harness::*;

on_both_drivers!(
    a_preview_needs_its_token,
    only_an_authorised_request_wakes_the_sandbox,
    a_sandbox_reaches_only_what_its_policy_allows,
    a_plugin_adds_the_key_that_the_sandbox_never_holds,
);

fn a_preview_needs_its_token(driver: Driver) {
    let world = World::start();
    let preview = world.web_server(driver, "").preview("3000");

    preview.anonymous("/").send().assert_refused(401, "token_missing");
    for (flag, version) in [("--http1.1", "1.1"), ("--http2", "2")] {
        let reply = preview.request("/").flags(flag).send();
        assert_eq!(reply.version, version);
        assert_eq!(reply.ok(), "hello");
    }
    assert_eq!(world.curl(&preview.link).send().ok(), "hello");
}

fn only_an_authorised_request_wakes_the_sandbox(driver: Driver) {
    let world = World::start();
    let web = world.web_server(driver, "");
    let (preview, other_port) = (web.preview("3000"), web.preview("3001"));
    assert_eq!(preview.get("/").ok(), "hello");
    web.act("pause");

    preview.anonymous("/").send().assert_refused(401, "token_missing");
    Preview { token: format!("{}x", preview.token), ..preview.clone() }
        .get("/")
        .assert_refused(401, "token_invalid");
    other_port.at(3000).get("/").assert_refused(403, "forbidden");
    web.assert_is("paused", 0);

    assert_eq!(preview.get("/").ok(), "hello");
    web.assert_is("running", 1);
}

fn a_sandbox_reaches_only_what_its_policy_allows(driver: Driver) {
    let world = World::start();
    world.apply("[[allow]]\nhosts = ['www.example.test']");
    let agent = world.create("agent", driver, "--policy test", "");

    assert_eq!(agent.curl("http://www.example.test/respond").ok(), "as asked 200");

    // curl exits 6 for an unknown name, 7 for a refused connection, and 28 for a timeout.
    assert_eq!(agent.curl("http://denied.example.test/").status, 6);
    assert!(!world.internet.resolver.was_asked_for("denied.example.test"));
    assert_eq!(agent.curl(&format!("http://{PUBLIC}:8080/")).status, 7);
    assert_contains(&agent.curl(&format!("http://{PUBLIC}/")).ok(), "egress_denied");
    assert_contains(&agent.curl(&format!("-k https://{PUBLIC}/")).stderr, "access denied");
    assert_eq!(world.internet.requests(), ["GET /respond"]);
}

fn a_plugin_adds_the_key_that_the_sandbox_never_holds(driver: Driver) {
    let world = World::start();
    world.set_secret("example", API_KEY);
    world.apply(
        "[[allow]]\nhosts = ['api.example.test']
         [[inject]]\nhosts = ['api.example.test']\nplugin = 'api-key'\nsecrets = { key = 'example' }\nenv = 'API_KEY'",
    );
    let agent = world.web_server(driver, "--policy test");

    let placeholder = agent.sh("printf %s $API_KEY").ok();
    assert_eq!(
        agent.curl(r#"-H "Authorization: Bearer $API_KEY" https://api.example.test/key"#).ok(),
        "accepted 200"
    );

    let search =
        Search::run(&world.path("state"), &agent.id().parse().unwrap(), [API_KEY.into(), placeholder])
            .unwrap();
    assert_eq!(search.found, [false, true], "the key and the placeholder, in {} bytes", search.bytes_read);
}
