//! Relays the host's connections to servers that listen only on the guest's loopback, and lists the guest's listening
//! ports.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::{fs, io, thread};

use porthole_helper_protocol::{MAX_LISTED_PORTS, PORT, Reply};

use crate::frames::reply;

pub(crate) fn serve(host: &TcpStream, port: u16) -> io::Result<()> {
    let loopback: [SocketAddr; 2] = [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    // TCP self-connect: if nothing listens, the kernel may pick the same port as the source and connect the socket to
    // itself.
    let is_not_self_connected = |server: &TcpStream| server.local_addr().ok() != server.peer_addr().ok();
    let mut servers = loopback.iter().filter_map(|address| TcpStream::connect(address).ok());
    let Some(server) = servers.find(is_not_self_connected) else { return reply(host, Reply::Refused) };
    server.set_nodelay(true)?;
    reply(host, Reply::Done)?;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || copy(host, &server))?;
        copy(&server, host);
        Ok(())
    })
}

pub(crate) fn listening() -> Reply {
    const LISTEN: &str = "0A";
    let tables =
        ["/proc/net/tcp", "/proc/net/tcp6"].map(|table| fs::read_to_string(table).unwrap_or_default());
    let ports = tables.iter().flat_map(|table| table.lines()).filter_map(|line| {
        let [_, local, _, LISTEN, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        u16::from_str_radix(local.rsplit_once(':')?.1, 16).ok()
    });
    let ports: BTreeSet<_> = ports.filter(|port| *port != PORT).collect();
    Reply::Listening(ports.into_iter().take(MAX_LISTED_PORTS).collect())
}

fn copy(mut from: &TcpStream, mut to: &TcpStream) {
    if io::copy(&mut from, &mut to).is_ok() {
        let _ = to.shutdown(Shutdown::Write);
    } else {
        // On an error, end the other direction too.
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    }
}
