//! Keys, roles, tenants, tokens and the audit log hold for E2B's API as they do for Porthole's.

use serde_json::{Value, json};

use super::{Created, call};
use crate::harness::*;

#[test]
fn a_key_keeps_its_role_and_its_tenant() {
    let world = World::start();
    let [ours, theirs, reader] = [
        "ours --role sandboxes --tenant a",
        "theirs --role sandboxes --tenant b",
        "reader --role read-only --tenant a",
    ]
    .map(|flags| ApiKey::new(&world, flags).1);
    let sandbox = Created::new(&world, &ours, json!({}));
    let (path, connect) = (sandbox.path(), format!("/v2{}/connect", sandbox.path()));

    for (method, path) in [("GET", &path), ("DELETE", &path), ("POST", &connect)] {
        assert_eq!(call(&world, &theirs, method, path, json!({})).status, 404);
    }
    assert_eq!(call(&world, &theirs, "GET", "/v2/sandboxes", json!({})).json(), json!([]));
    let shown = call(&world, &reader, "GET", &path, json!({})).json();
    assert_eq!([&shown["envdAccessToken"], &shown["trafficAccessToken"]], [&Value::Null; 2]);
    let refused = call(&world, &reader, "POST", &connect, json!({}));
    assert_eq!(serde_json::from_str::<Value>(&refused.body).unwrap()["code"], 403);

    let upload = world.curl("http://127.0.0.1:7070/files?path=note").data("text");
    upload.header(&format!("X-Access-Token: {}", sandbox.field("envdAccessToken"))).send().ok();
    let audit = world.cli("audit --tenant a").ok();
    for part in [&sandbox.in_porthole().name, &format!("/e2b{path}/files")] {
        assert!(audit.lines().any(|line| line.contains(part) && line.contains("ours")), "{audit}");
    }
}

#[test]
fn an_access_token_opens_one_sandbox_until_its_key_is_revoked() {
    let world = World::start();
    let key = ApiKey::new(&world, "agent --role sandboxes").1;
    let [one, other] = [(); 2].map(|()| Created::new(&world, &key, json!({})));
    let (token, other_token) = (one.field("envdAccessToken"), other.field("envdAccessToken"));
    assert_eq!([one.stat_with(token), other.stat_with(other_token)], [200; 2]);
    let renamed = token.replace(&one.in_porthole().id(), &other.in_porthole().id());
    assert_eq!([token, &renamed, &key, ""].map(|token| other.stat_with(token)), [401; 4]);
    assert_eq!(call(&world, token, "GET", "/v2/sandboxes", json!({})).status, 401);

    world.cli("key revoke agent").ok();
    assert_eq!(other.stat_with(other_token), 401);
}

#[test]
fn previews_are_private_unless_the_caller_or_the_operator_says_otherwise() {
    let world = World::with_edge("[e2b.templates.open]\npublic = true");
    let key = ApiKey::new(&world, "agent --role sandboxes").1;
    let visit = |sandbox: &Created<'_>, port: u16, token: &str| {
        let url = format!("https://{port}-{}.{}/", sandbox.field("sandboxID"), sandbox.field("domain"));
        world.curl(&url).header(&format!("E2B-Traffic-Access-Token: {token}")).send()
    };
    let [private, public, open, closed] = [
        json!({}),
        json!({ "network": { "allowPublicTraffic": true } }),
        json!({ "templateID": "open" }),
        json!({ "templateID": "open", "network": { "allowPublicTraffic": false } }),
    ]
    .map(|options| Created::new(&world, &key, options));
    for sandbox in [&private, &closed] {
        visit(sandbox, 3000, "").assert_refused(401, "token_missing");
    }
    for sandbox in [&public, &open] {
        visit(sandbox, 3000, "").assert_refused(502, "port_closed");
    }
    let token = private.field("trafficAccessToken");
    visit(&private, 3000, token).assert_refused(502, "port_closed");
    visit(&closed, 3000, token).assert_refused(403, "forbidden");
    for port in [4, 22] {
        visit(&private, port, token).assert_refused(403, "forbidden");
        visit(&public, port, "").assert_refused(401, "token_missing");
    }

    world.cli(&format!("port {} 3000 --private", public.in_porthole().name)).ok();
    visit(&public, 3000, "").assert_refused(401, "token_missing");
}

#[test]
fn a_repeated_creation_returns_the_first_sandbox_and_its_timeout_outlives_control() {
    let world = World::start();
    let key = ApiKey::new(&world, "agent --role sandboxes").1;
    let create = |options: &str| {
        let curl = world.curl("http://127.0.0.1:7070/e2b/v2/sandboxes").header(&format!("X-API-Key: {key}"));
        let reply = curl
            .header("Idempotency-Key: once")
            .data(&format!(r#"{{"templateID": "base"{options}}}"#))
            .send();
        Created { world: &world, body: serde_json::from_str(&reply.body).unwrap() }
    };
    let first = create("");
    assert_eq!(call(&world, &key, "POST", &format!("{}/pause", first.path()), json!({})).status, 204);
    let second = create("");
    assert_eq!(second.field("state"), "running");
    assert_ne!(create(r#", "allow_internet_access": false"#).path(), first.path());
    assert_eq!(first.path(), second.path());
    assert_eq!(
        call(&world, &key, "POST", &format!("{}/timeout", first.path()), json!({ "timeout": 2 })).status,
        204
    );
    world.kill("control");
    eventually("the sandbox is killed", || call(&world, &key, "GET", &first.path(), json!({})).status == 404);
}
