//! All the allow rules of a policy, or all its deny rules, filed by host, port and path. What a look-up
//! costs follows the labels of a name and the segments of a path, not the number of rules.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Transport;
use super::file::{Effect, Rule};
use super::index::{ByHost, ByNetwork};
use super::request::Requests;
use crate::address::AddressScope;
use crate::{HostPattern, Port, PortRange, PortSet};

/// A rule that matches. The greatest decides: the one that reaches nearest, and of those the first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Match {
    pub(super) reach: AddressScope,
    position: Reverse<usize>,
}

impl Match {
    /// In the policy's list of rules.
    pub(super) fn position(self) -> usize {
        self.position.0
    }
}

#[derive(Debug, Default)]
pub(super) struct Table {
    pub(super) hosts: ByHost<Shelf>,
    pub(super) networks: ByNetwork<Shelf>,
}

/// The rules for one pattern or network.
#[derive(Debug, Default)]
pub(super) struct Shelf {
    single: BTreeMap<(Transport, PortRange), Cell>,
    ranges: BTreeMap<(Transport, PortRange), Cell>,
    /// For each transport. Of deny rules, only those that are not narrowed count.
    ports: [PortSet; 2],
    pub(super) is_private: bool,
}

/// The rules for one port, or one range of them.
#[derive(Debug, Default)]
pub(super) struct Cell {
    /// Of those that are about all traffic.
    pub(super) whole: Option<Match>,
    /// Of those that are about some requests.
    pub(super) narrowed: Option<Match>,
    pub(super) requests: Option<Box<Requests<Match>>>,
    /// Of those that say `inspect = true`.
    pub(super) inspecting: Option<Match>,
    /// Of those in `whole` that are exempt from default inspection.
    pub(super) splicing: Option<Match>,
}

impl Table {
    pub(super) fn add(&mut self, position: usize, rule: &Rule, effect: Effect) {
        let found = |reach| Match {
            reach: if effect == Effect::Allow { reach } else { AddressScope::Public },
            position: Reverse(position),
        };
        let (ports_of_hosts, ports_of_cidrs) = (rule.ports_of_hosts(effect), rule.ports_of_cidrs());
        for pattern in rule.hosts.iter() {
            let reach = match pattern {
                _ if !rule.private => AddressScope::Public,
                HostPattern::Exactly(_) => AddressScope::Porthole,
                _ => AddressScope::Local,
            };
            let splices = rule.skips_inspection(pattern);
            self.hosts.entry(pattern).add(rule, effect, &ports_of_hosts, found(reach), splices);
        }
        for network in rule.cidrs.iter() {
            let reach = match network {
                _ if network.is_one_address() => AddressScope::Porthole,
                _ if rule.private => AddressScope::Local,
                _ if network.is_private() => AddressScope::Private,
                _ => AddressScope::Public,
            };
            self.networks.entry(*network).add(rule, effect, &ports_of_cidrs, found(reach), true);
        }
    }
}

impl Shelf {
    fn add(&mut self, rule: &Rule, effect: Effect, ports: &PortSet, found: Match, splices: bool) {
        self.is_private |= rule.private;
        for &transport in rule.transports(effect) {
            for &range in ports.ranges() {
                let cells = if range.is_one_port() { &mut self.single } else { &mut self.ranges };
                cells.entry((transport, range)).or_default().add(rule, effect, found, splices);
                if effect == Effect::Allow || !rule.is_narrowed() {
                    self.ports[transport as usize].add(range);
                }
            }
        }
    }

    pub(super) fn cells(&self, transport: Transport, port: Port) -> impl Iterator<Item = &Cell> {
        let ranges =
            self.ranges.iter().filter(move |((own, range), _)| *own == transport && range.contains(port));
        self.single.get(&(transport, port.into())).into_iter().chain(ranges.map(|(_, cell)| cell))
    }
}

impl Cell {
    fn add(&mut self, rule: &Rule, effect: Effect, found: Match, splices: bool) {
        if rule.is_narrowed() {
            self.narrowed = self.narrowed.max(Some(found));
            self.requests.get_or_insert_with(|| Box::new(Requests::new(effect))).add(
                &rule.methods,
                &rule.paths,
                found,
            );
        } else {
            self.whole = self.whole.max(Some(found));
            self.splicing = self.splicing.max(splices.then_some(found));
        }
        self.inspecting = self.inspecting.max((rule.inspect == Some(true)).then_some(found));
    }
}

/// The cells of several shelves, taken together.
pub(super) struct Cells<'a>(Vec<&'a Cell>);

impl<'a> Cells<'a> {
    pub(super) fn of(shelves: &[&'a Shelf], transport: Transport, port: Port) -> Self {
        Self(shelves.iter().flat_map(|shelf| shelf.cells(transport, port)).collect())
    }

    pub(super) fn best(&self, kind: fn(&Cell) -> Option<Match>) -> Option<Match> {
        self.0.iter().filter_map(|cell| kind(cell)).max()
    }

    pub(super) fn for_request(&self, method: &str, path: &[u8]) -> Option<Match> {
        self.0
            .iter()
            .filter_map(|cell| {
                cell.whole.max(cell.requests.as_ref().and_then(|some| some.find(method, path)))
            })
            .max()
    }
}

pub(super) fn ports_of<'a>(shelves: impl IntoIterator<Item = &'a Shelf>, transport: Transport) -> PortSet {
    shelves.into_iter().fold(PortSet::default(), |all, shelf| all.with(&shelf.ports[transport as usize]))
}
