//! IP networks, and the classification of addresses as public, private or local.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use derive_more::Display;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::Invalid;

/// What an address leads to, from the least sensitive to the most. An allow rule permits scopes up to a
/// maximum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AddressScope {
    Public,
    Private,
    /// This machine, even at a public address.
    #[serde(rename = "Own")]
    Local,
    /// A port of this machine on which the API or the previews are served.
    Porthole,
}

/// An address that is about to be dialled, with its scope.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub address: IpAddr,
    #[serde(rename = "nearness")]
    pub scope: AddressScope,
}

impl Peer {
    /// `local_addresses` are the addresses of this machine's interfaces.
    pub fn new(address: IpAddr, local_addresses: &[IpAddr], is_porthole_port: bool) -> Self {
        let inner = canonical_ip(address);
        let is_local = inner.is_loopback()
            || inner.is_unspecified()
            || local_addresses.contains(&inner)
            || local_addresses.contains(&address);
        let scope = match is_local {
            true if is_porthole_port => AddressScope::Porthole,
            true => AddressScope::Local,
            false if is_public(address) => AddressScope::Public,
            false => AddressScope::Private,
        };
        Self { address, scope }
    }

    /// Classifies by the address alone, without knowing this machine's interfaces or ports.
    pub fn at(address: IpAddr) -> Self {
        Self::new(address, &[], false)
    }
}

/// One IP address, or a CIDR range.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display)]
pub struct Network(pub(crate) IpNet);

written_as_text!(Network, "an address or a range such as \"10.0.0.0/8\"");

impl Network {
    pub const ALL: Self = Self(IpNet::new_assert(IpAddr::V4(std::net::Ipv4Addr::UNSPECIFIED), 0));

    pub fn contains(self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }

    pub(crate) fn is_one_address(self) -> bool {
        self.0.prefix_len() == self.0.max_prefix_len()
    }

    /// Whether the network lies wholly within one range that is not public. A rule that names such a network
    /// needs no `private = true`.
    pub(crate) fn is_private(self) -> bool {
        NOT_PUBLIC
            .iter()
            .any(|(network, length)| IpNet::new_assert((*network).into(), *length as u8).contains(&self.0))
    }
}

impl FromStr for Network {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            Ok(network) if network == network.trunc() => Ok(Self(network)),
            Ok(network) => bail!(
                "{text:?} starts inside its range: write \"{}\" for the range, or \"{}\" for the one address",
                network.trunc(),
                network.addr()
            ),
            Err(_) => bail!("expected an address or a range such as \"10.0.0.0/8\", not {text:?}"),
        }
    }
}

/// The IPv4 ranges that are not public. The documentation ranges count as public, since no real service uses
/// them.
const NOT_PUBLIC: [([u8; 4], u32); 12] = [
    ([0, 0, 0, 0], 8),        // this network
    ([10, 0, 0, 0], 8),       // private
    ([100, 64, 0, 0], 10),    // carrier-grade NAT
    ([127, 0, 0, 0], 8),      // loopback
    ([168, 63, 129, 16], 32), // Azure's platform services
    ([169, 254, 0, 0], 16),   // link-local, and cloud metadata
    ([172, 16, 0, 0], 12),    // private
    ([192, 0, 0, 0], 24),     // protocol assignments, and the slot's own link
    ([192, 88, 99, 0], 24),   // 6to4 relays
    ([192, 168, 0, 0], 16),   // private
    ([198, 18, 0, 0], 15),    // benchmarking, and synthetic addresses
    ([224, 0, 0, 0], 3),      // multicast, reserved, broadcast
];

/// Whether `address` is on the public internet. An IPv6 address that embeds an IPv4 address is classified as
/// that IPv4 address.
pub fn is_public(address: IpAddr) -> bool {
    match canonical_ip(address) {
        IpAddr::V4(address) => !NOT_PUBLIC.iter().any(|(network, length)| {
            (address.to_bits() ^ u32::from_be_bytes(*network)) >> (32 - length) == 0
        }),
        IpAddr::V6(address) => {
            let [first, second, ..] = address.segments();
            let is_global_unicast = first >> 13 == 0b001;
            let is_protocol_assignment = first == 0x2001 && second < 0x200;
            is_global_unicast && !is_protocol_assignment
        }
    }
}

/// The IPv4 address inside an IPv4-mapped, NAT64 or 6to4 address. Any other address is returned unchanged.
pub fn canonical_ip(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(outer) => embedded(outer).map_or(address, IpAddr::V4),
        IpAddr::V4(_) => address,
    }
}

fn embedded(address: Ipv6Addr) -> Option<Ipv4Addr> {
    match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Some(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low))),
        _ => None,
    }
}

/// Whether `host` is `localhost` or a loopback address.
pub fn is_this_machine(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_of_a_local_address_is_local() {
        let local_addresses = ["203.0.113.1".parse().unwrap(), "2001:db8::1".parse().unwrap()];
        let scope = |address: &str, port| Peer::new(address.parse().unwrap(), &local_addresses, port).scope;
        for address in
            "203.0.113.1 ::ffff:203.0.113.1 64:ff9b::cb00:7101 2001:db8::1 127.1.2.3 0.0.0.0 :: ::1"
                .split(' ')
        {
            assert_eq!(
                [scope(address, false), scope(address, true)],
                [AddressScope::Local, AddressScope::Porthole],
                "{address}"
            );
        }
        assert_eq!(
            [scope("203.0.113.2", true), scope("10.0.0.1", true)],
            [AddressScope::Public, AddressScope::Private]
        );
    }

    #[test]
    fn addresses_are_classified() {
        let public = "1.1.1.1 172.15.255.255 172.32.0.0 100.128.0.0 203.0.113.9 223.255.255.255 2606:4700::1 \
                      ::ffff:1.1.1.1 64:ff9b::101:101 2002:101:101::";
        let not_public = "0.0.0.0 10.1.2.3 100.100.100.200 127.9.9.9 169.254.169.254 168.63.129.16 172.31.255.255 \
                          192.0.0.1 192.168.0.1 198.19.255.255 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 \
                          ff02::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:a00:1:: 2001::1";
        for (addresses, expected) in [(public, true), (not_public, false)] {
            for address in addresses.split_whitespace() {
                assert_eq!(is_public(address.parse().unwrap()), expected, "{address}");
            }
        }
    }
}
