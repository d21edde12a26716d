//! The gateway's sockets inside a slot. The host makes them, and passes them over as descriptors.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use nix::sys::socket::{setsockopt, sockopt};
use porthole_config::Port;
use porthole_config::link::GATEWAY_ADDRESS;
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, ipproto};
use tokio::net::{TcpListener, UdpSocket};

use crate::{Datagrams, Rejections, rejections};

/// For TCP and for UDP.
pub(crate) const RELAY_PORT: u16 = 15001;
pub(crate) const DHCP_PORT: u16 = 67;
/// Those that the kernel picks from in a new namespace.
pub(crate) const DIALLING_PORTS: (u16, u16) = (32768, 60999);
const BACKLOG: i32 = 1024;

pub(crate) type Descriptors = Vec<OwnedFd>;

/// The gateway's end. Using them takes no privilege.
pub struct Sockets {
    /// Look-ups over UDP, whichever server they were meant for.
    pub dns: UdpSocket,
    /// All TCP. `SO_ORIGINAL_DST` tells where a connection was going.
    pub connections: TcpListener,
    pub datagrams: Datagrams,
    pub rejections: Rejections,
    pub dhcp: Option<UdpSocket>,
}

impl Sockets {
    pub fn from_descriptors(mut descriptors: Descriptors) -> io::Result<Self> {
        let dhcp = (descriptors.len() == 6).then(|| descriptors.remove(5));
        let [dns, connections, incoming, outgoing, log] =
            descriptors.try_into().map_err(|_| io::Error::other("these are not a slot's sockets"))?;
        Ok(Self {
            dns: UdpSocket::from_std(dns.into())?,
            connections: TcpListener::from_std(connections.into())?,
            datagrams: Datagrams::new(incoming, outgoing)?,
            rejections: Rejections::new(log)?,
            dhcp: dhcp.map(|socket| UdpSocket::from_std(socket.into())).transpose()?,
        })
    }
}

/// Makes them in the current namespace. Also returns the group to which the firewall must log.
pub(crate) fn open(with_dhcp: bool) -> io::Result<(Descriptors, u16)> {
    let connections = bound(SocketType::STREAM, RELAY_PORT)?;
    // As for dials: this link loses nothing, so pacing only costs.
    let _ = rustix::net::sockopt::set_tcp_congestion(&connections, "reno");
    rustix::net::listen(&connections, BACKLOG)?;
    let incoming = bound(SocketType::DGRAM, RELAY_PORT)?;
    setsockopt(&incoming, sockopt::IpTransparent, &true)?;
    setsockopt(&incoming, sockopt::Ipv4OrigDstAddr, &true)?;
    let outgoing = socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::RAW))?;
    let (log, group) = rejections::subscribe()?;
    let mut descriptors =
        vec![bound(SocketType::DGRAM, Port::DNS.get())?, connections, incoming, outgoing, log];
    if with_dhcp {
        descriptors.push(bound_to(SocketType::DGRAM, SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, DHCP_PORT))?);
    }
    Ok((descriptors, group))
}

pub(crate) fn socket(
    family: AddressFamily,
    kind: SocketType,
    protocol: Option<Protocol>,
) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, protocol)?)
}

fn bound(kind: SocketType, port: u16) -> io::Result<OwnedFd> {
    bound_to(kind, SocketAddrV4::new(GATEWAY_ADDRESS, port))
}

fn bound_to(kind: SocketType, address: SocketAddrV4) -> io::Result<OwnedFd> {
    let socket = socket(AddressFamily::INET, kind, None)?;
    // After a restart of the host, the gateway still holds the sockets that these replace.
    rustix::net::sockopt::set_socket_reuseport(&socket, true)?;
    rustix::net::bind(&socket, &address)?;
    Ok(socket)
}
