//! Derives from a policy the addresses and ports that a slot's firewall redirects to the gateway. The
//! firewall rejects all other traffic itself, so that `connect` fails at once.
//!
//! The openings may be wider than the policy, since the gateway evaluates the traffic again, but never
//! narrower.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use super::table::{RuleTables, ports_of};
use super::{Evaluator, Mode, Policy, Transport};
use crate::PortSet;
use crate::link::{SYNTHETIC_NETWORK, SYNTHETIC_PREFIX_LENGTH};

/// With more openings or address ranges than these, loading the firewall would be slow, so the firewall
/// redirects everything to the gateway instead.
const MAX_OPENINGS: usize = 64;
const MAX_RANGES: usize = 4096;
/// The firewall's flow rate limit is this multiple of the sandbox's limits, so that a guest first meets the
/// gateway's limits, which give a reason.
const FLOW_HEADROOM: u32 = 2;
const MIN_FLOWS_PER_SECOND: u32 = 1000;

/// What a firewall redirects in addition to DNS and ports 80 and 443, which always go to the gateway.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Openings {
    pub openings: Vec<Opening>,
    pub flows_per_second: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opening {
    pub transport: Transport,
    pub ports: PortSet,
    /// Inclusive address ranges.
    pub addresses: Vec<(Ipv4Addr, Ipv4Addr)>,
}

impl Evaluator {
    pub fn openings(&self) -> Openings {
        let limits = self.limits();
        let flows = FLOW_HEADROOM * (limits.connections_per_second + limits.dns_queries_per_second);
        let open = |transport| match self.policy.as_deref().filter(|_| !self.is_quarantined) {
            None => Vec::new(),
            Some(policy) => self.narrow_openings(policy, transport).unwrap_or_else(|| {
                let addresses = vec![(Ipv4Addr::UNSPECIFIED, Ipv4Addr::BROADCAST)];
                vec![Opening { transport, ports: PortSet::all(), addresses }]
            }),
        };
        Openings {
            openings: [Transport::Tcp, Transport::Udp].into_iter().flat_map(open).collect(),
            flows_per_second: flows.max(MIN_FLOWS_PER_SECOND),
        }
    }

    /// `None` if the firewall has to redirect everything: in audit or ask mode, or when there are too many openings.
    fn narrow_openings(&self, policy: &Policy, transport: Transport) -> Option<Vec<Opening>> {
        let closes_ports = |mode| mode == Mode::Enforce || mode == Mode::Ask && transport == Transport::Udp;
        let own = closes_ports(policy.mode).then_some(policy);
        let ceiling = self.ceiling.as_deref().filter(|_| closes_ports(self.ceiling_mode()));
        let layers = Vec::from_iter([own?].into_iter().chain(ceiling).map(|layer| &layer.tables));
        let in_all = |ports: &dyn Fn(&RuleTables) -> PortSet| {
            layers.iter().fold(PortSet::all(), |all, layer| all.intersection(&ports(layer)))
        };
        let synthetic_addresses = Ipv4Net::new_assert(SYNTHETIC_NETWORK, SYNTHETIC_PREFIX_LENGTH);
        let of_names = in_all(&|tables| {
            ports_of(tables.allow.hosts.values().chain(tables.ask.hosts.values()), transport)
        });
        // Any real address may be one that DNS has given for a name.
        let of_recorded_names = match transport {
            Transport::Tcp => policy.ports_at_recorded_addresses().intersection(&of_names),
            Transport::Udp => PortSet::default(),
        };
        let ports_at = |address: Ipv4Addr| match synthetic_addresses.contains(&address) {
            true => of_names.clone(),
            false => in_all(&|RuleTables { allow, ask, deny, ask_overrides: _, has_conditions: _ }| {
                let [allowed, asked, denied] = [allow, ask, deny]
                    .map(|table| ports_of(table.networks.matching(address.into()), transport));
                allowed.union(&asked).difference(&denied)
            })
            .union(&of_recorded_names),
        };

        // All addresses between two consecutive boundaries match the same rules.
        let networks = layers
            .iter()
            .flat_map(|RuleTables { allow, ask, deny, ask_overrides: _, has_conditions: _ }| {
                [allow, ask, deny]
            })
            .flat_map(|table| table.networks.networks());
        let boundaries: BTreeSet<u32> = networks
            .filter_map(|network| if let IpNet::V4(network) = network { Some(network) } else { None })
            .chain([synthetic_addresses])
            .flat_map(|network| [network.network().to_bits(), network.broadcast().to_bits().wrapping_add(1)])
            .chain([0])
            .collect();
        if boundaries.len() > MAX_RANGES {
            return None;
        }
        let lasts = boundaries.iter().skip(1).map(|next| next - 1).chain([u32::MAX]);
        let mut by_ports = BTreeMap::<PortSet, Vec<_>>::new();
        for (&first, last) in boundaries.iter().zip(lasts) {
            by_ports.entry(ports_at(first.into())).or_default().push((first.into(), last.into()));
        }
        by_ports.remove(&PortSet::default());
        (by_ports.len() <= MAX_OPENINGS).then(|| {
            by_ports.into_iter().map(|(ports, addresses)| Opening { transport, ports, addresses }).collect()
        })
    }
}
