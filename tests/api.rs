//! The HTTP API, as a platform uses it.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn every_route_but_the_openapi_description_needs_a_key() {
    let world = World::start();
    let description = world.curl("http://127.0.0.1:7070/openapi.json").send().json();
    assert_eq!(description, serde_json::from_str::<Value>(include_str!("../control/openapi.json")).unwrap());

    for (path, methods) in description["paths"].as_object().unwrap() {
        let url = format!("http://127.0.0.1:7070{}", path.replace(['{', '}'], ""));
        for method in methods.as_object().unwrap().keys() {
            let reply = world
                .curl(&url)
                .flags(&format!("-X {}", method.to_uppercase()))
                .header("Authorization: Bearer wrong")
                .send();
            assert_eq!(
                (reply.status, reply.header("content-type")),
                (401, vec!["application/problem+json"]),
                "{method} {path}"
            );
        }
    }
}

#[test]
fn a_sandbox_can_be_managed_with_plain_http_requests() {
    let world = World::start();
    let created =
        world.api("POST", "/v1/sandboxes").data(r#"{"name": "box", "labels": {"team": "a&b"}}"#).send();
    assert_eq!(created.status, 201);
    assert_eq!(created.json()["state"], "running");
    assert_eq!(
        world.api("PUT", "/v1/sandboxes/box/state").data(r#"{"state": "paused"}"#).send().json()["state"],
        "paused"
    );

    let events = world
        .api("POST", "/v1/sandboxes/box/exec")
        .data("{\n\"command\": [\"cat\"]\n}{\"stdin\": \"aGk=\"}")
        .send()
        .ok();
    assert_eq!(events, "{\"stdout\":\"aGk=\"}\n{\"exit\":0}\n");

    let changed =
        world.api("PATCH", "/v1/sandboxes/box").data(r#"{"labels": {"tier": "free"}}"#).send().json();
    assert_eq!(changed["labels"], json!({"team": "a&b", "tier": "free"}));
    for (labels, found) in [("--label team=a&b --label tier=free", 1), ("--label team=a", 0)] {
        assert_eq!(
            world.cli(&format!("sandbox list --json {labels}")).json().as_array().unwrap().len(),
            found
        );
    }
    world.api("DELETE", "/v1/sandboxes/box").send().ok();
}

#[test]
fn a_bad_request_gets_problem_json_with_the_reason() {
    let world = World::start();
    for (method, path, body, status, reason) in [
        ("POST", "/v1/sandboxes", "{", 400, "EOF while parsing"),
        ("DELETE", "/v1/keys/%FF", "", 400, "Invalid UTF-8"),
        ("DELETE", "/v1/sandboxes/box/tokens/%FF", "", 400, "Invalid UTF-8"),
        ("POST", "/v1/sandboxes", r#"{"name": "Web"}"#, 400, "is not a name"),
        ("POST", "/v1/sandboxes", r#"{"name": "a", "polcy": "p"}"#, 400, "the nearest known one is `policy`"),
        ("POST", "/v1/sandboxes", r#"{"name": "a", "policy": "p"}"#, 404, "there is no policy named `p`"),
        (
            "POST",
            "/v1/sandboxes",
            r#"{"name": "a", "driver": "qemu", "image": "/usr"}"#,
            422,
            "it has no `kernel`",
        ),
        ("GET", "/v1/sandboxes/a", "", 404, "there is no sandbox named `a`"),
        ("GET", "/v1/sandboxes/%ff", "", 400, "UTF-8"),
        ("PUT", "/v1/secrets/a", r#"{"value": ""}"#, 400, "a secret has 1 to"),
        ("GET", "/v2", "", 404, "no such route"),
    ] {
        let reply = world.api(method, path).data(body).send();
        assert_eq!(
            (reply.status, reply.header("content-type")),
            (status, vec!["application/problem+json"]),
            "{reply:#?}"
        );
        assert_contains(&reply.body, reason);
    }
}

#[test]
fn the_command_line_reaches_a_remote_api() {
    let world = World::start();
    let remote = |key: &str| {
        world
            .porthole("status --dir /nowhere")
            .env("PORTHOLE_URL", "http://127.0.0.1:7070/")
            .env("PORTHOLE_API_KEY", key)
            .run()
    };
    assert_contains(&remote(&world.read("state/control/api-key")).ok(), "gateway");
    remote("wrong").refused("does not accept this API key");
}
