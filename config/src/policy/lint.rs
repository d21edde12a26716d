//! Warnings about a valid policy that will not do what its author meant.

use std::collections::BTreeSet;

use super::conditions::Conditions;
use super::path::PathPattern;
use super::rule::{Effect, Method, Rule};
use super::table::{Bucket, MatchingRules, RuleMatch, RuleTables, ports_of};
use super::{Injection, Mode, Policy, Transport};
use crate::document::Diagnostic;
use crate::{HostPattern, Port, PortSet};

const USUAL_METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

impl Policy {
    /// Reports rules that can never match and injections that can never run, after the policy's errors.
    /// Included rules are not linted, since a policy may deny part of a preset on purpose.
    pub fn warnings(&self) -> Vec<Diagnostic> {
        let own_file = &*self.sources().document.file;
        let own_rules = self.rules.iter().filter(|(location, ..)| &*location.file == own_file);
        let rules = own_rules.flat_map(|(location, effect, rule)| {
            let warnings = match effect {
                Effect::Allow | Effect::Ask => self.lint_opening_rule(rule, *effect),
                Effect::Deny => Vec::new(),
            };
            warnings.into_iter().map(|warning| location.diagnostic(warning))
        });
        let injections = self.injections().flat_map(|injection| {
            let warnings = injection.hosts.iter().filter_map(|host| self.lint_injection(injection, host));
            warnings.map(|warning| injection.location.diagnostic(warning))
        });
        let mut warnings = Vec::from_iter(self.errors().chain(rules).chain(injections));
        // A service stands for several rules, which share its line.
        warnings.dedup();
        warnings
    }

    fn lint_opening_rule(&self, rule: &Rule, effect: Effect) -> Vec<String> {
        let Rule { hosts, cidrs, methods, paths, inspect, ports: _, protocol: _, private: _, conditions: _ } =
            rule;
        let deny = &self.tables.deny;
        let transport = rule.transports(Effect::Allow)[0];
        let hosts = hosts.iter().filter_map(|host| {
            let (ports, denying) = (rule.ports_of_hosts(Effect::Allow), deny.hosts.covering(host));
            let warning = self
                .lint_shadowing(&denying, transport, &ports)
                .or_else(|| self.lint_request_filter(rule, effect, host, &ports))?;
            Some(format!("for \"{host}\", {warning}"))
        });
        let cidrs = cidrs.iter().filter_map(|network| {
            let warning = match network.0.addr().is_ipv6() {
                true => "this rule can never match: guests have only IPv4".into(),
                false => {
                    self.lint_shadowing(&deny.networks.covering(*network), transport, &rule.ports_of_cidrs())?
                }
            };
            Some(format!("for \"{network}\", {warning}"))
        });
        let paths = paths.iter().filter_map(|path| match path.as_str() {
            path if path.split('/').any(|segment| matches!(segment, "." | "..")) => {
                Some(format!("{path:?} can never match: write it without . and .."))
            }
            path if path.contains('{') => {
                Some(format!("{path:?} matches the braces literally: write * for any one segment"))
            }
            _ => None,
        });
        let methods = methods.iter().filter_map(|method| {
            let sorted = |method: &str| method.bytes().collect::<BTreeSet<_>>();
            let meant = USUAL_METHODS
                .into_iter()
                .find(|usual| *usual != method.as_str() && sorted(usual) == sorted(method.as_str()))?;
            Some(format!("\"{method}\" is not a standard method: did you mean {meant}?"))
        });
        let inspect = (*inspect == Some(false) && rule.filters_requests()).then(|| {
            "`inspect = false` does nothing here: a rule that reads requests requires inspection".into()
        });
        hosts.chain(cidrs).chain(paths).chain(methods).chain(inspect).collect()
    }

    /// Warns if deny rules cover every port of an allow rule.
    fn lint_shadowing(&self, denying: &[&Bucket], transport: Transport, ports: &PortSet) -> Option<String> {
        let ports = ports.difference(&[Port::DNS.into()].into_iter().collect());
        let Some(range) = ports.ranges().first() else {
            return Some("this rule can never match: the gateway answers port 53 itself".into());
        };
        let is_shadowed = ports.difference(&ports_of(denying.iter().copied(), transport)).is_empty();
        let deny = MatchingRules::of(denying, transport, range.first()).best(|rules| rules.unfiltered)?;
        is_shadowed.then(|| self.shadowed_by(deny))
    }

