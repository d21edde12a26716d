//! Egress policies: the file's format, and the one evaluator behind DNS, nftables and the gateway.

mod file;
mod index;

use std::collections::BTreeSet;
use std::fmt;

pub use file::Injection;

use self::file::{Allow, Deny, File};
use self::index::HostIndex;
use crate::document::{Document, Fault};
use crate::{HostName, Name, Port};

/// A policy, ready to judge. A verdict's cost follows the labels in a name, not the number of rules.
#[derive(Debug)]
pub struct Policy {
    name: Name,
    allow: HostIndex<Allow>,
    deny: HostIndex<Deny>,
    inject: HostIndex<Injection>,
}

/// What a policy says of a host and port.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// `private` lets the name resolve to an address that is not public.
    Allowed {
        line: usize,
        private: bool,
    },
    Denied(Denial),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Denial {
    ByRule { line: usize },
    HostNotAllowed,
    PortNotAllowed,
}

/// How DNS answers for an allowed name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Addressing {
    /// Only HTTP and TLS can follow, and they carry the name.
    Real,
    /// The address itself has to tell the gateway the name.
    StandIn,
}

impl Policy {
    pub fn parse(document: &Document) -> Result<Self, Fault> {
        let file: File = document.parse()?;
        let lines = document.lines();
        let policy = Self {
            name: file.name,
            allow: HostIndex::new(file.allow, &lines, |rule| &rule.hosts),
            deny: HostIndex::new(file.deny, &lines, |rule| &rule.hosts),
            inject: HostIndex::new(file.inject, &lines, |rule| &rule.hosts),
        };
        for (line, injection) in policy.injections() {
            injection.check().map_err(|invalid| document.fault(line, &invalid.0))?;
        }
        Ok(policy)
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    /// Deny beats allow, and what no rule allows is denied.
    pub fn judge(&self, host: &HostName, port: Port) -> Verdict {
        if let Some(line) =
            self.deny.matching(host).filter(|(_, rule)| rule.covers(port)).map(|(line, _)| line).min()
        {
            return Verdict::Denied(Denial::ByRule { line });
        }
        let covering = self.allow.matching(host).filter(|(_, rule)| rule.ports.contains(&port));
        match covering.min_by_key(|(line, rule)| (!rule.private, *line)) {
            Some((line, rule)) => Verdict::Allowed { line, private: rule.private },
            None if self.allow.matching(host).next().is_some() => Verdict::Denied(Denial::PortNotAllowed),
            None => Verdict::Denied(Denial::HostNotAllowed),
        }
    }

    /// `None` for a name that is allowed on no port: it must not even be looked up.
    pub fn addressing(&self, host: &HostName) -> Option<Addressing> {
        let mut addressing = None;
        for port in self.allow.matching(host).flat_map(|(_, rule)| rule.ports.iter()) {
            match self.judge(host, *port) {
                Verdict::Allowed { private: false, .. } if port.is_web() => {
                    addressing = Some(Addressing::Real)
                }
                Verdict::Allowed { .. } => return Some(Addressing::StandIn),
                Verdict::Denied(_) => {}
            }
        }
        addressing
    }

    /// The ports beside 80 and 443 on which something may be allowed.
    pub fn other_ports(&self) -> BTreeSet<Port> {
        self.allow
            .all()
            .flat_map(|(_, rule)| rule.ports.iter().copied())
            .filter(|port| !port.is_web())
            .collect()
    }

    /// Every injection, with its line.
    pub fn injections(&self) -> impl Iterator<Item = (usize, &Injection)> {
        self.inject.all()
    }

    /// The injections for a host and port, in the order written.
    pub fn injections_for(&self, host: &HostName, port: Port) -> Vec<&Injection> {
        let mut found: Vec<_> = self.inject.matching(host).filter(|(_, rule)| rule.covers(port)).collect();
        // Inline tables can share a line; their place in memory is their place in the file.
        found.sort_unstable_by_key(|(_, rule)| std::ptr::from_ref(*rule));
        found.dedup_by_key(|(_, rule)| std::ptr::from_ref(*rule));
        found.into_iter().map(|(_, rule)| rule).collect()
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ByRule { line } => write!(formatter, "the rule on line {line} denies it"),
            Self::HostNotAllowed => formatter.write_str("no rule allows this host"),
            Self::PortNotAllowed => formatter.write_str("no rule allows this port of the host"),
        }
    }
}

#[cfg(test)]
mod tests;
