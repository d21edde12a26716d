//! The link between a guest and its slot. It is the same for every sandbox, so that nothing needs
//! renumbering and no address says who is speaking.

use std::net::Ipv4Addr;

pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
pub const PREFIX_LENGTH: u8 = 30;

pub const GATEWAY_MAC: [u8; 6] = [0x02, 0x70, 0x68, 0, 0, 1];
pub const GUEST_MAC: [u8; 6] = [0x02, 0x70, 0x68, 0, 0, 2];

/// Where a guest asks the gateway about itself.
pub const INTERNAL_NAME: &str = "porthole.internal";

/// Addresses that stand in for names, so that a connection of any protocol tells which name it is for.
pub const STAND_IN_NETWORK: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
pub const STAND_IN_PREFIX_LENGTH: u8 = 15;
