//! A policy's rules, indexed by host or network, then port, then path. The cost of a lookup depends on the
//! labels in the name and the segments in the path, not on the number of rules.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::call::Call;
use super::conditions::Conditions;
use super::host_index::{HostIndex, NetworkIndex};
use super::request_index::RequestIndex;
use super::rule::{Effect, Rule};
use super::{Attempt, Transport};
use crate::address::AddressScope;
use crate::request::Gap;
use crate::{HostPattern, Port, PortRange, PortSet};

/// A matching rule. Among several the greatest decides: the highest `max_scope`, then the earliest rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RuleMatch {
    /// The most sensitive address scope that the rule allows. Always `Public` for a deny rule.
    pub(super) max_scope: AddressScope,
    position: Reverse<usize>,
    pub(super) is_filtered: bool,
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
    /// Where ask rules let traffic pass after an approval, even if no rule allows it.
    pub(super) ask: Table,
    /// The ask rules again, on all the ports where they override an allow rule.
    pub(super) ask_overrides: Table,
    pub(super) deny: Table,
    /// Whether any rule has conditions.
    pub(super) has_conditions: bool,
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
    /// For each transport, the ports that these rules open or close. A deny rule that filters requests closes
    /// no port.
    ports: [PortSet; 2],
    /// The TCP ports for which some rule matches all traffic.
    pub(super) unfiltered_ports: PortSet,
    /// Whether any of the rules says `private = true`.
    pub(super) is_private: bool,
}

/// The best rule of each kind, among a bucket's rules for one port or port range.
#[derive(Debug, Default)]
pub(super) struct PortRules {
    /// The best rule that matches all traffic.
    pub(super) unfiltered: Option<RuleMatch>,
    /// The best rule that matches only some requests. All such rules are in `requests` or in `conditional`.
    pub(super) filtered: Option<RuleMatch>,
    requests: Option<Box<RequestIndex<RuleMatch>>>,
    conditional: Vec<ConditionalRule>,
    /// The best rule that says `inspect = true`.
    pub(super) inspecting: Option<RuleMatch>,
    /// The best rule for all traffic that is exempt from default inspection.
    pub(super) splicing: Option<RuleMatch>,
}

/// A rule that reads more than the method and path. Such rules are scanned one by one.
#[derive(Debug)]
struct ConditionalRule {
    found: RuleMatch,
    effect: Effect,
    requests: RequestIndex<()>,
    conditions: Arc<Conditions>,
}

impl RuleTables {
    /// `position` is the rule's index in the policy's list of rules.
    pub(super) fn add(&mut self, position: usize, rule: &Rule, effect: Effect) {
        self.has_conditions |= !rule.conditions.is_empty();
        let ports = rule.ports_of_hosts(effect);
        match effect {
            Effect::Allow => self.allow.add(position, rule, effect, &ports),
            Effect::Deny => self.deny.add(position, rule, effect, &ports),
            Effect::Ask => {
                self.ask.add(position, rule, effect, &ports);
                self.ask_overrides.add(position, rule, effect, &rule.overridden_ports());
            }
        }
    }
}

impl Table {
    fn add(&mut self, position: usize, rule: &Rule, effect: Effect, ports_of_hosts: &PortSet) {
        // Ports and protocol are indexed by `Bucket::add`, and the rest by `PortRules::add`.
        let Rule {
            hosts,
            cidrs,
            private,
            conditions: _,
            ports: _,
            protocol: _,
            methods: _,
            paths: _,
            inspect: _,
        } = rule;
        let scope_limit = match effect {
            Effect::Allow | Effect::Ask => AddressScope::Porthole,
            Effect::Deny => AddressScope::Public,
        };
        let found = |scope: AddressScope| RuleMatch {
            max_scope: scope.min(scope_limit),
            position: Reverse(position),
            is_filtered: rule.filters_requests(),
        };
        let ports_of_cidrs = rule.ports_of_cidrs();
        for pattern in hosts.iter() {
            let scope = match (private, pattern) {
                (false, _) => AddressScope::Public,
                (true, HostPattern::Exactly(_)) => AddressScope::Porthole,
                (true, HostPattern::Any | HostPattern::Below(_)) => AddressScope::Local,
            };
            let splices = rule.skips_inspection(effect, pattern);
            self.hosts.entry(pattern).add(rule, effect, ports_of_hosts, found(scope), splices);
        }
        for network in cidrs.iter() {
            let scope = match network {
                _ if network.is_one_address() => AddressScope::Porthole,
                _ if *private => AddressScope::Local,
                _ if network.is_private() => AddressScope::Private,
                _ => AddressScope::Public,
            };
            self.networks.entry(*network).add(rule, effect, &ports_of_cidrs, found(scope), true);
        }
    }

