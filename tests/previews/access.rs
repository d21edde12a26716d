//! Tokens, cookies and public ports.

use super::{EMBEDDING, IDE};
use crate::harness::*;

#[test]
fn a_token_is_valid_only_for_its_sandbox_ports_and_lifetime() {
    let world = World::start();
    let (app, other) = (world.app("app"), world.create("other", Default::default(), "", ""));
    let preview = app.preview("3000 4000");
    preview.at(4000).get("/respond").ok();
    preview.at(8080).get("/").assert_refused(403, "forbidden");
    Preview { token: other.preview("3000").token, ..preview.clone() }
        .get("/")
        .assert_refused(403, "forbidden");

    let nowhere =
        Preview { origin: preview.origin.replace("app", "absent"), token: "wrong".into(), ..preview.clone() };
    assert_eq!(nowhere.anonymous("/").send().body, preview.anonymous("/").send().body);
    assert_eq!(nowhere.get("/").body, Preview { token: "wrong".into(), ..preview.clone() }.get("/").body);
    assert_eq!(app.requests(), ["GET /respond"]);

    let brief = app.preview("3000 --ttl 1s");
    eventually("it has expired", || brief.get("/").header("porthole-error") == ["token_expired"]);
}

#[test]
fn no_edge_credential_reaches_the_guest() {
    let world = World::with_edge("token_headers = ['X-Daytona-Preview-Token', 'E2B-Traffic-Access-Token']");
    let preview = world.app("app").preview("3000");
    let token = &preview.token;
    for request in [
        preview.request("/?a&b"),
        preview.anonymous("/?a&b").header(&format!("X-Daytona-Preview-Token: {token}")),
        preview.anonymous("/?a&b").header(&format!("e2b-traffic-access-token: {token}")),
        preview.anonymous(&format!("/?a&porthole_token={token}&b")).data("a webhook"),
        preview.by_cookie("/?a&b").header(&format!("Referer: {}", preview.link)),
        preview
            .by_cookie(&format!("/?porthole_token={token}&a&b"))
            .header(&format!("X-Porthole-Token: {token}")),
    ] {
        let seen = request.header("Authorization: Bearer the-apps-own").send().json();
        assert_eq!(
            (seen["target"].as_str(), seen_header(&seen, "authorization")),
            (Some("/?a&b"), vec!["Bearer the-apps-own"])
        );
        assert!(!seen.to_string().contains(token), "{seen}");
    }
    preview
        .anonymous("/")
        .header(&format!("Authorization: Bearer {token}"))
        .send()
        .assert_refused(401, "token_missing");
}

#[test]
fn a_link_becomes_a_cookie_at_each_of_its_ports_without_a_wake() {
    let world = World::start();
    let app = world.app("app");
    let preview = app.preview("4000 8080 3000 --ttl 10m");
    app.act("pause");

    let (mut url, mut visited) =
        (format!("{}//evil.test/?x=%20+&porthole_token={}", preview.origin, preview.token), Vec::new());
    while url.contains("porthole_token") {
        let reply = world.curl(&url).navigated().send();
        let (pair, attributes) = reply.header("set-cookie")[0].split_once("; Max-Age=").unwrap();
        let (seconds, attributes) = attributes.split_once("; ").unwrap();
        assert_eq!((reply.status, pair), (303, &*format!("__Host-porthole={}", preview.token)));
        assert_eq!(attributes, "Path=/; Secure; HttpOnly; SameSite=None; Partitioned");
        assert!((1..=600).contains(&(seconds.parse::<i64>().unwrap() - 30 * 86_400)));
        visited.push(url[8..12].to_owned());
        url = reply.header("location")[0].into();
    }
    assert_eq!(visited, ["4000", "3000", "8080"]);
    assert_eq!(url, format!("{}//evil.test/?x=%20+", preview.origin));
    app.assert_is("paused", 0);

    let own = preview.at(3000);
    let reply = own
        .anonymous(&format!("/.porthole/session?porthole_token={}&from=8080&to=@evil.test", own.token))
        .navigated()
        .send();
    let last = world.curl(reply.header("location")[0]).navigated().send();
    assert_eq!(last.header("location"), [format!("{}/", own.at(8080).origin)]);
}

