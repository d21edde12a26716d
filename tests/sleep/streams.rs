//! Connections that are open while a sandbox sleeps.

use std::assert_matches;
use std::io::{Read, Write};

use tungstenite::Message;

use super::*;

const VITE: &str = r#"{"type":"ping"}"#;

#[test]
fn websocket_heartbeats_let_the_sandbox_sleep_and_real_data_wakes_it() {
    let world = World::start();
    let app = world.app("app");
    let mut tab = app.preview("3000").socket();
    app.set("--pause-after 1h --busy-cpu 0");
    assert!(echoes(&mut tab));
    eventually("the API says why it is awake", || {
        app.show()["awake_because"].as_array().unwrap().contains(&"stream".into())
    });

    tab.send(VITE.into()).unwrap();
    app.set("--pause-after 1s");
    eventually("it sleeps", || {
        tab.send(VITE.into()).and_then(|()| tab.send(Message::Ping("still there?".into()))).unwrap();
        app.show()["state"] == "paused"
    });
    tab.send(VITE.into()).unwrap();
    tab.send(Message::Ping("asleep?".into())).unwrap();
    while tab.read().unwrap() != Message::Pong("asleep?".into()) {}
    app.assert_is("paused", 0);

    tab.send("hello".into()).unwrap();
    while tab.read().unwrap() != "hello".into() {}
    assert_eq!(app.show()["wakes"], 1);
    app.wait_for_state("paused");
    tab.close(None).unwrap();
    assert_matches!(tab.read(), Ok(Message::Close(_)));
    app.assert_is("paused", 1);
}

#[test]
fn the_edge_replays_the_guests_heartbeat_reply_without_a_wake() {
    let world = World::start();
    let app = world.app("app");
    let mut tab = app.preview("3000").socket();
    for wakes in [1, 1] {
        app.act("pause");
        tab.send("ping".into()).unwrap();
        assert_eq!(tab.read().unwrap(), "ping".into());
        assert_eq!(app.show()["wakes"], wakes);
    }
    app.assert_is("paused", 1);
}

#[test]
fn the_rest_of_an_upload_wakes_the_sandbox() {
    let world = World::start();
    let app = world.app("app");
    let preview = app.preview("3000");
    let (mut visitor, host, token) = (preview.connect(), preview.authority(), &preview.token);
    write!(visitor, "POST / HTTP/1.1\r\nHost: {host}\r\nX-Porthole-Token: {token}\r\nContent-Length: 4\r\nConnection: close\r\n\r\nab").unwrap();
    eventually("the upload has begun", || app.requests().len() == 1);
    app.act("pause");
    visitor.write_all(b"cd").unwrap();
    let mut response = String::new();
    let _ = visitor.read_to_string(&mut response);
    assert_contains(&response, "\"length\": 4");
}

on_both_drivers!(upstream_data_wakes_a_paused_sandbox_but_not_a_stopped_one);

fn upstream_data_wakes_a_paused_sandbox_but_not_a_stopped_one(driver: Driver) {
    for scheme in ["http", "https"] {
        let world = World::start();
        world.apply(ALLOW);
        let agent = world.create(scheme, driver, "--policy test", "");
        let stream =
            agent.exec(&format!("curl -sSN -D - {scheme}://www.example.test/events")).in_background();
        stream.line_with("text/event-stream");
        agent.act("pause");
        release_upstream();
        stream.line_with("tick");
        agent.assert_is("running", 1);
        agent.act("stop");
        world.wait_for_timers();
        agent.assert_is("stopped", 1);
    }
}
