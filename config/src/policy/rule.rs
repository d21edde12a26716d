//! One `[[allow]]`, `[[ask]]` or `[[deny]]` table of a policy file.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use serde::Deserialize;

use super::attempt::Transport::{self, Tcp, Udp};
use super::conditions::{Conditions, GraphqlCondition};
use super::glob::Glob;
use super::list::List;
use super::other_protocols;
use super::path::PathPattern;
use crate::address::Network;
use crate::request::Pointer;
use crate::{HostPattern, Invalid, PortRange, PortSet};

/// The kind of table that a rule is written in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    Allow,
    Ask,
    Deny,
}

#[derive(Debug, Default, Deserialize)]
#[serde(from = "RuleTable")]
pub(super) struct Rule {
    pub(super) hosts: List<HostPattern>,
    pub(super) cidrs: List<Network>,
    pub(super) ports: List<PortRange>,
    pub(super) protocol: Option<Transport>,
    pub(super) methods: List<Method>,
    pub(super) paths: List<PathPattern>,
    pub(super) private: bool,
    pub(super) inspect: Option<bool>,
    pub(super) conditions: Arc<Conditions>,
}

/// A rule as written. serde's `flatten` would lose the lines of errors, and accept unknown keys.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [[allow]], [[ask]] or [[deny]] table")]
struct RuleTable {
    hosts: List<HostPattern>,
    cidrs: List<Network>,
    ports: List<PortRange>,
    protocol: Option<Transport>,
    methods: List<Method>,
    paths: List<PathPattern>,
    private: bool,
    inspect: Option<bool>,
    query: BTreeMap<String, List<Glob>>,
    headers: BTreeMap<String, List<Glob>>,
    json: BTreeMap<Pointer, List<Glob>>,
    mcp_tools: List<Glob>,
    graphql: Option<GraphqlCondition>,
}

impl From<RuleTable> for Rule {
    fn from(table: RuleTable) -> Self {
        let RuleTable {
            hosts,
            cidrs,
            ports,
            protocol,
            methods,
            paths,
            private,
            inspect,
            query,
            headers,
            json,
            mcp_tools,
            graphql,
        } = table;
        let conditions = Conditions {
            query,
            headers,
            json,
            mcp_tools,
            graphql,
            github: None,
            has_paths: !paths.is_empty(),
        };
        Self {
            hosts,
            cidrs,
            ports,
            protocol,
            methods,
            paths,
            private,
            inspect,
            conditions: conditions.into(),
        }
    }
}

impl Rule {
    pub(super) fn for_every_port(hosts: List<HostPattern>, private: bool) -> Self {
        Self { hosts, ports: List(vec![PortRange::ALL]), private, ..Self::default() }
    }

    /// Refuses combinations of keys that have no meaning.
    pub(super) fn check(&self, effect: Effect) -> Result<(), Invalid> {
        let Self { hosts, cidrs, ports, protocol, methods: _, paths: _, private, inspect, conditions } = self;
        let opens = match effect {
            Effect::Allow | Effect::Ask => true,
            Effect::Deny => false,
        };
        let inspects_http = self.filters_requests() || *inspect == Some(true);
        if hosts.is_empty() && cidrs.is_empty() {
            bail!("missing key `hosts` or `cidrs`: a rule has to say where it applies");
        } else if !opens && (*private || *inspect == Some(true)) {
            bail!("`private` and `inspect` belong in an [[allow]] or [[ask]] rule");
        } else if inspects_http && !cidrs.is_empty() {
            bail!(
                "`methods`, `paths`, `inspect` and the other keys for HTTP go with `hosts`: put `cidrs` in a rule of their own"
            );
        } else if inspects_http && *protocol == Some(Udp) {
            bail!("`methods`, `paths`, `inspect` and the other keys for HTTP apply to TCP, not to UDP");
        } else if effect == Effect::Ask && *protocol == Some(Udp) {
            bail!("UDP cannot wait for an approval: allow it or deny it");
        } else if opens && *protocol == Some(Udp) && !hosts.is_empty() && ports.is_empty() {
            bail!("missing key `ports`: UDP has no default ports");
        }
        conditions.check()
    }

