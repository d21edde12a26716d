//! The network link between a guest and its slot. By default every sandbox has the same addresses, so a fork
//! or migration needs no renumbering, and an address never identifies a sandbox.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::str::FromStr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use utoipa::ToSchema;

use crate::Invalid;

/// The address of the gateway's sockets in every slot, even if the guest knows its router by another address.
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);

/// The host name at which the gateway serves a guest its own metadata and leases.
pub const INTERNAL_NAME: &str = "porthole.internal";

/// The range of synthetic addresses. The gateway's DNS server gives out one for each name, so that a
/// connection of any protocol identifies the name that it is for.
pub const SYNTHETIC_NETWORK: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
pub const SYNTHETIC_PREFIX_LENGTH: u8 = 15;

/// The devices and addresses of a guest's network link. A platform sets them to what its images and snapshots
/// expect.
#[derive(Debug, Clone, SmartDefault, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = GuestLink)]
pub struct Link {
    /// Use a veth pair, for a container, instead of a tap device.
    pub veth: bool,
    #[default(DeviceName("guest0".into()))]
    pub tap: DeviceName,
    /// The user id that owns the tap device, for a VMM that does not run as root.
    pub tap_owner: Option<u32>,
    #[schema(value_type = String)]
    #[default(Ipv4Addr::new(192, 0, 0, 2))]
    pub address: Ipv4Addr,
    #[default(30)]
    pub prefix: u8,
    #[schema(value_type = String)]
    #[default(GATEWAY_ADDRESS)]
    pub gateway: Ipv4Addr,
    #[default(Mac([0x02, 0x70, 0x68, 0, 0, 2]))]
    pub mac: Mac,
    #[default(Mac([0x02, 0x70, 0x68, 0, 0, 1]))]
    pub gateway_mac: Mac,
}

impl Link {
    pub fn netmask(&self) -> Ipv4Addr {
        Ipv4Net::new(self.address, self.prefix).map_or(Ipv4Addr::BROADCAST, |network| network.netmask())
    }

    pub(crate) fn check(&self) -> Result<(), Invalid> {
        let Self { address, prefix, gateway, .. } = *self;
        let synthetic_addresses = Ipv4Net::new_assert(SYNTHETIC_NETWORK, SYNTHETIC_PREFIX_LENGTH);
        let is_reserved = |address: &Ipv4Addr| {
            matches!(address.octets()[0], 0 | 127 | 224..) || synthetic_addresses.contains(address)
        };
        let reserved = [address, gateway].into_iter().find(is_reserved);
        if let Some(reserved) = reserved.or((address == GATEWAY_ADDRESS).then_some(address)) {
            bail!("{reserved} cannot be on a guest's link: it is reserved, or Porthole has a use for it");
        }
        let Some(network) = Ipv4Net::new(address, prefix).ok().filter(|_| (1..=31).contains(&prefix)) else {
            bail!("a link's prefix is from 1 to 31, so that its network holds the gateway too");
        };
        let is_no_host =
            |address: &_| prefix < 31 && [network.network(), network.broadcast()].contains(address);
        if let Some(address) = [address, gateway].into_iter().find(is_no_host) {
            bail!("{address} is the first or last address of its network, which no host can have");
        }
        if address == gateway || !network.contains(&gateway) {
            bail!(
                "the gateway, {gateway}, must be another address in the guest's network, {address}/{prefix}"
            );
        }
        if self.mac == self.gateway_mac {
            bail!("the guest and its gateway need different MACs");
        }
        Ok(())
    }
}

/// All that a platform needs to start an `external` sandbox's guest.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct SlotInfo {
    /// The network namespace in which to start the guest. The namespace exists while the sandbox runs, and is
    /// created before each wake.
    #[schema(value_type = String)]
    pub netns: PathBuf,
    /// The tap device, for a VM.
    pub tap: Option<DeviceName>,
    /// The veth device, for a container. Its address and route are already set.
    pub veth: Option<String>,
    pub mac: Mac,
    #[schema(value_type = String)]
    pub address: Ipv4Addr,
    pub prefix: u8,
    /// Also the guest's DNS server.
    #[schema(value_type = String)]
    pub gateway: Ipv4Addr,
    pub gateway_mac: Mac,
    /// The root certificates that the guest must trust, in PEM. Omitted when sandboxes are listed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bundle: Option<String>,
    /// The sandbox's environment variables, including placeholders.
    pub env: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mac(pub [u8; 6]);

written_as_text!(Mac, "a MAC such as \"06:00:ac:10:00:02\"");

impl FromStr for Mac {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let byte = |part: &str| {
            u8::from_str_radix(part, 16).ok().filter(|_| part.len() == 2 && !part.starts_with('+'))
        };
        let bytes: Option<Vec<u8>> = text.split(':').map(byte).collect();
        match bytes.and_then(|bytes| <[u8; 6]>::try_from(bytes).ok()) {
            Some(bytes) if bytes[0] & 1 == 0 && bytes != [0; 6] => Ok(Self(bytes)),
            _ => bail!("{text:?} is not a unicast MAC: write one such as 06:00:ac:10:00:02"),
        }
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

checked_string! {
    /// The name of a network device.
    pub DeviceName, "a device's name such as \"tap0\""
}

impl FromStr for DeviceName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !is_plain || !(1..=15).contains(&text.len()) || ["lo", "all", "default"].contains(&text) {
            bail!(
                "{text:?} is not a device's name: write up to 15 letters, digits, - and _, as in tap0, but not lo, all or default"
            );
        }
        Ok(Self(text.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_could_not_work_is_refused() {
        let check = |json: &str| serde_json::from_str::<Link>(json).is_ok_and(|link| link.check().is_ok());
        assert!(
            check("{}")
                && check(
                    r#"{"address": "169.254.0.21", "gateway": "169.254.0.22", "mac": "02:FC:00:00:00:05"}"#
                )
        );
        for bad in [
            r#"{"address": "10.0.0.2"}"#,
            r#"{"address": "192.0.0.1", "gateway": "192.0.0.2"}"#,
            r#"{"address": "198.18.0.2", "gateway": "198.18.0.1"}"#,
            r#"{"prefix": 33}"#,
            r#"{"address": "10.0.0.255", "prefix": 24, "gateway": "10.0.0.1"}"#,
            r#"{"mac": "01:00:5e:00:00:01"}"#,
            r#"{"mac": "02:70:68:00:00:01"}"#,
            r#"{"tap": "tap%d"}"#,
        ] {
            assert!(!check(bad), "{bad}");
        }
    }
}
