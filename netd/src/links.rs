//! Links, addresses and routes inside one namespace, over netlink.

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};

use futures_util::TryStreamExt;
use porthole_config::link::{GATEWAY_ADDRESS, Link, Mac};
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};

use crate::{Namespace, Result, Step};

const LOOPBACK: u32 = 1;

/// A veth's end in the guest's own namespace.
pub const GUEST_DEVICE: &str = "eth0";

pub(crate) struct Links(Handle);

impl Links {
    pub(crate) fn of(namespace: &Namespace) -> Result<Self> {
        let (connection, handle, _) = namespace.enter(rtnetlink::new_connection).step("open netlink")?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// Joins this namespace to `guest` with a veth pair.
    pub(crate) async fn add_veth(&self, link: &Link, guest: &Namespace) -> Result<()> {
        let peer = LinkUnspec::new_with_name(GUEST_DEVICE).setns_by_fd(guest.as_fd().as_raw_fd()).build();
        let pair = LinkVeth::new(link.tap.as_str(), GUEST_DEVICE)
            .set_info_data(InfoData::Veth(InfoVeth::Peer(peer)));
        self.0.link().add(pair.build()).execute().await.step("make a veth pair")
    }

    /// Only the guest's own address is routed to it, so the slot answers ARP for the rest of its network,
    /// where its resolver may be. Safe to repeat.
    pub(crate) async fn bring_up_slot_end(&self, link: &Link) -> Result<()> {
        let index = self.bring_up(link.tap.as_str(), link.gateway_mac, link.address, link.mac).await?;
        self.add_address(index, link.gateway, 32).await?;
        let route = RouteMessageBuilder::<Ipv4Addr>::new()
            .destination_prefix(link.address, 32)
            .output_interface(index);
        let route = route.scope(RouteScope::Link).pref_source(link.gateway).build();
        self.0.route().add(route).replace().execute().await.step("add the route to the guest")
    }

    /// Gives a guest's namespace loopback, and sends everything else to the slot.
    pub(crate) async fn bring_up_guest_end(&self, link: &Link) -> Result<()> {
        let index = self.bring_up(GUEST_DEVICE, link.mac, link.gateway, link.gateway_mac).await?;
        self.add_address(index, link.address, link.prefix).await?;
        self.add_default_route(RouteMessageBuilder::<Ipv4Addr>::new().gateway(link.gateway)).await
    }

    /// Lets a slot's own sockets have the datagrams that the firewall hands them, whatever their address.
    pub(crate) async fn take_every_address(&self) -> Result<()> {
        let route = RouteMessageBuilder::<Ipv4Addr>::new().kind(RouteType::Local).scope(RouteScope::Host);
        self.add_default_route(route.output_interface(LOOPBACK)).await?;
        self.add_address(LOOPBACK, GATEWAY_ADDRESS, 32).await
    }

    /// Returns the device's index.
    async fn bring_up(
        &self,
        device: &str,
        mac: Mac,
        neighbour: Ipv4Addr,
        neighbours_mac: Mac,
    ) -> Result<u32> {
        let found = self.0.link().get().match_name(device).execute().try_next().await;
        let index = found.step("find the link")?.ok_or("it is gone").step("find the link")?.header.index;
        let link = LinkUnspec::new_with_index(index).address(mac.0.to_vec()).up().build();
        self.0.link().set(link).execute().await.step("bring the link up")?;
        // Permanent entries do not count against the neighbour table that all namespaces share.
        let neighbour =
            self.0.neighbours().add(index, neighbour.into()).link_layer_address(&neighbours_mac.0);
        neighbour.replace().execute().await.step("add a neighbour").map(|()| index)
    }

    async fn add_address(&self, index: u32, address: Ipv4Addr, prefix: u8) -> Result<()> {
        self.0.address().add(index, address.into(), prefix).replace().execute().await.step("add an address")
    }

    async fn add_default_route(&self, route: RouteMessageBuilder<Ipv4Addr>) -> Result<()> {
        self.0
            .link()
            .set(LinkUnspec::new_with_index(LOOPBACK).up().build())
            .execute()
            .await
            .step("bring loopback up")?;
        self.0.route().add(route.build()).execute().await.step("add the default route")
    }
}
