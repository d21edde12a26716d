//! The gateway's sockets inside a slot. The host creates them, and passes their descriptors to the gateway.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use nix::sys::socket::{setsockopt, sockopt};
use porthole_config::Port;
use porthole_config::link::GATEWAY_ADDRESS;
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, ipproto, netlink};
use tokio::net::{TcpListener, UdpSocket};

use crate::{FirewallLog, TransparentUdp, firewall_log};

/// The port to which the firewall redirects the guest's TCP, and its UDP other than DNS.
pub(crate) const PROXY_PORT: u16 = 15001;
pub(crate) const DHCP_PORT: u16 = 67;
/// The default `ip_local_port_range` of a new namespace, from which connections to the guest get their source port.
pub(crate) const EPHEMERAL_PORTS: (u16, u16) = (32768, 60999);
const BACKLOG: i32 = 1024;

/// A slot's sockets, as the gateway holds them. Using them needs no privilege.
pub struct Sockets {
    /// Receives all DNS queries over UDP, whichever server they were addressed to.
    pub dns: UdpSocket,
    /// Accepts all TCP connections. `SO_ORIGINAL_DST` gives a connection's original destination.
    pub connections: TcpListener,
    pub datagrams: TransparentUdp,
    pub rejections: FirewallLog,
    pub dhcp: Option<UdpSocket>,
}

impl Sockets {
    pub fn from_descriptors(mut descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        let dhcp = (descriptors.len() == 6).then(|| descriptors.remove(5));
        let [dns, connections, incoming, outgoing, log] =
            descriptors.try_into().map_err(|_| io::Error::other("these are not a slot's sockets"))?;
        Ok(Self {
            dns: UdpSocket::from_std(dns.into())?,
            connections: TcpListener::from_std(connections.into())?,
            datagrams: TransparentUdp::new(incoming, outgoing)?,
            rejections: FirewallLog::new(log)?,
            dhcp: dhcp.map(|socket| UdpSocket::from_std(socket.into())).transpose()?,
        })
    }
}

/// Creates the sockets in the current namespace. Also returns the NFLOG group to which the firewall must log.
pub(crate) fn open(with_dhcp: bool) -> io::Result<(Vec<OwnedFd>, u16)> {
    let connections = bind_on_gateway(SocketType::STREAM, PROXY_PORT)?;
    // The link has no loss, so a congestion control that paces packets would only waste CPU.
    let _ = rustix::net::sockopt::set_tcp_congestion(&connections, "reno");
    rustix::net::listen(&connections, BACKLOG)?;
    let incoming = bind_on_gateway(SocketType::DGRAM, PROXY_PORT)?;
    setsockopt(&incoming, sockopt::IpTransparent, &true)?;
    setsockopt(&incoming, sockopt::Ipv4OrigDstAddr, &true)?;
    let outgoing = socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::RAW))?;
    let log = netfilter_socket()?;
    let group = firewall_log::subscribe(&log)?;
    let mut descriptors =
        vec![bind_on_gateway(SocketType::DGRAM, Port::DNS.get())?, connections, incoming, outgoing, log];
    if with_dhcp {
        descriptors.push(bind(SocketType::DGRAM, SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, DHCP_PORT))?);
    }
    Ok((descriptors, group))
}

pub(crate) fn netfilter_socket() -> io::Result<OwnedFd> {
    socket(AddressFamily::NETLINK, SocketType::RAW, Some(netlink::NETFILTER))
}

fn socket(family: AddressFamily, kind: SocketType, protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, protocol)?)
}

fn bind_on_gateway(kind: SocketType, port: u16) -> io::Result<OwnedFd> {
    bind(kind, SocketAddrV4::new(GATEWAY_ADDRESS, port))
}

fn bind(kind: SocketType, address: SocketAddrV4) -> io::Result<OwnedFd> {
    let socket = socket(AddressFamily::INET, kind, None)?;
    // After the host restarts, the gateway still holds the previous sockets on the same ports.
    rustix::net::sockopt::set_socket_reuseport(&socket, true)?;
    rustix::net::bind(&socket, &address)?;
    Ok(socket)
}