#[test]
fn a_link_works_without_partitioned_cookies_and_over_http_without_secure_ones() {
    let world = World::with_edge("domain = 'preview.localhost'");
    let secure = world.app("app").preview("3000");
    let origin = secure.origin.replace("https", "http").replace(":8443", ":8080");
    let plain = Preview { origin, ..secure.clone() };
    let cookies_without = |preview: &Preview<'_>, attribute: &str| {
        let reply = preview.anonymous(&format!("/?porthole_token={}", preview.token)).navigated().send();
        let kept = reply.header("set-cookie").into_iter().filter(|cookie| !cookie.contains(attribute));
        Vec::from_iter(kept.map(|cookie| cookie.split(';').next().unwrap())).join("; ")
    };
    let visit =
        |preview: &Preview<'_>, cookies: &str| preview.anonymous("/").header(&format!("Cookie: {cookies}"));

    let (unpartitioned, insecure) =
        (cookies_without(&secure, "Partitioned"), cookies_without(&plain, "Secure"));
    assert_eq!(cookies_without(&secure, "__Host-"), "");
    visit(&secure, &insecure).send().assert_refused(401, "token_missing");
    let sibling = world.create("sibling", Default::default(), "", "").preview("3000");
    let planted = format!("{}__porthole={}", "__porthole=x; ".repeat(20), sibling.token);
    for (preview, cookies) in [
        (&secure, format!("{unpartitioned}; {insecure}")),
        (&plain, format!("{planted}; {insecure}; __porthole=x")),
    ] {
        assert_eq!(seen_header(&visit(preview, &cookies).send().json(), "cookie"), [""; 0]);
        let from_sibling = visit(preview, &cookies).fetched("same-site", "no-cors", "image");
        from_sibling.send().assert_refused(403, "forbidden");
    }
    visit(&plain, &planted).send().assert_refused(403, "forbidden");
}

#[test]
fn only_the_visitor_and_the_sandbox_itself_can_use_the_cookie() {
    let world = World::with_edge(EMBEDDING);
    let app = world.app("app");
    let preview = app.preview("3000");
    let sibling = world.create("sibling", Default::default(), "", "").preview("3000").origin;
    let (own, other_port) = (&preview.origin, &preview.at(8080).origin);
    let ask = |(method, site, mode, destination, header): (&str, &str, &str, &str, &str)| {
        preview
            .by_cookie("/")
            .flags(&format!("-X {method}"))
            .fetched(site, mode, destination)
            .header(header)
            .send()
    };

    app.act("pause");
    for refused in [
        ("GET", "same-site", "cors", "empty", &*format!("Origin: {sibling}")),
        ("GET", "same-site", "no-cors", "script", &format!("Referer: {sibling}/")),
        ("GET", "same-site", "no-cors", "image", "Referer:"),
        ("GET", "same-site", "navigate", "iframe", &format!("Referer: {sibling}/")),
        ("GET", "same-site", "navigate", "object", &format!("Referer: {sibling}/")),
        ("POST", "same-site", "navigate", "document", &format!("Origin: {sibling}")),
        ("POST", "cross-site", "navigate", "document", "Origin: null"),
        ("GET", "none", "navigate", "document", "Sec-Purpose: prefetch"),
        ("GET", "cross-site", "cors", "empty", &format!("Origin: {IDE}")),
        ("GET", "cross-site", "navigate", "iframe", &format!("Referer: {IDE}.evil.test/")),
        ("GET", "cross-site", "cors", "empty", &format!("Origin: {}", own.replace("https", "http"))),
    ] {
        assert_eq!(ask(refused).header("porthole-error"), ["forbidden"], "{refused:?}");
    }
    let cookie = format!("__Host-porthole={}", preview.token);
    assert_eq!(preview.socket_with(&[("cookie", &cookie), ("origin", &sibling)]).err(), Some(403));
    app.assert_is("paused", 0);

    for allowed in [
        ("GET", "none", "navigate", "document", "Referer:"),
        ("GET", "same-site", "navigate", "document", &*format!("Referer: {sibling}/")),
        ("POST", "same-origin", "cors", "empty", &format!("Origin: {own}")),
        ("POST", "same-site", "cors", "empty", &format!("Origin: {other_port}")),
        ("GET", "same-site", "no-cors", "image", &format!("Referer: {other_port}/")),
        ("GET", "cross-site", "navigate", "iframe", &format!("Referer: {IDE}/project")),
    ] {
        assert_eq!(ask(allowed).status, 200, "{allowed:?}");
    }
    assert!(echoes(&mut preview.socket_with(&[("cookie", &cookie), ("origin", own)]).unwrap().0));
}