    /// Warns if a rule's methods and paths are all denied, or are all allowed by a wider rule anyway.
    fn lint_request_filter(
        &self,
        rule: &Rule,
        effect: Effect,
        host: &HostPattern,
        ports: &PortSet,
    ) -> Option<String> {
        if !rule.filters_requests() {
            return None;
        }
        let RuleTables { allow, deny, .. } = &self.tables;
        let on_each_port = |buckets: Vec<&Bucket>, find: &dyn Fn(MatchingRules<'_>) -> Option<RuleMatch>| {
            let rules_at = |port| MatchingRules::of(&buckets, Transport::Tcp, port);
            ports.ranges().iter().map(|range| find(rules_at(range.first()))).min().flatten()
        };
        // Sample requests, with `?` in place of each wildcard. No rule can contain a literal `?`, so only a
        // pattern at least as wide as this rule's matches the samples.
        let any_path = [PathPattern::any()];
        let paths = if rule.paths.is_empty() { &any_path[..] } else { &rule.paths };
        let any_method = rule.methods.is_empty().then_some("?");
        let methods: Vec<_> = rule.methods.iter().map(Method::as_str).chain(any_method).collect();
        let samples: Vec<_> = paths
            .iter()
            .flat_map(|path| ["?", "?/?/?"].map(|deep| path.as_str().replace("**", deep).replace('*', "?")))
            .collect();
        let denies_all = |matching: MatchingRules<'_>| {
            let requests = methods.iter().flat_map(|method| samples.iter().map(move |path| (method, path)));
            requests.map(|(method, path)| matching.for_request(method, path.as_bytes())).min().flatten()
        };
        if let Some(deny) = on_each_port(deny.hosts.covering(host), &denies_all) {
            return Some(self.shadowed_by(deny));
        }
        let wider =
            on_each_port(allow.hosts.covering(host), &|matching| matching.best(|rules| rules.unfiltered))?;
        let (location, _, wider) = &self.rules[wider.position()];
        let keys = match &*rule.conditions {
            Conditions { github: Some(_), .. } => "the service limits only where its token goes",
            conditions if conditions.is_empty() => "`methods` and `paths` narrow nothing",
            _ => "this rule narrows nothing",
        };
        (effect == Effect::Allow && wider.private >= rule.private)
            .then(|| format!("{keys}: the rule at {location} allows every request"))
    }

    fn shadowed_by(&self, deny: RuleMatch) -> String {
        let (location, ..) = &self.rules[deny.position()];
        format!("this rule can never match: the rule at {location} denies all that it allows")
    }

    fn lint_injection(&self, injection: &Injection, host: &HostPattern) -> Option<String> {
        let RuleTables { allow, ask, deny, ask_overrides: _, has_conditions: _ } = &self.tables;
        let allowed = |host: &HostPattern| {
            let [allowed, asked, denied] =
                [allow, ask, deny].map(|table| ports_of(table.hosts.covering(host), Transport::Tcp));
            allowed.union(&asked).difference(&denied).intersection(&injection.ports)
        };
        let patterns = self.rules.iter().flat_map(|(_, _, rule)| rule.hosts.iter());
        let narrower = patterns
            .take_while(|_| !matches!(host, HostPattern::Exactly(_)))
            .filter(|other| host.covers(other));
        let ports = narrower.fold(allowed(host), |ports, other| ports.union(&allowed(other)));
        if ports.is_empty() && self.mode == Mode::Enforce && injection.login.is_some() {
            let port = injection.ports.ranges().first()?;
            Some(format!(
                "\"{host}\" is not allowed on port {port}, so this login never runs: add an [[allow]] rule for that port"
            ))
        } else if ports.is_empty() && self.mode == Mode::Enforce {
            Some(format!(
                "\"{host}\" is not allowed, so this injection never runs there: add an [[allow]] rule"
            ))
        } else if ports.ranges() == [Port::HTTP.into()] && !injection.plaintext && injection.login.is_none() {
            Some(format!(
                "\"{host}\" is allowed only on port 80, where an injection needs `plaintext = true`"
            ))
        } else {
            None
        }
    }
}
