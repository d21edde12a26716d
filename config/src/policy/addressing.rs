//! Decides whether a name resolves to its real address, which tools that fetch URLs insist on, or to a synthetic one.

use super::{Evaluator, Policy, Transport};
use crate::{HostName, HostPattern, PortSet};

/// Which kind of address the gateway's DNS server returns for an allowed name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Addressing {
    /// The name's real address. Only ports 80 and 443 are allowed, where the SNI or `Host` header names the
    /// host.
    Real,
    /// A real address, which the gateway records, since on the name's other TCP ports only the address tells the name.
    Recorded,
    /// An address that the gateway reserves for this name, so that traffic of any protocol identifies the
    /// name.
    Synthetic,
}

impl Evaluator {
    pub fn addressing(&self, name: &HostName) -> Addressing {
        self.policy.as_ref().map_or(Addressing::Real, |policy| policy.addressing(name, self.is_preview(name)))
    }

    /// Whether the gateway signs in for the guest on any port of this host.
    pub fn has_login(&self, name: &HostName) -> bool {
        self.policy.as_ref().is_some_and(|policy| policy.has_login(name))
    }
}

impl Policy {
    /// The ports, other than 80 and 443, of the names that get [`Addressing::Recorded`].
    pub(super) fn ports_at_recorded_addresses(&self) -> PortSet {
        // A name matches the same rules as an example of its most specific pattern.
        let example = |pattern: &HostPattern| match pattern {
            HostPattern::Any => "_._".parse().ok(),
            HostPattern::Below(parent) => format!("_.{parent}").parse().ok(),
            HostPattern::Exactly(name) => Some(name.clone()),
        };
        let rules = self.rules.iter().map(|(_, _, rule)| rule);
        let names = rules.flat_map(|rule| rule.hosts.iter()).filter_map(example);
        let recorded = names.filter(|name| self.addressing(name, false) == Addressing::Recorded);
        let ports = recorded.map(|name| self.tables.open_ports(&name, Transport::Tcp, false));
        ports.fold(PortSet::default(), |all, own| all.union(&own)).difference(&PortSet::web())
    }

    fn addressing(&self, name: &HostName, is_preview: bool) -> Addressing {
        let [tcp, udp] = [Transport::Tcp, Transport::Udp]
            .map(|transport| self.tables.open_ports(name, transport, is_preview));
        let others = tcp.difference(&PortSet::web());
        if !udp.is_empty()
            || self.tables.opening_name(name, is_preview).iter().any(|bucket| bucket.is_private)
        {
            Addressing::Synthetic
        } else if others.is_empty() && !self.has_login(name) {
            Addressing::Real
        } else if others == tcp || is_preview {
            Addressing::Synthetic
        } else {
            Addressing::Recorded
        }
    }

    fn has_login(&self, name: &HostName) -> bool {
        self.injections_to(name).any(|injection| injection.login.is_some())
    }
}
