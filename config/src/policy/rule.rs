//! One `[[allow]]` or `[[deny]]` table of a policy file.

use std::net::IpAddr;
use std::str::FromStr;

use derive_more::Deref;
use serde::{Deserialize, Deserializer, de};
use smart_default::SmartDefault;

use super::attempt::Transport::{self, Tcp, Udp};
use super::path::PathPattern;
use crate::address::Network;
use crate::{HostPattern, Invalid, PortRange, PortSet};

/// Whether a rule is an `[[allow]]` or a `[[deny]]` table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    Allow,
    Deny,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [[allow]] or [[deny]] table")]
pub(super) struct Rule {
    pub(super) hosts: List<HostPattern>,
    pub(super) cidrs: List<Network>,
    pub(super) ports: List<PortRange>,
    pub(super) protocol: Option<Transport>,
    pub(super) methods: List<Method>,
    pub(super) paths: List<PathPattern>,
    pub(super) private: bool,
    pub(super) inspect: Option<bool>,
}

impl Rule {
    pub(super) fn for_every_port(hosts: List<HostPattern>, private: bool) -> Self {
        Self { hosts, ports: List(vec![PortRange::ALL]), private, ..Self::default() }
    }

    /// Refuses combinations of keys that have no meaning.
    pub(super) fn check(&self, effect: Effect) -> Result<(), Invalid> {
        let Self { hosts, cidrs, ports, protocol, methods: _, paths: _, private, inspect } = self;
        let is_allow = match effect {
            Effect::Allow => true,
            Effect::Deny => false,
        };
        let inspects_http = self.filters_requests() || *inspect == Some(true);
        if hosts.is_empty() && cidrs.is_empty() {
            bail!("missing key `hosts` or `cidrs`: a rule has to say where it applies");
        } else if !is_allow && (*private || *inspect == Some(true)) {
            bail!("`private` and `inspect` belong in an [[allow]] rule");
        } else if inspects_http && !cidrs.is_empty() {
            bail!("`methods`, `paths` and `inspect` go with `hosts`: put `cidrs` in a rule of their own");
        } else if inspects_http && *protocol == Some(Udp) {
            bail!("`methods`, `paths` and `inspect` apply to HTTP over TCP, not to UDP");
        } else if is_allow && *protocol == Some(Udp) && !hosts.is_empty() && ports.is_empty() {
            bail!("missing key `ports`: UDP has no default ports");
        }
        Ok(())
    }

    /// Whether the rule exempts these hosts from default inspection. The pattern `*` allows every site anyway,
    /// and private servers often have certificates, or want client certificates, that the gateway does not know.
    pub(super) fn skips_inspection(&self, hosts: &HostPattern) -> bool {
        self.inspect == Some(false) || self.private || *hosts == HostPattern::Any
    }

    /// Whether the rule matches only some HTTP requests, rather than all traffic to its hosts and ports.
    pub(super) fn filters_requests(&self) -> bool {
        let Self { methods, paths, hosts: _, cidrs: _, ports: _, protocol: _, private: _, inspect: _ } = self;
        !methods.is_empty() || !paths.is_empty()
    }

    /// Whether the rule can match an address that is not public, or one of `local_addresses`.
    pub(super) fn reaches_private(&self, local_addresses: &[IpAddr]) -> bool {
        let Self { cidrs, private, hosts: _, ports: _, protocol: _, methods: _, paths: _, inspect: _ } = self;
        let is_local = |network: &Network| {
            network.is_one_address() && local_addresses.iter().any(|local| network.contains(*local))
        };
        *private || cidrs.iter().any(|network| network.is_private() || is_local(network))
    }

    pub(super) fn transports(&self, effect: Effect) -> &'static [Transport] {
        match (self.protocol, effect) {
            (Some(Udp), _) => &[Udp],
            (None, Effect::Deny) if !self.filters_requests() => &[Tcp, Udp],
            (Some(Tcp), _) | (None, Effect::Allow | Effect::Deny) => &[Tcp],
        }
    }

    /// Without `ports`, an allow rule opens only 80 and 443, and a deny rule closes every port of its hosts.
    pub(super) fn ports_of_hosts(&self, effect: Effect) -> PortSet {
        self.ports.or(match effect {
            Effect::Allow => PortSet::web,
            Effect::Deny => PortSet::all,
        })
    }

    pub(super) fn ports_of_cidrs(&self) -> PortSet {
        self.ports.or(PortSet::all)
    }

    /// How many index entries the rule needs: the product of the lengths of its lists.
    pub(super) fn combinations(&self) -> usize {
        let Self { hosts, cidrs, ports, methods, paths, protocol: _, private: _, inspect: _ } = self;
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

/// A list that may be omitted but not written as `[]`, which a reader could take for either "all" or "none".
#[derive(Debug, Clone, Deref, SmartDefault)]
pub(super) struct List<T>(Vec<T>);

impl List<PortRange> {
    pub(super) fn or(&self, default: fn() -> PortSet) -> PortSet {
        if self.is_empty() { default() } else { self.iter().copied().collect() }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let items = Vec::deserialize(deserializer)?;
        if items.is_empty() {
            return Err(de::Error::custom("expected at least one entry in this list"));
        }
        Ok(Self(items))
    }
}
