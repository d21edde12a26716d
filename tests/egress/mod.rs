//! What a sandbox can reach, and what the operator can see of it.

mod changes;
mod clients;
mod dns;
mod escapes;
mod inspection;
mod limits;
mod log;
mod proxy;
mod rules;
mod trust;

use crate::harness::*;

/// Connects to the banner server from the sandbox. Returns `banner`, or `refused` if the firewall blocks, or `reset` if
/// the gateway blocks.
fn banner(agent: &Sandbox<'_>, host: impl std::fmt::Display) -> String {
    let script = format!(
        "try: print(create_connection(('{host}', 2222), 100).recv(6).decode(), end='')
         except ConnectionRefusedError: print(end='refused')
         except ConnectionResetError: print(end='reset')"
    );
    agent.python(&script).run().ok()
}

/// Sends a datagram that needs fragmentation to the echo server. Returns `echoed` or `refused`.
fn udp(agent: &Sandbox<'_>, host: impl std::fmt::Display, port: u16) -> String {
    let script = format!(
        "s = socket(type=SOCK_DGRAM); s.settimeout(100); s.connect(('{host}', {port})); sent = bytes(range(250)) * 16
         try: s.send(sent); print(end='echoed' if s.recv(9000) == sent else 'garbled')
         except ConnectionRefusedError: print(end='refused')"
    );
    agent.python(&script).run().ok()
}
