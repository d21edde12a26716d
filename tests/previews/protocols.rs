//! The edge forwards requests and responses unchanged, over every protocol.

use std::io::{Read, Write};

use crate::harness::*;

const VERSIONS: [&str; 2] = ["--http1.1", "--http2"];

#[test]
fn a_path_arrives_byte_for_byte_and_an_apps_errors_leave_untouched() {
    let world = World::start();
    let preview = world.app("app").preview("3000");
    for version in VERSIONS {
        for target in ["/(a)/%40b/%2F//c?x=%20+&&y", "//a/../b?", "/a|b^[c]?q={`|\\}"] {
            // A recent curl would drop an empty query from the URL.
            let flags = format!("{version} --request-target {target}");
            assert_eq!(preview.request("/").flags(&flags).send().json()["target"], target);
        }
        for status in [404, 500] {
            let reply = preview
                .request(&format!("/respond?status={status}&header=Porthole-Error:+forged"))
                .flags(version)
                .send();
            assert_eq!(
                (reply.status, &*reply.body, reply.header("porthole-error")),
                (status, "as asked", vec![])
            );
        }
        preview.request("/hang_up").flags(version).send().assert_refused(502, "upstream_failed");
    }
}

#[test]
fn a_server_on_either_loopback_is_reached_and_connections_are_kept() {
    let world = World::start();
    let preview = world.app("app").preview("3000 4000 6000");
    for port in [3000, 4000, 6000] {
        let [first, second] = [(); 2].map(|()| preview.at(port).get("/").json()["peer"].clone());
        assert_eq!(first, second, "port {port}");
    }
}

#[test]
fn an_awake_sandbox_is_served_with_every_other_role_frozen() {
    let world = World::start();
    let preview = world.app("app").preview("3000");
    preview.get("/").ok();

    let others = ["control", "gateway", "host"].map(|role| world.pid_of(role));
    others.iter().for_each(|pid| signal(*pid, rustix::process::Signal::STOP));
    assert_eq!(preview.get("/respond").ok(), "as asked");
    others.iter().for_each(|pid| signal(*pid, rustix::process::Signal::CONT));
}

#[test]
fn server_sent_events_pass_at_once() {
    for version in VERSIONS {
        let world = World::start();
        let preview = world.app("app").preview("3000");
        let stream =
            preview.request("/events").flags(version).flags("--no-buffer --dump-header -").0.in_background();
        stream.line_with("text/event-stream");
        preview.get("/release").ok();
        stream.line_with("data: tick");
    }
}

#[test]
fn large_bodies_stream_in_bounded_memory() {
    const BLOCKS: usize = 4096;
    let world = World::start();
    let preview = world.app("app").preview("3000");
    let peak = || process_status(world.pid_of("edge"), "VmHWM").unwrap().parse::<usize>().unwrap() * 1024;
    preview.get("/").ok();
    let before = peak();

    for version in VERSIONS {
        preview.request(&format!("/blocks?count={BLOCKS}")).flags(version).flags("-o download").send().ok();
        let sent = shell(&format!("openssl dgst -sha256 -r {}", world.path("download").display())).ok();
        let seen = preview.request("/echo").flags(version).flags("-T download").send().json();
        assert_eq!(
            (seen["length"].as_u64(), seen["sha256"].as_str()),
            (Some(BLOCKS as u64 * 65_536), sent.split(' ').next())
        );
    }
    assert!(peak() - before < BLOCKS * 65_536 / 4, "the edge grew by {} bytes", peak() - before);
}

#[test]
fn a_response_that_precedes_the_end_of_its_upload_is_delivered() {
    let world = World::start();
    let preview = world.app("app").preview("3000");
    world.write("upload", &"x".repeat(8 << 20));
    for version in VERSIONS.repeat(10) {
        // Over HTTP/2, curl ends a refused upload early. With a Content-Length, that would make the request malformed.
        let length = if version == "--http2" { "-H Content-Length:" } else { "" };
        let upload =
            |curl: Curl| curl.flags(version).flags(length).flags("-T upload").header("Expect:").send();
        let reply = upload(preview.request("/raw?answer=HTTP/1.1+413+No|Content-Length:+3||big"));
        assert_eq!((reply.status, &*reply.body), (413, "big"));
        upload(preview.anonymous("/x")).assert_refused(401, "token_missing");
    }
}

#[test]
fn malformed_responses_that_browsers_accept_are_repaired() {
    let world = World::start();
    let preview = world.app("app").preview("3000");
    for version in VERSIONS {
        for (response, body) in [
            ("204+No|Content-Length:+2||", ""),
            ("200+OK|Content-Length:+2|Content-Length:+2||hi", "hi"),
            ("200+OK|Content-Length+:+2|Folded:+a|+b||hi", "hi"),
            ("200+OK|no+colon|Two+words:+a|Content-Length:+2||hi", "hi"),
            (&format!("200+OK|{}Content-Length:+2||hi", "Set-Cookie:+a=1|".repeat(300)), "hi"),
        ] {
            assert_eq!(
                preview.request(&format!("/raw?answer=HTTP/1.1+{response}")).flags(version).send().ok(),
                body
            );
        }
        preview.anonymous("/").flags(version).flags("--head").send().assert_refused(401, "token_missing");
    }
}

#[test]
fn ranges_and_100_continue_work() {
    let world = World::start();
    let preview = world.app("app").preview("3000");
    let part = preview.request("/blocks?count=2").flags("-r 65-67").send();
    assert_eq!(
        (part.status, part.header("content-range"), &*part.body),
        (206, vec!["bytes 65-67/131072"], "ABC")
    );

    let expecting = |token: &str| {
        let (mut stream, mut status) = (preview.connect(), [0; 12]);
        let head = format!(
            "Host: {}\r\nX-Porthole-Token: {token}\r\nExpect: 100-continue\r\nContent-Length: 2",
            preview.authority()
        );
        write!(stream, "POST / HTTP/1.1\r\n{head}\r\nConnection: close\r\n\r\n").unwrap();
        stream.read_exact(&mut status).unwrap();
        (stream, String::from_utf8_lossy(&status).into_owned())
    };
    assert_eq!(expecting("wrong").1, "HTTP/1.1 401");
    let (mut stream, mut rest) = expecting(&preview.token);
    assert_eq!(rest, "HTTP/1.1 100");
    stream.write_all(b"hi").unwrap();
    stream.read_to_string(&mut rest).unwrap();
    assert_contains(&rest, "\"length\": 2");
}

#[test]
fn a_websocket_sees_the_same_host_as_a_get_and_survives_a_pause() {
    let world = World::start();
    let app = world.app("app");
    let preview = app.preview("3000");
    assert_eq!(preview.socket_with(&[]).err(), Some(401));

    let (mut socket, seen) = preview.socket_with(&[("x-porthole-token", &preview.token)]).unwrap();
    assert_eq!(seen_header(&seen, "host"), seen_header(&preview.get("/").json(), "host"));
    assert!(echoes(&mut socket) && echoes(&mut preview.socket()));
    app.act("pause");
    app.act("resume");
    assert!(echoes(&mut socket));
}

#[test]
fn plain_http_redirects_unless_it_is_under_localhost() {
    let world = World::start();
    let preview = world.app("app").preview("3000");
    let reply = world.curl(&format!("http://{}/a?b", preview.authority().replace("8443", "8080"))).send();
    assert_eq!((reply.status, reply.header("location")), (308, vec![&*format!("{}/a?b", preview.origin)]));
}
