//! A slot's nftables rules. They redirect to the gateway all traffic that the policy might allow, and reject the rest
//! at once. Containment does not depend on these rules, because the slot has no uplink.
//!
//! The chains must keep their names: after an upgrade, the host replaces the rules of existing slots chain by chain.

mod batch;
mod expression;
mod table;

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use libc::{NF_ACCEPT, NF_DROP};
use netlink_packet_netfilter::nftables::InetHookNumber::{LocalOut, PreRouting};
use porthole_config::Port;
use porthole_config::link::{GATEWAY_ADDRESS, Link};
use porthole_config::policy::Transport::{Tcp, Udp};
use porthole_config::policy::{Opening, Openings};

use self::table::Field::{Destination, DestinationPort, Source, SourcePort};
use self::table::{Rule, Table};
use crate::RejectReason;
use crate::sockets::{self, DHCP_PORT, EPHEMERAL_PORTS, PROXY_PORT};

const TCP_OPENINGS: &str = "tcp_openings";
const UDP_OPENINGS: &str = "udp_openings";
const FLOOD: &str = "flood";
const DHCP_PER_SECOND: u32 = 20;
const MULTICAST_AND_ABOVE: (Ipv4Addr, Ipv4Addr) = (Ipv4Addr::new(224, 0, 0, 0), Ipv4Addr::BROADCAST);

/// The netlink socket stays open, because closing it after a change blocks until the kernel has freed the old rules.
#[derive(Debug)]
pub(crate) struct Firewall {
    socket: OwnedFd,
    log_group: u16,
}

impl Firewall {
    /// Opens the firewall of the current network namespace. Its rules will log to the NFLOG group `log_group`.
    pub(crate) fn new(log_group: u16) -> io::Result<Self> {
        Ok(Self { socket: sockets::netfilter_socket()?, log_group })
    }

    /// Replaces all rules atomically. Open connections are not affected.
    pub(crate) fn load(&self, link: &Link, openings: &Openings) -> io::Result<()> {
        let mut table = self.policy_chains(openings);
        self.raw_prerouting_chain(&mut table, link);
        raw_output_chain(&mut table, link);
        nat_chain(&mut table, link);
        self.filter_chain(&mut table);
        table.commit(&self.socket)
    }

    /// Atomically replaces only the rules that depend on the policy.
    pub(crate) fn set_openings(&self, openings: &Openings) -> io::Result<()> {
        self.policy_chains(openings).commit(&self.socket)
    }

    fn policy_chains(&self, Openings { openings, flows_per_second }: &Openings) -> Table {
        let mut table = Table::new();
        table.chain(TCP_OPENINGS);
        for opening in openings.iter().filter(|opening| opening.transport == Tcp) {
            match_opening(&mut table, opening).dnat(GATEWAY_ADDRESS, PROXY_PORT);
        }
        table.chain(UDP_OPENINGS);
        // UDP uses TPROXY, because NAT would lose a datagram's original destination.
        for opening in openings.iter().filter(|opening| opening.transport == Udp) {
            match_opening(&mut table, opening).tproxy(GATEWAY_ADDRESS, PROXY_PORT).notrack().mark().accept();
        }
        // Limits the rate of new flows, to protect the conntrack table, which all slots share.
        table.chain(FLOOD);
        table.rule().over_rate(*flows_per_second).log(self.log_group, RejectReason::Flood.prefix()).drop();
        table
    }

