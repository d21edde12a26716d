//! One sandbox's slot.

use std::collections::BTreeSet;
use std::io;
use std::net::{SocketAddrV4, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::path::Path;

use porthole_config::Port;
use porthole_config::link::{GATEWAY_ADDRESS, GUEST_ADDRESS};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::net::{TcpSocket, TcpStream};

use crate::firewall::{self, DNS_PORT, PROXY_PORT};
use crate::links::{GUEST_END, Links, SLOT_END};
use crate::{Namespace, Result, Step, tap};

const BACKLOG: i32 = 1024;

const SLOT_SETTINGS: [(&str, &str); 5] = [
    ("ipv6/conf/all/disable_ipv6", "1"),
    ("ipv6/conf/default/disable_ipv6", "1"),
    // A new namespace inherits this from the host.
    ("ipv4/ip_forward", "0"),
    // Otherwise most refusals of UDP are swallowed, and the client waits.
    ("ipv4/icmp_ratemask", "0"),
    // Each look-up is a flow in the conntrack table that all slots share: let it go soon.
    ("netfilter/nf_conntrack_udp_timeout", "10"),
];

const GUEST_SETTINGS: [(&str, &str); 2] =
    [("ipv6/conf/default/disable_ipv6", "1"), ("ipv4/ip_unprivileged_port_start", "0")];

#[derive(Debug)]
pub struct Slot {
    namespace: Namespace,
}

impl Slot {
    /// Makes a slot with no link yet, pinned at `path` until [`Slot::remove`].
    pub async fn create(path: &Path, other_ports: &BTreeSet<Port>) -> Result<Self> {
        let namespace = Namespace::new().step("make a network namespace")?;
        firewall::install(&namespace, other_ports).await?;
        namespace.tune(&SLOT_SETTINGS).step("tune the slot")?;
        Self::remove(path)?;
        namespace.pin(path).step("pin the slot's namespace")?;
        Ok(Self { namespace })
    }

    /// Takes over a slot that an earlier process made.
    pub fn adopt(path: &Path) -> Result<Self> {
        Ok(Self { namespace: Namespace::open(path).step("open the slot's namespace")? })
    }

    /// The kernel frees the slot once its last socket and guest have gone too.
    pub fn remove(path: &Path) -> Result<()> {
        Namespace::unpin(path).step("remove the slot's namespace")
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// Links a VM: the result is the open tap, for the VMM.
    pub async fn add_tap(&self) -> Result<OwnedFd> {
        let tap =
            self.namespace.enter(|| tap::create(SLOT_END.device)).step("make a tap with /dev/net/tun")?;
        Links::of(&self.namespace)?.bring_up(SLOT_END, GUEST_END).await?;
        Ok(tap)
    }

    /// Links processes: the result is a namespace for them, with its address and route in place.
    pub async fn add_veth(&self) -> Result<Namespace> {
        let guest = Namespace::new().step("make a network namespace")?;
        guest.tune(&GUEST_SETTINGS).step("tune the guest's namespace")?;
        let (outside, inside) = (Links::of(&self.namespace)?, Links::of(&guest)?);
        outside.add_veth(&guest).await?;
        outside.bring_up(SLOT_END, GUEST_END).await?;
        inside.bring_up(GUEST_END, SLOT_END).await?;
        inside.route_through_gateway().await?;
        Ok(guest)
    }

    pub async fn set_other_ports(&self, ports: &BTreeSet<Port>) -> Result<()> {
        firewall::set_other_ports(&self.namespace, ports).await
    }

    /// Where the guest's look-ups arrive.
    pub fn listen_for_dns(&self) -> Result<(UdpSocket, TcpListener)> {
        let udp = self.bind(SocketType::DGRAM, DNS_PORT).step("listen for DNS in the slot")?;
        let tcp = self.bind(SocketType::STREAM, DNS_PORT).step("listen for DNS in the slot")?;
        Ok((udp.into(), tcp.into()))
    }

    /// Where the guest's connections arrive. `SO_ORIGINAL_DST` tells where each was going.
    pub fn listen_for_connections(&self) -> Result<TcpListener> {
        Ok(self.bind(SocketType::STREAM, PROXY_PORT).step("listen for connections in the slot")?.into())
    }

    /// Connects to a port of the guest's own address.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let socket = self.namespace.enter(TcpSocket::new_v4)?;
        socket.set_nodelay(true)?;
        socket.connect((GUEST_ADDRESS, port).into()).await
    }

    fn bind(&self, kind: SocketType, port: u16) -> io::Result<OwnedFd> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            self.namespace.enter(|| Ok(rustix::net::socket_with(AddressFamily::INET, kind, flags, None)?))?;
        // After a restart of the host, the gateway still holds the sockets that these replace.
        rustix::net::sockopt::set_socket_reuseport(&socket, true)?;
        rustix::net::bind(&socket, &SocketAddrV4::new(GATEWAY_ADDRESS, port))?;
        if kind == SocketType::STREAM {
            rustix::net::listen(&socket, BACKLOG)?;
        }
        Ok(socket)
    }
}
