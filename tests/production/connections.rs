//! The limits on the API's connections.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::TcpStream;
use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;

/// The descriptor limit. Each API key may use a quarter of it, and so may all unauthenticated clients together.
const DESCRIPTORS: usize = 1200;

fn connect() -> TcpStream {
    TcpStream::connect("127.0.0.1:7070").unwrap()
}

fn is_open(stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    stream.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

/// Sends a GET. Returns the status, and the connection with the rest of the response unread.
fn get(path: &str, key: &str) -> (u16, TcpStream) {
    let (mut stream, mut line) = (connect(), String::new());
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    write!(stream, "GET {path} HTTP/1.1\r\nHost: api\r\nAuthorization: Bearer {key}\r\n\r\n").unwrap();
    BufReader::new(&stream).read_line(&mut line).unwrap();
    (line.split(' ').nth(1).unwrap().parse().unwrap(), stream)
}

#[test]
fn a_connection_flood_does_not_lock_out_a_valid_key_at_the_same_address() {
    let own = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: own.maximum, ..own }).unwrap();
    let mut world = World::new();
    let mut up = Command::new("prlimit");
    up.arg(format!("--nofile={DESCRIPTORS}")).args([
        PORTHOLE,
        "up",
        "--dir",
        "state",
        "--config",
        "porthole.toml",
    ]);
    up.current_dir(world.path(""));
    world.up_with(up);
    let [greedy, other] =
        ["greedy", "other"].map(|name| world.cli(&format!("key create {name} --role read-only")).ok());
    let (greedy, other, most) = (greedy.trim(), other.trim(), DESCRIPTORS / 4);

    // A key's idle connections are closed to make room, so only open requests count towards its limit.
    let _idle = Vec::from_iter((0..10).map(|_| get("/v1/key", greedy)));
    let mut streams = Vec::from_iter((0..most).map(|_| get("/v1/events?follow=true", greedy)));
    assert!(streams.iter().all(|(status, _)| *status == 200));
    assert_eq!([get("/v1/key", greedy).0, get("/v1/key", other).0], [429, 200]);
    streams.pop();
    eventually("the key is let in again", || get("/v1/key", greedy).0 == 200);

    let silent = Vec::from_iter((0..DESCRIPTORS).map(|_| connect()));
    assert_eq!(get("/v1/key", other).0, 200);
    eventually("the oldest have been closed", || {
        silent.iter().filter(|stream| is_open(stream)).count() <= 256
    });
    assert!(is_open(silent.last().unwrap()));
    world.create("late", Driver::Process, "", "");
    let mut events = BufReader::new(&streams[0].1).lines().map(Result::unwrap);
    assert!(events.any(|event| event.contains("late")));
}

#[test]
fn a_control_that_relays_the_api_has_the_same_limit() {
    let cluster = Cluster::start_with("control", "");
    let relay = cluster.add("relay", "control", "");
    let silent = relay.enter(|| Vec::from_iter((0..300).map(|_| connect())));
    eventually("the oldest have been closed", || {
        silent.iter().filter(|stream| is_open(stream)).count() <= 256
    });
    relay.cli("sandbox list").ok();
}
