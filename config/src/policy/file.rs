//! A policy file, as it is written.

use std::ops::Deref;

use serde::{Deserialize, Deserializer, Serialize, de};
use toml::Spanned;
use utoipa::ToSchema;

use super::Transport::*;
use super::limits::Limits;
use super::path::PathPattern;
use super::request::Method;
use super::{Transport, injection};
use crate::address::Network;
use crate::document::{Diagnostic, Document};
use crate::{HostPattern, Invalid, Name, PortRange, PortSet};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    pub(super) name: Name,
    #[serde(default)]
    pub(super) mode: Mode,
    #[serde(default)]
    pub(super) include: Vec<Spanned<Name>>,
    #[serde(default)]
    pub(super) limits: Limits,
    #[serde(default)]
    pub(super) allow: Vec<Spanned<Rule>>,
    #[serde(default)]
    pub(super) deny: Vec<Spanned<Rule>>,
    #[serde(default)]
    pub(super) inject: Vec<Spanned<injection::Written>>,
}

impl File {
    pub(super) fn read(document: &Document) -> Result<Self, Diagnostic> {
        document.parse().map_err(|mut diagnostic| {
            let unknown =
                diagnostic.message.strip_prefix("unknown key `").and_then(|rest| rest.split('`').next());
            if let Some(key @ ("name" | "mode" | "include")) = unknown {
                diagnostic.message = format!("`{key}` belongs at the top, above the first table");
            } else if diagnostic.message.starts_with("invalid type: table, expected a list") {
                diagnostic.message += "; a rule starts with two, as in [[allow]]";
            }
            diagnostic
        })
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    /// Lets through, and records, what the policy's own rules would deny.
    Audit,
}

displayed_as_serialized!(Mode);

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
    ports: List<PortRange>,
    protocol: Option<Transport>,
    pub(super) methods: List<Method>,
    pub(super) paths: List<PathPattern>,
    pub(super) private: bool,
    pub(super) inspect: Option<bool>,
}

impl Rule {
    pub(super) fn for_every_port(hosts: List<HostPattern>, private: bool) -> Self {
        Self { hosts, ports: List(vec![PortRange::ALL]), private, ..Self::default() }
    }

    pub(super) fn check(&self, effect: Effect) -> Result<(), Invalid> {
        let inspects_http = self.is_narrowed() || self.inspect == Some(true);
        if self.hosts.is_empty() && self.cidrs.is_empty() {
            refuse!("missing key `hosts` or `cidrs`: a rule has to say where it applies");
        } else if effect == Effect::Deny && (self.private || self.inspect == Some(true)) {
            refuse!("`private` and `inspect` belong in an [[allow]] rule");
        } else if inspects_http && !self.cidrs.is_empty() {
            refuse!("`methods`, `paths` and `inspect` go with `hosts`: put `cidrs` in a rule of their own");
        } else if inspects_http && self.protocol == Some(Udp) {
            refuse!("`methods`, `paths` and `inspect` are about HTTP over TCP, not about UDP");
        } else if (effect, self.protocol) == (Effect::Allow, Some(Udp))
            && !self.hosts.is_empty()
            && self.ports.is_empty()
        {
            refuse!("missing key `ports`: UDP has no default ones");
        }
        Ok(())
    }

    /// Whether it exempts these hosts from default inspection. The rule `*` allows every site anyway, and
    /// private servers often have certificates, or want client certificates, that the gateway does not know.
    pub(super) fn skips_inspection(&self, hosts: &HostPattern) -> bool {
        self.inspect == Some(false) || self.private || *hosts == HostPattern::Any
    }

    pub(super) fn is_narrowed(&self) -> bool {
        !self.methods.is_empty() || !self.paths.is_empty()
    }

    pub(super) fn transports(&self, effect: Effect) -> &'static [Transport] {
        match self.protocol {
            Some(Udp) => &[Udp],
            None if effect == Effect::Deny && !self.is_narrowed() => &[Tcp, Udp],
            _ => &[Tcp],
        }
    }

    /// Whoever denies a host does not mean to leave its other ports open.
    pub(super) fn ports_of_hosts(&self, effect: Effect) -> PortSet {
        self.ports.or(if effect == Effect::Allow { PortSet::web } else { PortSet::all })
    }

    pub(super) fn ports_of_cidrs(&self) -> PortSet {
        self.ports.or(PortSet::all)
    }

    /// How many entries it makes in a table.
    pub(super) fn combinations(&self) -> usize {
        [self.hosts.len() + self.cidrs.len(), self.ports.len(), self.methods.len(), self.paths.len()]
            .into_iter()
            .fold(1, |product, factor| product.saturating_mul(factor.max(1)))
    }
}

/// Empty only where it is left out: written empty, it could mean all or nothing.
#[derive(Debug, Clone)]
pub(super) struct List<T>(Vec<T>);

impl List<PortRange> {
    pub(super) fn or(&self, default: fn() -> PortSet) -> PortSet {
        if self.is_empty() { default() } else { self.iter().copied().collect() }
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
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
