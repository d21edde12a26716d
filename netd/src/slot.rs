//! Creates, adopts and removes a sandbox's slot, links the guest to it, and connects to the guest's ports.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::Path;

use porthole_config::link::{GATEWAY_ADDRESS, Link};
use porthole_config::policy::Openings;
use tokio::net::{TcpSocket, TcpStream};

use crate::firewall::Firewall;
use crate::links::Links;
use crate::{Context, Namespace, Result, sockets, tap};

/// Small TCP buffers for both ends of the link, which has no latency and so needs little data in flight. With the
/// defaults, each unread connection would grow to megabytes of the kernel's TCP memory, which the whole machine shares.
const BUFFER_SYSCTLS: [(&str, &str, &str); 2] =
    [("ipv4", "tcp_rmem", "4096 131072 524288"), ("ipv4", "tcp_notsent_lowat", "262144")];

const SLOT_SYSCTLS: [(&str, &str, &str); 7] = [
    ("ipv6", "conf/all/disable_ipv6", "1"),
    ("ipv6", "conf/default/disable_ipv6", "1"),
    // A new namespace would otherwise inherit the machine's setting.
    ("ipv4", "ip_forward", "0"),
    // Otherwise ICMP rate limiting drops most "port unreachable" replies, and UDP clients wait for a timeout.
    ("ipv4", "icmp_ratemask", "0"),
    // A paused VM acknowledges nothing, and its connections should survive for hours, not minutes.
    ("ipv4", "tcp_retries2", "255"),
    // Finished flows should soon leave the conntrack table, which all slots share.
    ("netfilter", "nf_conntrack_udp_timeout", "10"),
    ("netfilter", "nf_conntrack_tcp_timeout_time_wait", "10"),
];

const GUEST_SYSCTLS: [(&str, &str, &str); 2] =
    [("ipv6", "conf/default/disable_ipv6", "1"), ("ipv4", "ip_unprivileged_port_start", "0")];

#[derive(Debug)]
pub struct Slot {
    namespace: Namespace,
    link: Link,
    /// Kept open, so that a guest's connections queue while the gateway restarts.
    sockets: Vec<OwnedFd>,
    firewall: Firewall,
}

impl Slot {
    /// Creates a slot with no guest linked yet. Its namespace is pinned at `path` until [`Slot::remove`]; the parent
    /// folder must hold only pins.
    ///
    /// `link` gives the addresses of a guest that Porthole does not configure. The slot then has a DHCP socket too.
    pub async fn create(path: &Path, link: Option<&Link>, openings: &Openings) -> Result<Self> {
        let namespace = Namespace::new().context("make a network namespace")?;
        // Addresses come first: a socket that is bound before its address exists does not send from that address.
        Links::open(&namespace)?.make_all_addresses_local().await?;
        let slot = Self::with_sockets_and_firewall(namespace, link, openings)?;
        slot.namespace.set_sysctls(&SLOT_SYSCTLS).context("set the slot's sysctls")?;
        Self::remove(path)?;
        slot.namespace.pin(path).context("pin the slot's namespace")?;
        Ok(slot)
    }

    /// Takes over a slot that an earlier host process created. Returns `None` if the slot no longer exists.
    pub fn adopt(path: &Path, link: Option<&Link>, openings: &Openings) -> Result<Option<Self>> {
        let Ok(namespace) = Namespace::open(path) else { return Ok(None) };
        Self::with_sockets_and_firewall(namespace, link, openings).map(Some)
    }

    fn with_sockets_and_firewall(
        namespace: Namespace,
        link: Option<&Link>,
        openings: &Openings,
    ) -> Result<Self> {
        namespace.set_sysctls(&BUFFER_SYSCTLS).context("limit the slot's buffers")?;
        let opened = namespace.enter(|| sockets::open(link.is_some()));
        let (sockets, log_group) = opened.context("open the gateway's sockets in the slot")?;
        let firewall =
            namespace.enter(|| Firewall::new(log_group)).context("open a netlink socket to nftables")?;
        let slot = Self { namespace, link: link.cloned().unwrap_or_default(), sockets, firewall };
        slot.firewall.load(&slot.link, openings).context("load the slot's rules into nftables")?;
        Ok(slot)
    }

    /// Unpins the slot. The kernel frees it once its sockets are closed and its guest has exited.
    pub fn remove(path: &Path) -> Result<()> {
        Namespace::unpin(path).context("remove the slot's namespace")
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// Links a VM to the slot, and returns the open tap for the VMM. Can be called again once that tap is closed.
    pub async fn add_tap(&self, owner: Option<u32>) -> Result<OwnedFd> {
        let tap = self.namespace.enter(|| tap::create(self.link.tap.as_str(), owner));
        let tap = tap.context("make a tap with /dev/net/tun")?;
        Links::open(&self.namespace)?.bring_up_slot_end(&self.link).await?;
        Ok(tap)
    }

    /// Links a group of processes to the slot. Returns a new namespace for them, with its address and default route
    /// set.
    pub async fn add_veth(&self) -> Result<Namespace> {
        let guest = Namespace::new().context("make a network namespace")?;
        guest.set_sysctls(&[GUEST_SYSCTLS, BUFFER_SYSCTLS].concat()).context("set the guest's sysctls")?;
        let (outside, inside) = (Links::open(&self.namespace)?, Links::open(&guest)?);
        outside.add_veth(&self.link, &guest).await?;
        outside.bring_up_slot_end(&self.link).await?;
        inside.bring_up_guest_end(&self.link).await?;
        Ok(guest)
    }

    /// Like [`Slot::add_veth`], but pins the guest's namespace at `path` until [`Slot::remove`].
    pub async fn add_pinned_veth(&self, path: &Path) -> Result<()> {
        Self::remove(path)?;
        self.add_veth().await?.pin(path).context("pin the guest's namespace")
    }

    /// Replaces the address and port ranges that the firewall redirects to the gateway.
    pub fn open(&self, openings: &Openings) -> Result<()> {
        self.firewall.set_openings(openings).context("change the slot's rules in nftables")
    }

    /// Duplicates the gateway's sockets, for [`Sockets::from_descriptors`](crate::Sockets::from_descriptors).
    pub fn sockets(&self) -> io::Result<Vec<OwnedFd>> {
        self.sockets.iter().map(OwnedFd::try_clone).collect()
    }

    /// Connects to a port on the guest's link address.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        self.connect_from(self.link.gateway, port).await
    }

    /// Connects from `GATEWAY_ADDRESS`, whatever the link's addresses, because the helper accepts no other source.
    pub async fn connect_to_helper(&self, port: u16) -> io::Result<TcpStream> {
        self.connect_from(GATEWAY_ADDRESS, port).await
    }

    async fn connect_from(&self, source: Ipv4Addr, port: u16) -> io::Result<TcpStream> {
        let socket = self.namespace.enter(TcpSocket::new_v4)?;
        socket.set_nodelay(true)?;
        // The link has no loss or latency, so the machine's congestion control, which may pace packets, would only
        // waste CPU.
        let _ = rustix::net::sockopt::set_tcp_congestion(&socket, "reno");
        if source != self.link.gateway {
            socket.bind((source, 0).into())?;
        }
        socket.connect((self.link.address, port).into()).await
    }
}
