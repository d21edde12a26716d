//! Configures the links, addresses and routes of one network namespace, over rtnetlink.

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};

use futures_util::TryStreamExt;
use porthole_config::link::{GATEWAY_ADDRESS, Link, Mac};
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::packet_route::neighbour::NeighbourState;
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, NeighbourMessageBuilder, RouteMessageBuilder};

use crate::{Context, Namespace, Result};

const LOOPBACK: u32 = 1;

/// The name of the veth device inside the guest's own namespace.
pub const GUEST_DEVICE: &str = "eth0";

pub(crate) struct Links(Handle);

impl Links {
    pub(crate) fn open(namespace: &Namespace) -> Result<Self> {
        let (connection, handle, _) = namespace.enter(rtnetlink::new_connection).context("open netlink")?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// Joins this namespace to `guest` with a veth pair.
    pub(crate) async fn add_veth(&self, link: &Link, guest: &Namespace) -> Result<()> {
        let peer = LinkUnspec::new_with_name(GUEST_DEVICE).setns_by_fd(guest.as_fd().as_raw_fd()).build();
        let pair = LinkVeth::new(link.tap.as_str(), GUEST_DEVICE)
            .set_info_data(InfoData::Veth(vec![InfoVeth::Peer(peer)]));
        self.0.link().add(pair.build()).execute().await.context("make a veth pair")
    }

    /// Configures the slot's end of the link. Idempotent.
    ///
    /// Only the guest's own address is routed to the link, so the slot answers ARP for the rest of the guest's subnet,
    /// where the guest's DNS resolver may be.
    pub(crate) async fn bring_up_slot_end(&self, link: &Link) -> Result<()> {
        let index = self.bring_up(link.tap.as_str(), link.gateway_mac, link.address, link.mac).await?;
        self.add_address(index, link.gateway, 32).await?;
        let route = RouteMessageBuilder::<Ipv4Addr>::new_static().destination_prefix(link.address, 32);
        let route = route.output_interface(index).scope(RouteScope::Link).pref_source(link.gateway).build();
        self.0.route().replace(route).execute().await.context("add the route to the guest")
    }

    /// Configures the guest's end of a veth pair: its address, loopback, and a default route to the slot.
    pub(crate) async fn bring_up_guest_end(&self, link: &Link) -> Result<()> {
        let index = self.bring_up(GUEST_DEVICE, link.mac, link.gateway, link.gateway_mac).await?;
        self.add_address(index, link.address, link.prefix).await?;
        self.add_default_route(RouteMessageBuilder::<Ipv4Addr>::new_static().gateway(link.gateway)).await
    }

    /// Makes every address local (AnyIP), so that the slot's sockets receive the datagrams that TPROXY assigns to them,
    /// whatever the destination.
    pub(crate) async fn make_all_addresses_local(&self) -> Result<()> {
        let route =
            RouteMessageBuilder::<Ipv4Addr>::new_static().kind(RouteType::Local).scope(RouteScope::Host);
        self.add_default_route(route.output_interface(LOOPBACK)).await?;
        self.add_address(LOOPBACK, GATEWAY_ADDRESS, 32).await
    }

    /// Sets a device's MAC address, brings it up, adds a neighbour entry for its peer, and returns its index.
    async fn bring_up(&self, device: &str, mac: Mac, neighbour: Ipv4Addr, neighbour_mac: Mac) -> Result<u32> {
        let found = self.0.link().dump().match_name(device).execute().try_next().await;
        let index =
            found.context("find the link")?.ok_or("it is gone").context("find the link")?.header.index;
        let link = LinkUnspec::new_with_ifindex(index).address(mac.0.to_vec()).up().build();
        self.0.link().set(link).execute().await.context("bring the link up")?;
        // A permanent entry does not count against the limit of the neighbour table, which all namespaces share.
        let entry = NeighbourMessageBuilder::new().ifindex(index).destination(neighbour.into());
        let entry = entry.link_layer_address(&neighbour_mac.0).state(NeighbourState::Permanent).build();
        self.0.neighbour().replace(entry).execute().await.context("add a neighbour").map(|()| index)
    }

    async fn add_address(&self, index: u32, address: Ipv4Addr, prefix: u8) -> Result<()> {
        let request = self.0.address().replace_ip(index, address.into(), prefix);
        request.execute().await.context("add an address")
    }

    async fn add_default_route(&self, route: RouteMessageBuilder<Ipv4Addr>) -> Result<()> {
        let loopback = LinkUnspec::new_with_ifindex(LOOPBACK).up().build();
        self.0.link().set(loopback).execute().await.context("bring loopback up")?;
        self.0.route().add(route.build()).execute().await.context("add the default route")
    }
}
