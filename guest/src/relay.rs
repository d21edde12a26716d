//! Reaches servers that listen only on the guest's loopback.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::{fs, io, thread};

use porthole_helper_protocol::{MAX_LISTED_PORTS, PORT, Reply};

pub(crate) fn serve(host: &TcpStream, port: u16) -> io::Result<()> {
    let loopback: [SocketAddr; 2] = [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    // A port that is free may be picked as the source, and the socket then connects to itself.
    let is_other = |server: &TcpStream| server.local_addr().ok() != server.peer_addr().ok();
    let Some(server) = loopback.iter().filter_map(|address| TcpStream::connect(address).ok()).find(is_other)
    else {
        return crate::reply(host, Reply::Refused);
    };
    server.set_nodelay(true)?;
    crate::reply(host, Reply::Done)?;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || pass(host, &server))?;
        pass(&server, host);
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

fn pass(mut from: &TcpStream, mut to: &TcpStream) {
    if io::copy(&mut from, &mut to).is_ok() {
        let _ = to.shutdown(Shutdown::Write);
    } else {
        // Ends the other direction too.
        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
    }
}