    /// The rules for an attempt's name, for the name that it claims, and for its address.
    pub(super) fn matching(&self, attempt: &Attempt) -> MatchingRules<'_> {
        let mut buckets = Vec::new();
        for name in attempt.host.name().into_iter().chain(&attempt.claimed) {
            buckets.append(&mut self.hosts.matching(name));
        }
        if let Some(peer) = attempt.peer() {
            buckets.append(&mut self.networks.matching(peer.address));
        }
        MatchingRules::of(&buckets, attempt.transport, attempt.port)
    }
}

impl Bucket {
    fn add(&mut self, rule: &Rule, effect: Effect, ports: &PortSet, found: RuleMatch, splices: bool) {
        self.is_private |= rule.private;
        let decides_port = match effect {
            Effect::Allow | Effect::Ask => true,
            Effect::Deny => !rule.filters_requests(),
        };
        for &transport in rule.transports(effect) {
            for &range in ports.ranges() {
                let by_port = if range.is_one_port() { &mut self.single } else { &mut self.ranges };
                by_port.entry((transport, range)).or_default().add(rule, effect, found, splices);
                if transport == Transport::Tcp && !found.is_filtered {
                    self.unfiltered_ports.add(range);
                }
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
        self.filtered = self.filtered.max(found.is_filtered.then_some(found));
        if !rule.conditions.is_empty() {
            let mut requests = RequestIndex::new(effect);
            requests.add(&rule.methods, &rule.paths, ());
            self.conditional.push(ConditionalRule {
                found,
                effect,
                requests,
                conditions: Arc::clone(&rule.conditions),
            });
        } else if found.is_filtered {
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

    pub(super) fn best_of_all(&self) -> Option<RuleMatch> {
        self.best(|rules| rules.unfiltered.max(rules.filtered))
    }

    /// Ignores the rules that have conditions.
    pub(super) fn for_request(&self, method: &str, path: &[u8]) -> Option<RuleMatch> {
        let by_request = |rules: &PortRules| rules.requests.as_ref()?.find(method, path);
        self.0.iter().filter_map(|rules| rules.unfiltered.max(by_request(rules))).max()
    }

    /// The best of the rules that filter requests. Fails if none matches, and one cannot tell.
    pub(super) fn for_call(&self, call: Call<'_>) -> Result<Option<RuleMatch>, (RuleMatch, Gap)> {
        let indexed = self.0.iter().filter_map(|rules| rules.requests.as_ref()?.find(call.method, call.path));
        let (mut best, mut gap) = (indexed.max(), None);
        for rule in self.conditional(call.method, call.path) {
            let holds = match rule.effect {
                Effect::Allow => rule.conditions.always_hold(call),
                Effect::Ask | Effect::Deny => rule.conditions.may_hold(call),
            };
            match holds {
                Ok(holds) => best = best.max(holds.then_some(rule.found)),
                Err(found) => gap = gap.or(Some((rule.found, found))),
            }
        }
        gap.filter(|_| best.is_none()).map_or(Ok(best), Err)
    }

    /// The conditions of the rules that match this method and path.
    pub(super) fn conditions(&self, method: &str, path: &[u8]) -> impl Iterator<Item = &'a Conditions> {
        self.conditional(method, path).map(|rule| &*rule.conditions)
    }

    fn conditional(&self, method: &str, path: &[u8]) -> impl Iterator<Item = &'a ConditionalRule> {
        self.0
            .iter()
            .flat_map(|rules| &rules.conditional)
            .filter(move |rule| rule.requests.find(method, path).is_some())
    }
}

/// The ports that the rules in these buckets open (allow and ask rules) or close (deny rules).
pub(super) fn ports_of<'a>(buckets: impl IntoIterator<Item = &'a Bucket>, transport: Transport) -> PortSet {
    buckets.into_iter().fold(PortSet::default(), |all, bucket| all.union(&bucket.ports[transport as usize]))
}
