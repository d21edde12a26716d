//! Egress policies: the file's format, and the one evaluator behind DNS, nftables, the gateway,
//! `explain` and `check`.

mod admission;
mod credentials;
mod evaluator;
mod file;
mod index;
mod injection;
mod learn;
mod limits;
mod lint;
mod openings;
mod path;
mod request;
mod ruling;
mod sources;
mod table;
mod url;
mod verdict;

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

pub use self::credentials::GuestCredentials;
pub use self::evaluator::{Addressing, Evaluator, MISSING_HOST_NAME};
pub use self::file::Mode;
use self::file::{Effect, Rule};
use self::index::ByHost;
pub use self::injection::{Budget, Injection};
pub use self::learn::{learn, suggest_rule};
pub use self::limits::EffectiveLimits;
use self::limits::Limits;
pub use self::openings::{Opening, Openings};
pub use self::request::RequestLine;
use self::sources::Gathered;
pub use self::sources::{PRESETS, Sources, preset};
use self::table::Table;
pub use self::verdict::{Attempt, Cause, Content, Outcome, SourceLocation, Transport, Verdict};
use crate::address::Network;
use crate::document::{Diagnostic, Document};
use crate::{HostName, Name, Port};

/// Of hosts, ports, methods and paths, over all rules. It bounds the time and memory that loading takes.
const MAX_COMBINATIONS: usize = 200_000;

/// A policy with all that it includes, ready for an [`Evaluator`].
#[derive(Debug)]
pub struct Policy {
    name: Name,
    mode: Mode,
    limits: Limits,
    sources: Sources,
    includes: HashSet<Name>,
    rules: Vec<(SourceLocation, Effect, Rule)>,
    allow: Table,
    deny: Table,
    injections: Vec<Injection>,
    /// Positions in `injections`.
    injected: ByHost<Vec<usize>>,
}

impl Policy {
    /// `stored` finds the other policies that it may include.
    pub fn compile(
        document: &Document,
        stored: impl FnMut(&Name) -> Option<Document>,
    ) -> Result<Self, Diagnostic> {
        let (policy, missing) = Self::compile_partial(document, stored)?;
        missing.into_iter().next().map_or(Ok(policy), Err)
    }

    pub fn from_sources(sources: &Sources) -> Result<Self, Diagnostic> {
        Self::compile(&sources.document, |name| sources.included.get(name).cloned())
    }

