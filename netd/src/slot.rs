//! One sandbox's slot.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::Path;

use porthole_config::link::{GATEWAY_ADDRESS, Link};
use porthole_config::policy::Openings;
use tokio::net::{TcpSocket, TcpStream};

use crate::firewall::Firewall;
use crate::links::Links;
use crate::sockets::{self, Descriptors};
use crate::{Namespace, Result, Step, tap};

/// For both ends of a link, which has no delay and so needs little in flight. By default each connection that is not
/// read would grow to pin megabytes of the kernel's TCP memory, which the whole machine shares.
const BUFFER_SETTINGS: [(&str, &str, &str); 2] =
    [("ipv4", "tcp_rmem", "4096 131072 524288"), ("ipv4", "tcp_notsent_lowat", "262144")];

const SLOT_SETTINGS: [(&str, &str, &str); 7] = [
    ("ipv6", "conf/all/disable_ipv6", "1"),
    ("ipv6", "conf/default/disable_ipv6", "1"),
    // A new namespace inherits this from the host.
    ("ipv4", "ip_forward", "0"),
    // Otherwise most refusals of UDP are swallowed, and the client waits.
    ("ipv4", "icmp_ratemask", "0"),
    // A VM that sleeps acknowledges nothing, and its connections should last for hours, not minutes.
    ("ipv4", "tcp_retries2", "255"),
    // Flows that are over stay in the conntrack table, which all slots share: let them go soon.
    ("netfilter", "nf_conntrack_udp_timeout", "10"),
    ("netfilter", "nf_conntrack_tcp_timeout_time_wait", "10"),
];

const GUEST_SETTINGS: [(&str, &str, &str); 2] =
    [("ipv6", "conf/default/disable_ipv6", "1"), ("ipv4", "ip_unprivileged_port_start", "0")];

#[derive(Debug)]
pub struct Slot {
    namespace: Namespace,
    link: Link,
    /// Kept open, so that a guest's connections queue while the gateway restarts.
    sockets: Descriptors,
    firewall: Firewall,
}

impl Slot {
    /// Makes a slot with no link yet, pinned at `path`, in a folder that is for nothing else, until [`Slot::remove`].
    /// With a `link` of its own, it
    /// is for a guest that Porthole does not configure, and that may ask by DHCP.
    pub async fn create(path: &Path, link: Option<&Link>, openings: &Openings) -> Result<Self> {
        let namespace = Namespace::new().step("make a network namespace")?;
        // First, since a socket that is bound before its address exists does not send from it.
        Links::of(&namespace)?.take_every_address().await?;
        let slot = Self::furnish(namespace, link, openings)?;
        slot.namespace.tune(&SLOT_SETTINGS).step("tune the slot")?;
        Self::remove(path)?;
        slot.namespace.pin(path).step("pin the slot's namespace")?;
        Ok(slot)
    }

    /// Takes over a slot that an earlier process made. `None` if it is gone.
    pub fn adopt(path: &Path, link: Option<&Link>, openings: &Openings) -> Result<Option<Self>> {
        let Ok(namespace) = Namespace::open(path) else { return Ok(None) };
        Self::furnish(namespace, link, openings).map(Some)
    }

    fn furnish(namespace: Namespace, link: Option<&Link>, openings: &Openings) -> Result<Self> {
        namespace.tune(&BUFFER_SETTINGS).step("limit the slot's buffers")?;
        let (sockets, log_group) = namespace
            .enter(|| sockets::open(link.is_some()))
            .step("open the gateway's sockets in the slot")?;
        let firewall = namespace.enter(|| Firewall::new(log_group)).step("reach nftables")?;
        let slot = Self { namespace, link: link.cloned().unwrap_or_default(), sockets, firewall };
        slot.firewall.load(&slot.link, openings).step("load the slot's rules into nftables")?;
        Ok(slot)
    }

    /// The kernel frees the slot once its last socket and guest have gone too.
    pub fn remove(path: &Path) -> Result<()> {
        Namespace::unpin(path).step("remove the slot's namespace")
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// Links a VM: the result is the open tap, for the VMM. Once that has gone, another can be linked.
    pub async fn add_tap(&self, owner: Option<u32>) -> Result<OwnedFd> {
        let tap = self
            .namespace
            .enter(|| tap::create(self.link.tap.as_str(), owner))
            .step("make a tap with /dev/net/tun")?;
        Links::of(&self.namespace)?.bring_up_slot_end(&self.link).await?;
        Ok(tap)
    }

    /// Links processes: the result is a namespace for them, with its address and route in place.
    pub async fn add_veth(&self) -> Result<Namespace> {
        let guest = Namespace::new().step("make a network namespace")?;
        guest.tune(&[GUEST_SETTINGS, BUFFER_SETTINGS].concat()).step("tune the guest's namespace")?;
        let (outside, inside) = (Links::of(&self.namespace)?, Links::of(&guest)?);
        outside.add_veth(&self.link, &guest).await?;
        outside.bring_up_slot_end(&self.link).await?;
        inside.bring_up_guest_end(&self.link).await?;
        Ok(guest)
    }

    /// The same, with that namespace pinned at `path` until [`Slot::remove`].
    pub async fn add_pinned_veth(&self, path: &Path) -> Result<()> {
        Self::remove(path)?;
        self.add_veth().await?.pin(path).step("pin the guest's namespace")
    }

    /// Opens the firewall just so far.
    pub fn open(&self, openings: &Openings) -> Result<()> {
        self.firewall.open(openings).step("change the slot's rules in nftables")
    }

    /// For [`Sockets::from_descriptors`](crate::Sockets::from_descriptors).
    pub fn sockets(&self) -> io::Result<Vec<OwnedFd>> {
        self.sockets.iter().map(OwnedFd::try_clone).collect()
    }

    /// Connects to a port of the guest's own address.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        self.connect_from(self.link.gateway, port).await
    }

    /// The same from the one address that a helper listens to, whatever the link.
    pub async fn connect_to_helper(&self, port: u16) -> io::Result<TcpStream> {
        self.connect_from(GATEWAY_ADDRESS, port).await
    }

    async fn connect_from(&self, source: Ipv4Addr, port: u16) -> io::Result<TcpStream> {
        let socket = self.namespace.enter(TcpSocket::new_v4)?;
        socket.set_nodelay(true)?;
        // The link loses nothing and has no delay, so the host's choice, which may pace each packet, only costs.
        let _ = rustix::net::sockopt::set_tcp_congestion(&socket, "reno");
        if source != self.link.gateway {
            socket.bind((source, 0).into())?;
        }
        socket.connect((self.link.address, port).into()).await
    }
}
