//! One sandbox's slot.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use porthole_config::link::GUEST_ADDRESS;
use porthole_config::policy::Openings;
use tokio::net::{TcpSocket, TcpStream};

use crate::links::{GUEST_END, Links, SLOT_END};
use crate::sockets::{self, Descriptors};
use crate::{Namespace, Result, Step, firewall, tap};

const SLOT_SETTINGS: [(&str, &str); 7] = [
    ("ipv6/conf/all/disable_ipv6", "1"),
    ("ipv6/conf/default/disable_ipv6", "1"),
    // A new namespace inherits this from the host.
    ("ipv4/ip_forward", "0"),
    // Otherwise most refusals of UDP are swallowed, and the client waits.
    ("ipv4/icmp_ratemask", "0"),
    // A VM that sleeps acknowledges nothing, and its connections should last for hours, not minutes.
    ("ipv4/tcp_retries2", "255"),
    // Flows that are over stay in the conntrack table, which all slots share: let them go soon.
    ("netfilter/nf_conntrack_udp_timeout", "10"),
    ("netfilter/nf_conntrack_tcp_timeout_time_wait", "10"),
];

const GUEST_SETTINGS: [(&str, &str); 2] =
    [("ipv6/conf/default/disable_ipv6", "1"), ("ipv4/ip_unprivileged_port_start", "0")];

#[derive(Debug)]
pub struct Slot {
    namespace: Namespace,
    /// Kept open, so that a guest's connections queue while the gateway restarts.
    sockets: Descriptors,
    log_group: u16,
}

impl Slot {
    /// Makes a slot with no link yet, pinned at `path` until [`Slot::remove`].
    pub async fn create(path: &Path, openings: &Openings) -> Result<Self> {
        let slot = Self::furnish(Namespace::new().step("make a network namespace")?, openings).await?;
        slot.namespace.tune(&SLOT_SETTINGS).step("tune the slot")?;
        Links::of(&slot.namespace)?.take_every_address().await?;
        Self::remove(path)?;
        slot.namespace.pin(path).step("pin the slot's namespace")?;
        Ok(slot)
    }

    /// Takes over a slot that an earlier process made. `None` if it is gone.
    pub async fn adopt(path: &Path, openings: &Openings) -> Result<Option<Self>> {
        let Ok(namespace) = Namespace::open(path) else { return Ok(None) };
        Self::furnish(namespace, openings).await.map(Some)
    }

    async fn furnish(namespace: Namespace, openings: &Openings) -> Result<Self> {
        let (sockets, log_group) =
            namespace.enter(sockets::open).step("open the gateway's sockets in the slot")?;
        let slot = Self { namespace, sockets, log_group };
        slot.open(openings).await?;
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

    /// Opens the firewall just so far.
    pub async fn open(&self, openings: &Openings) -> Result<()> {
        firewall::load(&self.namespace, openings, self.log_group).await
    }

    /// For [`Sockets::from_descriptors`](crate::Sockets::from_descriptors).
    pub fn sockets(&self) -> io::Result<Vec<OwnedFd>> {
        self.sockets.iter().map(OwnedFd::try_clone).collect()
    }

    /// Connects to a port of the guest's own address.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let socket = self.namespace.enter(TcpSocket::new_v4)?;
        socket.set_nodelay(true)?;
        socket.connect((GUEST_ADDRESS, port).into()).await
    }
}