    /// Leaves out the includes that cannot be found, and returns them beside the rest.
    pub fn compile_partial(
        document: &Document,
        mut stored: impl FnMut(&Name) -> Option<Document>,
    ) -> Result<(Self, Vec<Diagnostic>), Diagnostic> {
        let Gathered { sources, files, missing, seen } = Gathered::from(document, &mut stored)?;
        let (_, own) = &files[0];
        let includes = seen.into_iter().map(|(name, _)| name).collect();
        let mut policy =
            Self { mode: own.mode, limits: own.limits, sources, includes, ..Self::empty(&own.name) };
        let mut combinations = 0_usize;
        for (document, file) in files {
            let (name, lines) = (Arc::<str>::from(&*document.file), document.lines());
            let location = |start| SourceLocation { file: Arc::clone(&name), line: lines.at(start) };
            for (effect, rules) in [(Effect::Allow, file.allow), (Effect::Deny, file.deny)] {
                for rule in rules {
                    let (location, rule) = (location(rule.span().start), rule.into_inner());
                    combinations = combinations.saturating_add(rule.combinations());
                    if combinations > MAX_COMBINATIONS {
                        return Err(location.diagnostic(format!(
                            "the policy passes its limit here: {MAX_COMBINATIONS} combinations of host, port, method and path"
                        )));
                    }
                    rule.check(effect).map_err(|invalid| location.diagnostic(invalid.0))?;
                    policy.add_rule(location, effect, rule);
                }
            }
            for injection in file.inject {
                policy.add_injection(location(injection.span().start), injection.into_inner())?;
            }
        }
        Ok((policy, missing))
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    /// At any depth, and whether as a preset or as a stored policy.
    pub fn includes(&self, name: &Name) -> bool {
        self.includes.contains(name)
    }

    pub fn injections(&self) -> impl Iterator<Item = &Injection> {
        self.injections.iter()
    }

    /// The injections for a host and port, in the order written.
    pub fn injections_for(&self, host: &HostName, port: Port) -> Vec<&Injection> {
        self.injections_to(host).filter(|injection| injection.covers(port)).collect()
    }

    /// The rules by which it reaches what is not public, each with a text that changes when the rule does.
    /// `own` are this machine's addresses.
    pub fn private_rules(&self, own: &[IpAddr]) -> Vec<(&SourceLocation, String)> {
        let is_near = |network: &Network| {
            network.is_private() || (network.is_one_address() && own.iter().any(|own| network.contains(*own)))
        };
        let allowing = self.rules.iter().filter(|(_, effect, rule)| {
            *effect == Effect::Allow && (rule.private || rule.cidrs.iter().any(is_near))
        });
        let fetch_policy =
            self.injections.iter().flat_map(|Injection { location, setup, fetch_policy, .. }| {
                let rules = fetch_policy.iter().flat_map(|policy| policy.private_rules(own));
                rules.map(move |(_, rule)| (location, format!("{rule} {setup:?}")))
            });
        allowing.map(|(location, _, rule)| (location, format!("{rule:?}"))).chain(fetch_policy).collect()
    }

    /// Whether it keeps all the bounds that `other` puts on its allow rules: its mode, and its deny rules.
    pub fn is_as_strict_as(&self, other: &Self) -> bool {
        let denials = |policy: &Self| -> HashSet<_> {
            policy
                .rules
                .iter()
                .filter(|(_, effect, _)| *effect == Effect::Deny)
                .map(|(.., rule)| format!("{rule:?}"))
                .collect()
        };
        (self.mode == Mode::Enforce || other.mode == Mode::Audit)
            && denials(self).is_superset(&denials(other))
    }

    fn injections_to<'a>(&'a self, host: &HostName) -> impl Iterator<Item = &'a Injection> + use<'a> {
        let mut positions: Vec<_> = self.injected.matching(host).into_iter().flatten().collect();
        positions.sort_unstable();
        positions.dedup();
        positions.into_iter().map(|position| &self.injections[*position])
    }

    fn empty(name: &Name) -> Self {
        Self {
            name: name.clone(),
            mode: Mode::Enforce,
            limits: Limits::default(),
            sources: Sources::default(),
            includes: HashSet::new(),
            rules: Vec::new(),
            allow: Table::default(),
            deny: Table::default(),
            injections: Vec::new(),
            injected: ByHost::default(),
        }
    }

    fn allowing_only(name: &Name, location: &SourceLocation, rule: Rule) -> Self {
        let mut policy = Self::empty(name);
        policy.add_rule(location.clone(), Effect::Allow, rule);
        policy
    }

    fn add_rule(&mut self, location: SourceLocation, effect: Effect, rule: Rule) {
        let table = if effect == Effect::Allow { &mut self.allow } else { &mut self.deny };
        table.add(self.rules.len(), &rule, effect);
        self.rules.push((location, effect, rule));
    }

    fn add_injection(
        &mut self,
        location: SourceLocation,
        written: injection::Written,
    ) -> Result<(), Diagnostic> {
        let position = self.injections.len();
        let injection = Injection::new(written, &self.name, &location, position)
            .map_err(|invalid| location.diagnostic(invalid.0))?;
        injection.hosts.iter().for_each(|pattern| self.injected.entry(pattern).push(position));
        self.injections.push(injection);
        Ok(())
    }
}

impl SourceLocation {
    pub fn diagnostic(&self, message: String) -> Diagnostic {
        Diagnostic { file: self.file.to_string(), line: self.line, message }
    }
}

#[cfg(any(test, fuzzing))]
pub mod invariants;
#[cfg(test)]
mod tests;
