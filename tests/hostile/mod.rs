//! Peers that are ambiguous, slow, endless or too many, on either side of the edge and of the gateway.

mod abandoned;
mod cuts;
mod framing;
mod limits;
mod peers;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use porthole_config::sandbox::Driver;
use serde_json::Value;

use crate::harness::*;

/// Under `.localhost`, previews are served without TLS, on port 8080.
const PLAIN: &str = "domain = 'preview.localhost'";

fn head(preview: &Preview<'_>, target: &str) -> String {
    format!(
        "GET {target} HTTP/1.1\r\nHost: {}\r\nX-Porthole-Token: {}\r\n\r\n",
        preview.authority(),
        preview.token
    )
}

fn connect() -> TcpStream {
    let stream = TcpStream::connect("127.0.0.1:8080").unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// The connection is kept, and no more is read from it.
fn ask(preview: &Preview<'_>, target: &str) -> TcpStream {
    let mut stream = connect();
    stream.write_all(head(preview, target).as_bytes()).unwrap();
    stream
}

/// `None` if the connection ends first.
fn status_on(stream: &mut impl Read) -> Option<u16> {
    let mut start = [0; 12];
    stream.read_exact(&mut start).ok()?;
    Some(str::from_utf8(&start[9..]).unwrap().parse().unwrap())
}

/// The most that a role has held, in MiB.
fn peak(world: &World, role: &str) -> u64 {
    process_status(world.pid_of(role), "VmHWM").unwrap().parse::<u64>().unwrap() >> 10
}

fn descriptors(pid: u32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// Runs a script that has `rude.py` before it, against the edge.
#[track_caller]
fn at_edge(preview: &Preview<'_>, script: &str) -> Command {
    let mut python = Command::new(format!("{}/venv/bin/python", tools()));
    python.args(["-u", "-c", &with_rude(script), "127.0.0.1:8080", preview.authority(), &preview.token]);
    python
}

/// The same from inside a sandbox, against the gateway. The policy must have that end TLS.
fn at_gateway(agent: &Sandbox<'_>, script: &str) -> Command {
    let mut python = agent.world.porthole(&format!("exec {} -- python3 -u -c", agent.name));
    python.args([&with_rude(script), "www.example.test:443", "www.example.test", "none"]);
    python
}

fn with_rude(script: &str) -> String {
    std::fs::read_to_string(format!("{FIXTURES}/rude.py")).unwrap() + script
}