#[test]
fn the_edge_answers_the_sandboxs_own_preflights_without_a_wake() {
    let world = World::start();
    let app = world.app("app");
    let preview = app.preview("8080");
    let sibling = world.create("sibling", Default::default(), "", "").preview("3000").origin;
    app.act("pause");
    let preflight = |origin: &str| {
        let request = preview.anonymous("/").flags("-X OPTIONS").header(&format!("Origin: {origin}"));
        request
            .header("Access-Control-Request-Method: PUT")
            .header("Access-Control-Request-Headers: x-app")
            .send()
    };

    let granted = preflight(&preview.at(3000).origin);
    let grants = ["origin", "methods", "headers", "credentials"]
        .map(|name| granted.header(&format!("access-control-allow-{name}")).concat());
    assert_eq!(
        (granted.status, grants),
        (204, [&*preview.at(3000).origin, "PUT", "x-app", "true"].map(String::from))
    );
    assert_eq!(preflight(&sibling).header("access-control-allow-origin"), [""; 0]);
    app.assert_is("paused", 0);
}

#[test]
fn revoking_closes_the_connections_of_one_link_or_of_all() {
    let world = World::start();
    let app = world.app("app");
    let (first, second) = (app.preview("3000"), app.preview("3000"));
    let (mut first_socket, mut second_socket) = (first.socket(), second.socket());
    let mut stream = second.request("/events").flags("--no-buffer --dump-header -").0.in_background();
    stream.line_with("text/event-stream");

    world.cli(&format!("revoke app --token {}", first.link)).ok();
    assert_eq!((echoes(&mut first_socket), echoes(&mut second_socket)), (false, true));
    assert_eq!(world.cli("tokens app --json").json().as_array().unwrap().len(), 1);
    world.cli("revoke app --token nosuchid").refused("no live token with that id");
    world.kill("edge");
    first.get("/").assert_refused(401, "token_invalid");
    stream.wait();

    let (mut socket, mut stream) =
        (second.socket(), second.request("/events").flags("--no-buffer --dump-header -").0.in_background());
    stream.line_with("text/event-stream");
    world.cli("revoke app").ok();
    assert!(!echoes(&mut socket));
    assert_ne!(stream.wait(), Some(0), "a reset does not look like a complete response");
    second.get("/").assert_refused(401, "token_invalid");
    app.preview("3000").get("/").ok();
}

#[test]
fn a_revoked_request_does_not_wake_the_sandbox_that_it_was_waiting_for() {
    let world = World::start();
    let app = world.app("app");
    let preview = app.preview("3000");
    preview.get("/").ok();
    let waiting = preview.request("/never").0.in_background();
    eventually("the request has arrived", || app.requests().len() == 2);

    app.act("pause");
    world.cli("revoke app").ok();
    waiting.line_with("\"code\"");
    app.assert_is("paused", 0);
}

#[test]
fn signing_keys_rotate_without_breaking_live_links() {
    let world = World::start();
    let app = world.app("app");
    let keys = || world.cli("signing-key list --json").json().as_array().unwrap().len();
    let before = app.preview("3000");
    world.cli("signing-key rotate").ok();
    let after = app.preview("3000");
    assert_ne!(before.token.split('.').next(), after.token.split('.').next());

    world.cli("signing-key rotate").ok();
    world.kill("edge");
    before.get("/").ok();
    after.get("/").ok();
    assert_eq!(keys(), 3);

    world.cli("revoke app").ok();
    world.cli("signing-key rotate").ok();
    assert_eq!(keys(), 1);
}

#[test]
fn a_public_port_needs_no_token_until_it_is_private_again() {
    let world = World::start();
    let app = world.app("app");
    let preview = app.preview("3000");
    world.cli("port app 3000 --public").ok();
    app.act("pause");

    preview.at(8080).anonymous("/").send().assert_refused(401, "token_missing");
    let seen =
        preview.anonymous("/?porthole_token=stale").header("Cookie: __Host-porthole=stale").send().ok();
    assert!(!seen.contains("stale"), "{seen}");
    app.assert_is("running", 1);

    let (mut anonymous, mut holder) = (preview.socket_with(&[]).unwrap().0, preview.socket());
    world.cli("port app 3000 --private").ok();
    assert_eq!((echoes(&mut anonymous), echoes(&mut holder)), (false, true));
    preview.anonymous("/").send().assert_refused(401, "token_missing");
}
