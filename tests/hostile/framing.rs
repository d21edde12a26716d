//! Request smuggling and response desynchronisation: ambiguous framing never yields a second request or response.

use super::*;

#[track_caller]
fn assert_unambiguous(responses: Value, seen: Vec<String>) {
    for (case, response) in responses.as_object().unwrap() {
        let right: &[&str] = match case.as_str() {
            "h2: nothing wrong" | "h2: no length" => &["served"],
            _ if case.starts_with("h2") => &["refused"],
            "length, then chunked" | "chunked, then length" | "a chunk beyond the length" => &["200", "400"],
            "a length that is struck out" | "a GET with a body" => &["200"],
            _ => &["400"],
        };
        assert!(right.contains(&response.as_str().unwrap()), "{case}: {responses:#}");
    }
    assert!(seen.contains(&"POST /first".into()) && !seen.concat().contains("smuggled"), "{seen:?}");
}

#[test]
fn the_edge_forwards_no_smuggled_request() {
    let world = World::with_edge(PLAIN);
    let app = world.app("app");
    let preview = app.preview("3000");
    let responses = at_edge(&preview, "show(ambiguous())").run().json();
    let unchecked = "show(pipeline_after_upgrade(f'GET /smuggled HTTP/1.1|Host: {HOST}'))";
    assert_eq!(at_edge(&preview, unchecked).run().json(), "200 401");

    let token = format!("x-porthole-token={}", preview.token);
    for (length, fields) in [
        (0, &["a=b\r\n\r\nGET /smuggled HTTP/1.1\r\nA: b"][..]),
        (0, &["host=other.preview.localhost"]),
        (0, &["content-length=0", "content-length=40"]),
        (0, &["content-length=40, 0"]),
        (5, &["content-length=+5"]),
    ] {
        let reply = preview.http3("GET", "/smuggled", length).arg(&token).args(fields).run().json();
        assert!(reply["ending"] == "reset" || reply["headers"][":status"] == "400", "{fields:?}: {reply}");
    }
    assert_unambiguous(responses, app.requests());
}

#[test]
fn the_gateway_forwards_no_smuggled_request() {
    let world = World::start();
    let agent = world.agent_with_policy(
        "[[allow]]\nhosts = ['www.example.test']\npaths = ['/first', '/respond', '/smuggled']",
    );
    let responses = at_gateway(&agent, "show(ambiguous())").run().json();
    let unevaluated = "show(pipeline_after_upgrade(f'GET /smuggled/past HTTP/1.1|Host: {HOST}'))";
    assert_eq!(at_gateway(&agent, unevaluated).run().json(), "200 403");
    assert_unambiguous(responses, world.internet.requests());
}

/// `fetch` takes curl's flags and a target, and returns the body, a space and the status.
fn assert_responses_stay_apart(fetch: impl Fn(&str, &str) -> String, seen: impl Fn() -> Vec<String>) {
    let planted = "HTTP/1.1+200+OK|Content-Length:+7||planted";
    for (flags, first) in [
        ("", "200+OK|Content-Length:+0||"),
        ("", "200+OK|Content-Length:+99|Transfer-Encoding:+chunked||0||"),
        ("", "204+No|Content-Length:+45||"),
        ("", "304+Same|Content-Length:+45||"),
        ("--head", "200+OK|Content-Length:+45||"),
    ] {
        assert!(
            !fetch(flags, &format!("/raw?keep=1&answer=HTTP/1.1+{first}{planted}")).contains("planted"),
            "{first}"
        );
        assert_eq!(fetch("", "/respond"), "as asked 200", "after {first}");
    }
    for garbage in [
        "HTTP/1.1+200+OK|Content-Length:+1|Content-Length:+2||ab",
        "HTTP/1.1+101+Switch||",
        "SSH-2.0|",
        "HTTP/1.1+2",
    ] {
        assert!(fetch("", &format!("/raw?answer={garbage}")).ends_with(" 502"), "{garbage}");
    }

    // Each request reuses a pooled connection, which the server closes without a response.
    for (flags, request, times) in
        [("", "GET", 2), ("-X POST", "POST", 1), ("-X PUT -d a", "PUT", 1), ("-X DELETE", "DELETE", 1)]
    {
        fetch("", "/respond");
        assert!(fetch(flags, "/hang_up").ends_with(" 502"));
        assert_eq!(
            seen().iter().filter(|line| **line == format!("{request} /hang_up")).count(),
            times,
            "{request}"
        );
    }
}

#[test]
fn the_edge_never_mixes_up_responses_and_retries_only_safe_requests() {
    let world = World::start();
    let app = world.app("app");
    let preview = app.preview("3000");
    let fetch = |flags: &str, target: &str| {
        let reply = preview.request(target).flags(flags).send();
        format!("{} {}", reply.body, reply.status)
    };
    assert_responses_stay_apart(fetch, || app.requests());
}

#[test]
fn the_gateway_never_mixes_up_responses_and_retries_only_safe_requests() {
    let world = World::start();
    let agent = world.agent_with_policy("[[allow]]\nhosts = ['www.example.test']");
    let fetch =
        |flags: &str, target: &str| agent.curl(&format!("{flags} 'http://www.example.test{target}'")).ok();
    assert_responses_stay_apart(fetch, || world.internet.requests());
}

#[test]
fn a_truncated_response_resets_an_http_1_0_connection() {
    const CONNECTION_RESET: i32 = 56;
    let world = World::start();
    let (preview, agent) = (
        world.app("app").preview("3000"),
        world.agent_with_policy("[[allow]]\nhosts = ['www.example.test']"),
    );
    let whole = "/raw?answer=HTTP/1.1+200+OK|Transfer-Encoding:+chunked||5|whole|0||";
    let at_edge = |target: &str| preview.request(target).flags("--http1.0 --no-alpn").0.run();
    let at_gateway =
        |target: &str| agent.sh(&format!("curl -sS --http1.0 'http://www.example.test{target}'"));
    for fetch in [&at_edge as &dyn Fn(&str) -> Outcome, &at_gateway] {
        assert_eq!(fetch(whole).ok(), "whole");
        assert_eq!(fetch("/half").status, CONNECTION_RESET);
    }
}