    /// Prerouting, before conntrack. Packets marked here are accepted by the filter chain, and take no entry in the
    /// conntrack table, which all slots share.
    fn raw_prerouting_chain(&self, table: &mut Table, link: &Link) {
        table.base_chain("arrive", "filter", PreRouting, libc::NF_IP_PRI_RAW, NF_ACCEPT);
        let from_guest_port =
            table.rule().transport(Tcp).equals(Source, link.address).equals(Destination, link.gateway);
        from_guest_port.in_ranges(DestinationPort, [EPHEMERAL_PORTS]).not_syn().notrack().mark().accept();
        for server in [link.gateway, Ipv4Addr::BROADCAST] {
            let dhcp =
                table.rule().transport(Udp).equals(DestinationPort, DHCP_PORT).equals(Destination, server);
            dhcp.within_rate(DHCP_PER_SECOND).notrack().mark().accept();
        }
        let forged = table.rule().not_equals(Source, link.address);
        forged.log(self.log_group, RejectReason::Forged.prefix()).drop();
        accept_slot_addresses(table, link);
        table.rule().in_ranges(Destination, [MULTICAST_AND_ABOVE]).accept();
        table.rule().transport(Udp).equals(DestinationPort, Port::DNS.get()).accept();
        table.rule().jump(UDP_OPENINGS);
    }

    /// Prerouting, after NAT. Accepts what is bound for the gateway's sockets, and logs and rejects the rest.
    fn filter_chain(&self, table: &mut Table) {
        table.base_chain("judge", "filter", PreRouting, libc::NF_IP_PRI_FILTER, NF_DROP);
        table.rule().marked().accept();
        table.rule().established_or_related().accept();
        // A stray segment of a closed connection is not worth a log entry.
        table.rule().transport(Tcp).not_syn().reject_with_reset();
        table.rule().jump(FLOOD);
        table.rule().has_dnat().accept();
        let udp_to_gateway = table.rule().transport(Udp).equals(Destination, GATEWAY_ADDRESS);
        udp_to_gateway.equals(DestinationPort, Port::DNS.get()).accept();
        table.rule().log(self.log_group, RejectReason::Closed.prefix()).finish();
        table.rule().transport(Tcp).reject_with_reset();
        table.rule().reject_with_icmp();
    }
}

/// Output, before conntrack. Exempts the gateway's UDP replies (except DNS) and connections to the guest from tracking.
fn raw_output_chain(table: &mut Table, link: &Link) {
    table.base_chain("leave", "filter", LocalOut, libc::NF_IP_PRI_RAW, NF_ACCEPT);
    table.rule().transport(Udp).not_equals(SourcePort, Port::DNS.get()).notrack().finish();
    let to_guest_port =
        table.rule().transport(Tcp).equals(Source, link.gateway).in_ranges(SourcePort, [EPHEMERAL_PORTS]);
    to_guest_port.notrack().finish();
}

/// Destination NAT. Redirects DNS, ports 80 and 443, and the TCP that the policy might allow to the gateway's sockets.
fn nat_chain(table: &mut Table, link: &Link) {
    table.base_chain("divert", "nat", PreRouting, libc::NF_IP_PRI_NAT_DST, NF_ACCEPT);
    let dns = Port::DNS.get();
    table.rule().transport(Udp).equals(DestinationPort, dns).dnat(GATEWAY_ADDRESS, dns);
    for port in [dns, 80, 443] {
        table.rule().transport(Tcp).equals(DestinationPort, port).dnat(GATEWAY_ADDRESS, PROXY_PORT);
    }
    accept_slot_addresses(table, link);
    table.rule().jump(TCP_OPENINGS);
}

/// Ends the chain for packets to the slot's own addresses, so that the policy's address ranges never match them.
fn accept_slot_addresses(table: &mut Table, link: &Link) {
    table.rule().equals(Destination, GATEWAY_ADDRESS).accept();
    if link.gateway != GATEWAY_ADDRESS {
        table.rule().equals(Destination, link.gateway).accept();
    }
}

fn match_opening<'a>(table: &'a mut Table, Opening { transport, ports, addresses }: &Opening) -> Rule<'a> {
    let ports = ports.ranges().iter().map(|range| range.bounds());
    let rule = table.rule().transport(*transport);
    rule.in_ranges(Destination, addresses.iter().copied()).in_ranges(DestinationPort, ports)
}
