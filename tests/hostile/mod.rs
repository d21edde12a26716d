//! Peers that are ambiguous, slow, endless or too many, on either side of the edge and of the gateway.

mod abandoned;
mod cancellation;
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
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

/// Sends a GET, and returns the open connection with the response unread.
fn send_get(preview: &Preview<'_>, target: &str) -> TcpStream {
    let mut stream = connect();
    stream.write_all(head(preview, target).as_bytes()).unwrap();
    stream
}

/// Reads the response's status. Returns `None` if the connection ends first.
fn status_on(stream: &mut impl Read) -> Option<u16> {
    let mut start = [0; 12];
    stream.read_exact(&mut start).ok()?;
    Some(str::from_utf8(&start[9..]).unwrap().parse().unwrap())
}

/// A role's peak resident memory, in MiB.
fn peak(world: &World, role: &str) -> u64 {
    process_status(world.pid_of(role), "VmHWM").unwrap().parse::<u64>().unwrap() >> 10
}

fn descriptors(pid: u32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// A command that runs `script` against the edge, with the functions of `raw_client.py` in scope.
#[track_caller]
fn at_edge(preview: &Preview<'_>, script: &str) -> Command {
    let mut python = venv_python();
    python.args([
        "-u",
        "-c",
        &with_raw_client(script),
        "127.0.0.1:8080",
        preview.authority(),
        &preview.token,
    ]);
    python
}

/// A command that runs `script` in the sandbox against the gateway, with the functions of `raw_client.py` in scope. The
/// sandbox's policy must inspect TLS.
fn at_gateway(agent: &Sandbox<'_>, script: &str) -> Command {
    let mut python = agent.world.porthole(&format!("exec {} -- python3 -u -c", agent.name));
    python.args([&with_raw_client(script), "www.example.test:443", "www.example.test", "none"]);
    python
}

fn with_raw_client(script: &str) -> String {
    std::fs::read_to_string(format!("{FIXTURES}/raw_client.py")).unwrap() + script
}
