//! A slot's nftables table. It hands the gateway what a policy might allow and refuses the rest at
//! once. Nothing rests on it for containment: the slot has no uplink.

mod netlink;
mod table;

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use libc::{NF_ACCEPT, NF_DROP, NF_INET_LOCAL_OUT, NF_INET_PRE_ROUTING};
use porthole_config::Port;
use porthole_config::link::{GATEWAY_ADDRESS, Link};
use porthole_config::policy::Transport::{Tcp, Udp};
use porthole_config::policy::{Opening, Openings};
use rustix::net::{AddressFamily, SocketType};

use self::table::Part::{Destination, DestinationPort, Source, SourcePort};
use self::table::{Rule, Table};
use crate::Ground;
use crate::sockets::{self, DHCP_PORT, DIALLING_PORTS, RELAY_PORT};

const TCP_OPENINGS: &str = "tcp_openings";
const UDP_OPENINGS: &str = "udp_openings";
const FLOOD: &str = "flood";
const DHCP_PER_SECOND: u32 = 20;
const MULTICAST_AND_ABOVE: (Ipv4Addr, Ipv4Addr) = (Ipv4Addr::new(224, 0, 0, 0), Ipv4Addr::BROADCAST);

/// Its socket is kept, since closing one after a change waits for the kernel to free the old rules.
#[derive(Debug)]
pub(crate) struct Firewall {
    socket: OwnedFd,
    log_group: u16,
}

impl Firewall {
    /// For the current namespace.
    pub(crate) fn new(log_group: u16) -> io::Result<Self> {
        let protocol = Some(rustix::net::netlink::NETFILTER);
        Ok(Self { socket: sockets::socket(AddressFamily::NETLINK, SocketType::RAW, protocol)?, log_group })
    }

    /// Replaces every rule in one step. Connections that are open stay so.
    pub(crate) fn load(&self, link: &Link, openings: &Openings) -> io::Result<()> {
        let mut table = self.of_policy(openings);
        self.arrive(&mut table, link);
        leave(&mut table, link);
        divert(&mut table, link);
        self.judge(&mut table);
        table.commit(&self.socket)
    }

    /// The same for the few rules that follow from the policy.
    pub(crate) fn open(&self, openings: &Openings) -> io::Result<()> {
        self.of_policy(openings).commit(&self.socket)
    }

    fn of_policy(&self, Openings { openings, flows_per_second }: &Openings) -> Table {
        let mut table = Table::new();
        table.chain(TCP_OPENINGS);
        for opening in openings.iter().filter(|opening| opening.transport == Tcp) {
            within(&mut table, opening).divert(GATEWAY_ADDRESS, RELAY_PORT);
        }
        table.chain(UDP_OPENINGS);
        // Address translation would lose where a datagram was going.
        for opening in openings.iter().filter(|opening| opening.transport == Udp) {
            within(&mut table, opening).hand_to(GATEWAY_ADDRESS, RELAY_PORT).untrack().mark().accept();
        }
        // This guards the conntrack table.
        table.chain(FLOOD);
        table.rule().exceeds(*flows_per_second).log(self.log_group, Ground::Flood.prefix()).discard();
        table
    }

    /// What is marked here is let in, and takes no place in the conntrack table, which all slots share.
    fn arrive(&self, table: &mut Table, link: &Link) {
        table.hook("arrive", "filter", NF_INET_PRE_ROUTING, libc::NF_IP_PRI_RAW, NF_ACCEPT);
        let answer = table.rule().carries(Tcp).is(Source, link.address).is(Destination, link.gateway);
        answer.lies_in(DestinationPort, [DIALLING_PORTS]).opens_nothing().untrack().mark().accept();
        for server in [link.gateway, Ipv4Addr::BROADCAST] {
            let dhcp = table.rule().carries(Udp).is(DestinationPort, DHCP_PORT).is(Destination, server);
            dhcp.keeps_within(DHCP_PER_SECOND).untrack().mark().accept();
        }
        table.rule().differs(Source, link.address).log(self.log_group, Ground::Forged.prefix()).discard();
        accept_for_slot(table, link);
        table.rule().lies_in(Destination, [MULTICAST_AND_ABOVE]).accept();
        table.rule().carries(Udp).is(DestinationPort, Port::DNS.get()).accept();
        table.rule().jump(UDP_OPENINGS);
    }

    fn judge(&self, table: &mut Table) {
        table.hook("judge", "filter", NF_INET_PRE_ROUTING, libc::NF_IP_PRI_FILTER, NF_DROP);
        table.rule().was_marked().accept();
        table.rule().in_known_flow().accept();
        // A stray of some connection that has been cut, and not worth an entry in the log.
        table.rule().carries(Tcp).opens_nothing().reset();
        table.rule().jump(FLOOD);
        table.rule().was_diverted().accept();
        table
            .rule()
            .carries(Udp)
            .is(Destination, GATEWAY_ADDRESS)
            .is(DestinationPort, Port::DNS.get())
            .accept();
        table.rule().log(self.log_group, Ground::Closed.prefix()).go_on();
        table.rule().carries(Tcp).reset();
        table.rule().reject();
    }
}

fn leave(table: &mut Table, link: &Link) {
    table.hook("leave", "filter", NF_INET_LOCAL_OUT, libc::NF_IP_PRI_RAW, NF_ACCEPT);
    table.rule().carries(Udp).differs(SourcePort, Port::DNS.get()).untrack().go_on();
    let dial = table.rule().carries(Tcp).is(Source, link.gateway).lies_in(SourcePort, [DIALLING_PORTS]);
    dial.untrack().go_on();
}

fn divert(table: &mut Table, link: &Link) {
    table.hook("divert", "nat", NF_INET_PRE_ROUTING, libc::NF_IP_PRI_NAT_DST, NF_ACCEPT);
    let dns = Port::DNS.get();
    table.rule().carries(Udp).is(DestinationPort, dns).divert(GATEWAY_ADDRESS, dns);
    for port in [dns, 80, 443] {
        table.rule().carries(Tcp).is(DestinationPort, port).divert(GATEWAY_ADDRESS, RELAY_PORT);
    }
    accept_for_slot(table, link);
    table.rule().jump(TCP_OPENINGS);
}

/// No opening is meant for the slot's own addresses.
fn accept_for_slot(table: &mut Table, link: &Link) {
    table.rule().is(Destination, GATEWAY_ADDRESS).accept();
    if link.gateway != GATEWAY_ADDRESS {
        table.rule().is(Destination, link.gateway).accept();
    }
}

fn within<'a>(table: &'a mut Table, Opening { transport, ports, addresses }: &Opening) -> Rule<'a> {
    let ports = ports.ranges().iter().map(|range| range.bounds());
    table
        .rule()
        .carries(*transport)
        .lies_in(Destination, addresses.iter().copied())
        .lies_in(DestinationPort, ports)
}
