//! A policy's rules, indexed by host or network, then port, then path. The cost of a lookup depends on the
//! labels in the name and the segments in the path, not on the number of rules.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Transport;
use super::host_index::{HostIndex, NetworkIndex};
use super::request_index::RequestIndex;
use super::rule::{Effect, Rule};
use crate::address::AddressScope;
use crate::{HostPattern, Port, PortRange, PortSet};

/// A matching rule. Among several the greatest decides: the highest `max_scope`, then the earliest rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RuleMatch {
    /// The most sensitive address scope that the rule allows. Always `Public` for a deny rule.
    pub(super) max_scope: AddressScope,
    position: Reverse<usize>,
}

impl RuleMatch {
    /// The rule's index in the policy's list of rules.
    pub(super) fn position(self) -> usize {
        self.position.0
    }
}

/// One table for each [`Effect`].
#[derive(Debug, Default)]
pub(super) struct RuleTables {
    pub(super) allow: Table,
    pub(super) deny: Table,
}

#[derive(Debug, Default)]
pub(super) struct Table {
    pub(super) hosts: HostIndex<Bucket>,
    pub(super) networks: NetworkIndex<Bucket>,
}

/// The rules for one host pattern or one network.
#[derive(Debug, Default)]
pub(super) struct Bucket {
    single: BTreeMap<(Transport, PortRange), PortRules>,
    ranges: BTreeMap<(Transport, PortRange), PortRules>,
    /// For each transport, the ports that these rules open or close. A deny rule with methods or paths closes
    /// no port.
    ports: [PortSet; 2],
    /// Whether any of the rules says `private = true`.
    pub(super) is_private: bool,
}

/// The best rule of each kind, among a bucket's rules for one port or port range.
#[derive(Debug, Default)]
pub(super) struct PortRules {
    /// The best rule without methods or paths, which matches all traffic.
    pub(super) unfiltered: Option<RuleMatch>,
    /// The best rule with methods or paths. `requests` indexes all such rules.
    pub(super) filtered: Option<RuleMatch>,
    pub(super) requests: Option<Box<RequestIndex<RuleMatch>>>,
    /// The best rule that says `inspect = true`.
    pub(super) inspecting: Option<RuleMatch>,
    /// The best rule without methods or paths that is exempt from default inspection.
    pub(super) splicing: Option<RuleMatch>,
}

impl RuleTables {
    /// `position` is the rule's index in the policy's list of rules.
    pub(super) fn add(&mut self, position: usize, rule: &Rule, effect: Effect) {
        // Ports and protocol are indexed by `Bucket::add`, and the rest by `PortRules::add`.
        let Rule { hosts, cidrs, private, ports: _, protocol: _, methods: _, paths: _, inspect: _ } = rule;
        let (table, scope_limit) = match effect {
            Effect::Allow => (&mut self.allow, AddressScope::Porthole),
            Effect::Deny => (&mut self.deny, AddressScope::Public),
        };
        let found = |scope: AddressScope| RuleMatch {
            max_scope: scope.min(scope_limit),
            position: Reverse(position),
        };
        let (ports_of_hosts, ports_of_cidrs) = (rule.ports_of_hosts(effect), rule.ports_of_cidrs());
        for pattern in hosts.iter() {
            let scope = match (private, pattern) {
                (false, _) => AddressScope::Public,
                (true, HostPattern::Exactly(_)) => AddressScope::Porthole,
                (true, HostPattern::Any | HostPattern::Below(_)) => AddressScope::Local,
            };
            let splices = rule.skips_inspection(pattern);
            table.hosts.entry(pattern).add(rule, effect, &ports_of_hosts, found(scope), splices);
        }
        for network in cidrs.iter() {
            let scope = match network {
                _ if network.is_one_address() => AddressScope::Porthole,
                _ if *private => AddressScope::Local,
                _ if network.is_private() => AddressScope::Private,
                _ => AddressScope::Public,
            };
            table.networks.entry(*network).add(rule, effect, &ports_of_cidrs, found(scope), true);
        }
    }
}

impl Bucket {
    fn add(&mut self, rule: &Rule, effect: Effect, ports: &PortSet, found: RuleMatch, splices: bool) {
        self.is_private |= rule.private;
        let decides_port = match effect {
            Effect::Allow => true,
            Effect::Deny => !rule.filters_requests(),
        };
        for &transport in rule.transports(effect) {
            for &range in ports.ranges() {
                let by_port = if range.is_one_port() { &mut self.single } else { &mut self.ranges };
                by_port.entry((transport, range)).or_default().add(rule, effect, found, splices);
                if decides_port {
                    self.ports[transport as usize].add(range);
                }
            }
        }
    }

    fn matching(&self, transport: Transport, port: Port) -> impl Iterator<Item = &PortRules> {
        let ranges =
            self.ranges.iter().filter(move |((key, range), _)| *key == transport && range.contains(port));
        self.single.get(&(transport, port.into())).into_iter().chain(ranges.map(|(_, rules)| rules))
    }
}

impl PortRules {
    fn add(&mut self, rule: &Rule, effect: Effect, found: RuleMatch, splices: bool) {
        if rule.filters_requests() {
            self.filtered = self.filtered.max(Some(found));
            let requests = self.requests.get_or_insert_with(|| Box::new(RequestIndex::new(effect)));
            requests.add(&rule.methods, &rule.paths, found);
        } else {
            self.unfiltered = self.unfiltered.max(Some(found));
            self.splicing = self.splicing.max(splices.then_some(found));
        }
        self.inspecting = self.inspecting.max((rule.inspect == Some(true)).then_some(found));
    }
}

/// The rules for one port, from all the buckets that match a destination.
pub(super) struct MatchingRules<'a>(Vec<&'a PortRules>);

impl<'a> MatchingRules<'a> {
    pub(super) fn of(buckets: &[&'a Bucket], transport: Transport, port: Port) -> Self {
        Self(buckets.iter().flat_map(|bucket| bucket.matching(transport, port)).collect())
    }

    pub(super) fn best(&self, kind: fn(&PortRules) -> Option<RuleMatch>) -> Option<RuleMatch> {
        self.0.iter().filter_map(|rules| kind(rules)).max()
    }

    pub(super) fn for_request(&self, method: &str, path: &[u8]) -> Option<RuleMatch> {
        let by_request = |rules: &PortRules| rules.requests.as_ref()?.find(method, path);
        self.0.iter().filter_map(|rules| rules.unfiltered.max(by_request(rules))).max()
    }
}

/// The ports that the rules in these buckets open (allow rules) or close (deny rules).
pub(super) fn ports_of<'a>(buckets: impl IntoIterator<Item = &'a Bucket>, transport: Transport) -> PortSet {
    buckets.into_iter().fold(PortSet::default(), |all, bucket| all.union(&bucket.ports[transport as usize]))
}
