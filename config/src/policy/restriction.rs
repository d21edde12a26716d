//! One sandbox's own limit on its destinations. It applies on top of the policy, and so can only narrow it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Attempt;
use crate::address::Network;
use crate::{Host, HostName, HostPattern};

/// Denies the traffic to `deny`, except for that to `allow_hosts` and `allow_cidrs`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Restriction {
    /// `0.0.0.0/0` denies every address of either family, and every name.
    pub deny: Vec<Network>,
    pub allow_hosts: Vec<HostPattern>,
    pub allow_cidrs: Vec<Network>,
}

impl Restriction {
    pub(super) fn admits(&self, attempt: &Attempt) -> bool {
        match &attempt.host {
            Host::Address(address) => self.admits_address(*address),
            Host::Name(name) if self.lists(name) => true,
            Host::Name(_) => {
                !self.denies_all() && attempt.peer.is_none_or(|peer| self.admits_address(peer.address))
            }
        }
    }

    /// A name is not resolved to see whether it leads to `allow_cidrs`, since the query itself can exfiltrate data.
    pub(super) fn admits_lookup(&self, name: &HostName) -> bool {
        !self.denies_all() || self.lists(name) || name.host_of_service().is_some_and(|host| self.lists(&host))
    }

    pub(super) fn admits_address(&self, address: IpAddr) -> bool {
        let is_in = |networks: &[Network]| networks.iter().any(|network| network.contains(address));
        is_in(&self.allow_cidrs) || !self.denies_all() && !is_in(&self.deny)
    }

    pub fn denies_all(&self) -> bool {
        self.deny.contains(&Network::ALL)
    }

    fn lists(&self, name: &HostName) -> bool {
        let name = HostPattern::Exactly(name.clone());
        self.allow_hosts.iter().any(|pattern| pattern.covers(&name))
    }
}