    /// Whether the rule exempts these hosts from default inspection. The pattern `*` allows every site anyway,
    /// and private servers often have certificates, or want client certificates, that the gateway does not know.
    /// Neither reason holds for a rule that asks, since a person must see the request.
    pub(super) fn skips_inspection(&self, effect: Effect, hosts: &HostPattern) -> bool {
        self.inspect == Some(false) || effect != Effect::Ask && (self.private || *hosts == HostPattern::Any)
    }

    /// Whether the rule matches only some HTTP requests, rather than all traffic to its hosts and ports.
    pub(super) fn filters_requests(&self) -> bool {
        let Self {
            methods,
            paths,
            conditions,
            hosts: _,
            cidrs: _,
            ports: _,
            protocol: _,
            private: _,
            inspect: _,
        } = self;
        !methods.is_empty() || !paths.is_empty() || !conditions.is_empty()
    }

    /// Whether the rule can match an address that is not public, or one of `local_addresses`.
    pub(super) fn reaches_private(&self, local_addresses: &[IpAddr]) -> bool {
        let Self {
            cidrs,
            private,
            hosts: _,
            ports: _,
            protocol: _,
            methods: _,
            paths: _,
            inspect: _,
            conditions: _,
        } = self;
        let is_local = |network: &Network| {
            network.is_one_address() && local_addresses.iter().any(|local| network.contains(*local))
        };
        *private || cidrs.iter().any(|network| network.is_private() || is_local(network))
    }

    pub(super) fn transports(&self, effect: Effect) -> &'static [Transport] {
        match (self.protocol, effect) {
            (Some(Udp), _) => &[Udp],
            (None, Effect::Deny) if !self.filters_requests() => &[Tcp, Udp],
            (Some(Tcp), _) | (None, Effect::Allow | Effect::Ask | Effect::Deny) => &[Tcp],
        }
    }

    /// Without `ports`, an allow or ask rule covers only 80 and 443, and a deny rule closes every port of its hosts.
    pub(super) fn ports_of_hosts(&self, effect: Effect) -> PortSet {
        self.ports.or(match effect {
            Effect::Allow | Effect::Ask => PortSet::web,
            Effect::Deny => PortSet::all,
        })
    }

    /// The ports of its hosts on which an ask rule overrides allow rules. A rule that reads requests lets only HTTP
    /// pass, so by default it spares the ports of other protocols.
    pub(super) fn overridden_ports(&self) -> PortSet {
        let spared =
            other_protocols::ports().filter(|_| self.filters_requests()).map(|(_, port)| port.into());
        if self.ports.is_empty() {
            PortSet::all().difference(&spared.collect())
        } else {
            self.ports_of_cidrs()
        }
    }

    pub(super) fn ports_of_cidrs(&self) -> PortSet {
        self.ports.or(PortSet::all)
    }

    /// How many index entries the rule needs: the product of the lengths of its lists.
    pub(super) fn combinations(&self) -> usize {
        let Self { hosts, cidrs, ports, methods, paths, protocol: _, private: _, inspect: _, conditions: _ } =
            self;
        [hosts.len() + cidrs.len(), ports.len(), methods.len(), paths.len()]
            .into_iter()
            .fold(1, |product, factor| product.saturating_mul(factor.max(1)))
    }
}

checked_string! {
    /// An HTTP method, in upper case.
    pub(super) Method, "an HTTP method such as \"GET\""
}

impl FromStr for Method {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-') {
            bail!("{text:?} is not a method: write one such as \"GET\", or leave `methods` out for all");
        }
        Ok(Self(text.to_ascii_uppercase().into()))
    }
}
