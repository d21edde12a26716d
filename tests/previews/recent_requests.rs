//! `porthole requests`.

use serde_json::json;

use crate::harness::*;

#[test]
fn requests_are_listed_with_wakes_and_reasons_and_without_tokens() {
    let world = World::start();
    let web = world.app("web");
    let preview = web.preview("3000 9090 --visitor ada");
    web.act("pause");
    preview.anonymous("/private").send().assert_refused(401, "token_missing");
    preview.anonymous(&format!("/a?key=private&porthole_token={}", preview.token)).data("body").send().ok();
    preview.at(9090).get("/").assert_refused(502, "port_closed");

    let listed = world.cli("requests web --json").json();
    let expected = [
        json!({ "path": "/private", "status": 401, "error": "token_missing", "woke": false }),
        json!({ "method": "POST", "path": "/a", "status": 200, "woke": true, "visitor": "ada" }),
        json!({ "port": 9090, "status": 502, "error": "port_closed" }),
    ];
    assert_eq!(listed.as_array().unwrap().len(), 3, "{listed}");
    assert!(
        expected.iter().zip(listed.as_array().unwrap()).all(|(fields, request)| has_fields(request, fields)),
        "{listed}"
    );
    assert!(!listed.to_string().contains(&preview.token) && !listed.to_string().contains("key="));
    assert_contains(&world.cli("requests web").ok(), "port_closed: Nothing listens on 9090");

    let following = world.porthole("requests web --follow").in_background();
    following.line_with("port_closed");
    preview.get("/later").ok();
    assert_contains(&following.line_with(""), "GET /later");
}
