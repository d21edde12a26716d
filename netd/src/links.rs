//! Links, addresses and routes inside one namespace, over netlink.

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};

use futures_util::TryStreamExt;
use porthole_config::link::{GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC, PREFIX_LENGTH};
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};

use crate::{Namespace, Result, Step};

const LOOPBACK: u32 = 1;

/// One end of the link between a slot and its guest.
#[derive(Clone, Copy)]
pub(crate) struct End {
    pub(crate) device: &'static str,
    address: Ipv4Addr,
    mac: [u8; 6],
}

pub(crate) const SLOT_END: End = End { device: "guest0", address: GATEWAY_ADDRESS, mac: GATEWAY_MAC };
pub(crate) const GUEST_END: End = End { device: "eth0", address: GUEST_ADDRESS, mac: GUEST_MAC };

pub(crate) struct Links(Handle);

impl Links {
    pub(crate) fn of(namespace: &Namespace) -> Result<Self> {
        let (connection, handle, _) = namespace.enter(rtnetlink::new_connection).step("open netlink")?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// Joins this namespace to `guest` with a veth pair.
    pub(crate) async fn add_veth(&self, guest: &Namespace) -> Result<()> {
        let peer = LinkUnspec::new_with_name(GUEST_END.device).setns_by_fd(guest.as_fd().as_raw_fd()).build();
        let pair = LinkVeth::new(SLOT_END.device, GUEST_END.device)
            .set_info_data(InfoData::Veth(InfoVeth::Peer(peer)));
        self.0.link().add(pair.build()).execute().await.step("make a veth pair")
    }

    /// Safe to repeat.
    pub(crate) async fn bring_up(&self, own: End, other: End) -> Result<()> {
        let mut found = self.0.link().get().match_name(own.device).execute();
        let index = found
            .try_next()
            .await
            .step("find the link")?
            .ok_or("it is gone")
            .step("find the link")?
            .header
            .index;

        let link = LinkUnspec::new_with_index(index).address(own.mac.to_vec()).up().build();
        self.0.link().set(link).execute().await.step("bring the link up")?;
        self.0
            .address()
            .add(index, own.address.into(), PREFIX_LENGTH)
            .replace()
            .execute()
            .await
            .step("add an address")?;
        // Permanent entries do not count against the neighbour table that all namespaces share.
        let neighbour = self.0.neighbours().add(index, other.address.into()).link_layer_address(&other.mac);
        neighbour.replace().execute().await.step("add a neighbour")
    }

    /// Gives a guest's namespace loopback, and sends everything else to the slot.
    pub(crate) async fn route_through_gateway(&self) -> Result<()> {
        self.add_default_route(RouteMessageBuilder::<Ipv4Addr>::new().gateway(GATEWAY_ADDRESS)).await
    }

    /// Lets a slot's own sockets have the datagrams that the firewall hands them, whatever their address.
    pub(crate) async fn take_every_address(&self) -> Result<()> {
        let route = RouteMessageBuilder::<Ipv4Addr>::new().kind(RouteType::Local).scope(RouteScope::Host);
        self.add_default_route(route.output_interface(LOOPBACK)).await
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
