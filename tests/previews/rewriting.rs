//! The few headers that the edge changes.

use super::{EMBEDDING, IDE};
use crate::harness::*;

/// A request target for which `app.py` responds with these headers.
fn responding(headers: &[&str]) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    format!("/respond?{}", query.extend_pairs(headers.iter().map(|header| ("header", header))).finish())
}

#[test]
fn host_origin_and_referer_agree_in_either_mode() {
    let world = World::start();
    let preview = world.app("app").preview("3000");
    let post = |origin: &str| {
        preview
            .request("/")
            .data("")
            .header(&format!("Origin: {origin}"))
            .header(&format!("Referer: {origin}/a?b"))
            .send()
            .json()
    };

    for (mode, origin) in [("localhost", "http://localhost:3000"), ("public", &preview.origin)] {
        world.cli(&format!("port app 3000 --host {mode}")).ok();
        let (seen, (scheme, host)) = (post(&preview.origin), origin.split_once("://").unwrap());
        let named = ["host", "x-forwarded-host", "x-forwarded-proto", "origin", "referer"]
            .map(|name| seen_header(&seen, name).concat());
        assert_eq!(named, [host, host, scheme, origin, &format!("{origin}/a?b")]);
        assert_eq!(seen_header(&post("https://foreign.test"), "origin"), ["https://foreign.test"]);
    }

    world.cli("port app 3000 --host localhost").ok();
    assert_eq!(seen_header(&post(&preview.at(8080).origin), "origin"), ["http://localhost:8080"]);
    assert_eq!(
        seen_header(&post("http://localhost:3000"), "origin"),
        ["null"],
        "the visitor's own localhost is foreign"
    );
}

#[test]
fn localhost_urls_in_response_headers_are_rewritten_to_the_preview() {
    let world = World::start();
    let preview = world.app("app").preview("3000 8080");
    let (own, other) = (&preview.origin, &preview.at(8080).origin);
    for (sent, passed) in [
        ("http://localhost:3000/x?y", format!("{own}/x?y")),
        ("http://127.0.0.1:3000", own.clone()),
        ("http://localhost:8080/x", format!("{other}/x")),
        ("http://localhost:1455/callback", "http://localhost:1455/callback".into()),
        ("/x?next=http://localhost:3000/", "/x?next=http://localhost:3000/".into()),
    ] {
        assert_eq!(preview.get(&responding(&[&format!("Location: {sent}")])).header("location"), [passed]);
    }

    let cors = preview
        .request(&responding(&["Access-Control-Allow-Origin: http://localhost:8080"]))
        .header(&format!("Origin: {other}"));
    assert_eq!(cors.send().header("access-control-allow-origin"), [other]);
}

#[test]
fn cookies_split_by_http2_arrive_joined_and_without_the_edge_cookie() {
    let world = World::start();
    let preview = world.app("app").preview("3000");
    let large = format!("b={}", "x".repeat(50_000));
    let cookies = ["a=1", &format!("__Host-porthole={}", preview.token), &large];
    let request = cookies.iter().fold(preview.anonymous("/").flags("--http2"), |request, cookie| {
        request.header(&format!("Cookie: {cookie}"))
    });
    assert_eq!(seen_header(&request.send().json(), "cookie"), [format!("a=1; {large}")]);
}

#[test]
fn a_guest_cannot_reach_its_siblings_through_the_browser() {
    let world = World::start();
    let reply = world.app("app").preview("3000").get(&responding(&[
        "Set-Cookie: a=1; Domain=preview.test; Path=/",
        "Set-Cookie: __Host-porthole=forged; Secure; Path=/",
        "Clear-Site-Data: \"cookies\", \"*\"",
        "Alt-Svc: h2=\"evil.test:443\"",
        "X-Frame-Options: DENY",
        "NEL: {}",
    ]));
    assert_eq!(reply.header("nel"), [""; 0]);
    assert_eq!(reply.header("set-cookie"), ["a=1; Path=/"]);
    assert_eq!(reply.header("clear-site-data"), ["\"cache\", \"storage\""]);
    assert_eq!(reply.header("alt-svc"), ["h3=\":8443\"; ma=86400"]);
    assert_eq!(reply.header("x-frame-options"), ["DENY"], "with no embedder, framing is the app's affair");
}

#[test]
fn an_embedder_may_frame_any_app_and_its_cookies_are_partitioned_there_only() {
    let world = World::with_edge(EMBEDDING);
    let preview = world.app("app").preview("3000");
    let target = responding(&["X-Frame-Options: DENY", "Set-Cookie: a=1; SameSite=Lax"]);

    let framed = preview
        .by_cookie(&target)
        .fetched("cross-site", "navigate", "iframe")
        .header(&format!("Referer: {IDE}/"))
        .send();
    assert_eq!(framed.header("x-frame-options"), [""; 0]);
    assert_eq!(framed.header("content-security-policy"), [format!("frame-ancestors {IDE}")]);
    let [cookie, marker] = framed.header("set-cookie")[..] else { panic!("{framed:?}") };
    assert_eq!(cookie, "a=1; SameSite=None; Secure; Partitioned");

    let within =
        preview.request(&target).header(&format!("Cookie: {}", marker.split(';').next().unwrap())).send();
    assert_eq!(within.header("set-cookie"), [cookie]);
    assert_eq!(preview.by_cookie(&target).navigated().send().header("set-cookie"), ["a=1; SameSite=Lax"]);
}

#[test]
fn a_frame_is_marked_at_every_port_of_a_renewal_and_by_the_edges_own_pages() {
    let world = World::with_edge(EMBEDDING);
    let preview = world.app("app").preview("3000 8080");
    let is_marked = |reply: &Reply| {
        reply.header("set-cookie").iter().any(|cookie| cookie.starts_with("__Host-porthole-framed="))
    };

    let renewal = preview.anonymous(&format!("/.porthole/session?porthole_token={}", preview.token));
    let first = renewal.fetched("cross-site", "cors", "empty").header(&format!("Origin: {IDE}")).send();
    let second = world
        .curl(first.header("location")[0])
        .fetched("cross-site", "cors", "empty")
        .header("Origin: null")
        .send();
    assert_eq!((is_marked(&first), is_marked(&second), second.status), (true, true, 204));

    assert!(is_marked(
        &preview
            .anonymous("/")
            .fetched("cross-site", "navigate", "iframe")
            .header(&format!("Referer: {IDE}/"))
            .send()
    ));
    assert!(!is_marked(&world.curl(first.header("location")[0]).navigated().send()));
}
