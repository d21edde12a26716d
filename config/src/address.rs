//! Which addresses are on the public internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The ranges for documentation are not listed: no real service lives there.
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
    ([198, 18, 0, 0], 15),    // benchmarking, and stand-ins
    ([224, 0, 0, 0], 3),      // multicast, reserved, broadcast
];

/// Whether a connection to `address` would leave for the internet. An IPv6 address that carries an
/// IPv4 one is judged by what it carries.
pub fn is_public(address: IpAddr) -> bool {
    match unwrapped(address) {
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

/// The IPv4 address inside a mapped, NAT64 or 6to4 address; any other address as it is.
pub fn unwrapped(address: IpAddr) -> IpAddr {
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

#[cfg(test)]
mod tests {
    use super::*;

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
