//! Maps keyed by host pattern and by network, which find all matching entries without a scan.

use std::collections::BTreeSet;
use std::net::IpAddr;

use foldhash::HashMap;
use ipnet::IpNet;

use crate::address::{Network, canonical_ip};
use crate::{HostName, HostPattern};

#[derive(Debug, Default)]
pub(super) struct HostIndex<T> {
    exactly: HashMap<HostName, T>,
    below: HashMap<HostName, T>,
    any: Option<T>,
}

impl<T: Default> HostIndex<T> {
    pub(super) fn entry(&mut self, pattern: &HostPattern) -> &mut T {
        match pattern {
            HostPattern::Any => self.any.get_or_insert_default(),
            HostPattern::Below(name) => self.below.entry(name.clone()).or_default(),
            HostPattern::Exactly(name) => self.exactly.entry(name.clone()).or_default(),
        }
    }

    pub(super) fn exactly(&self, name: &HostName) -> Option<&T> {
        self.exactly.get(name)
    }

    /// The values of every pattern that matches all the names that `pattern` matches.
    pub(super) fn covering(&self, pattern: &HostPattern) -> Vec<&T> {
        match pattern {
            HostPattern::Any => self.any.iter().collect(),
            HostPattern::Below(name) => self.with_wildcards(self.below.get(name), name),
            HostPattern::Exactly(name) => self.matching(name),
        }
    }

    pub(super) fn matching(&self, name: &HostName) -> Vec<&T> {
        self.with_wildcards(self.exactly.get(name), name)
    }

    /// `own`, and then the values of the wildcards above `name`.
    fn with_wildcards<'a>(&'a self, own: Option<&'a T>, name: &HostName) -> Vec<&'a T> {
        let mut values = Vec::from_iter(own);
        if !self.below.is_empty() {
            values.extend(name.parents().filter_map(|parent| self.below.get(parent)));
        }
        values.extend(&self.any);
        values
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &T> {
        self.exactly.values().chain(self.below.values()).chain(&self.any)
    }
}

#[derive(Debug, Default)]
pub(super) struct NetworkIndex<T> {
    networks: HashMap<IpNet, T>,
    prefix_lengths: BTreeSet<u8>,
}

impl<T: Default> NetworkIndex<T> {
    pub(super) fn entry(&mut self, Network(network): Network) -> &mut T {
        self.prefix_lengths.insert(network.prefix_len());
        self.networks.entry(network).or_default()
    }

    /// The values of every network that contains all of `network`.
    pub(super) fn covering(&self, Network(network): Network) -> Vec<&T> {
        let wider = self.prefix_lengths.range(..=network.prefix_len());
        let wider = wider.filter_map(|length| IpNet::new(network.addr(), *length).ok());
        wider.filter_map(|wider| self.networks.get(&wider.trunc())).collect()
    }

    /// An IPv6 address that embeds an IPv4 address matches the networks of both.
    pub(super) fn matching(&self, address: IpAddr) -> Vec<&T> {
        if self.networks.is_empty() {
            return Vec::new();
        }
        let inner = Some(canonical_ip(address)).filter(|inner| *inner != address);
        let addresses = [address].into_iter().chain(inner);
        addresses.flat_map(|address| self.covering(Network(address.into()))).collect()
    }

    pub(super) fn networks(&self) -> impl Iterator<Item = IpNet> {
        self.networks.keys().copied()
    }
}
