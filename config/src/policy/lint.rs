//! Finds what is sound in a policy, and yet will not do what its author meant.

use std::collections::BTreeSet;

use super::file::{Effect, Rule};
use super::path::PathPattern;
use super::request::Method;
use super::table::{Cells, Match, Shelf, ports_of};
use super::{Injection, Mode, Policy, Transport};
use crate::document::Diagnostic;
use crate::{HostPattern, Port, PortSet};

const USUAL_METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

impl Policy {
    /// Rules that can never match, and injections that can never run. A preset is not to blame for what
    /// a policy takes away from it.
    pub fn warnings(&self) -> Vec<Diagnostic> {
        let own_file = &*self.sources.document.file;
        let rules = self
            .rules
            .iter()
            .filter(|(location, effect, _)| *effect == Effect::Allow && &*location.file == own_file);
        let rules = rules.flat_map(|(location, _, rule)| {
            self.flaws_of_rule(rule).into_iter().map(|flaw| location.diagnostic(flaw))
        });
        let injections = self.injections.iter().flat_map(|injection| {
            injection.hosts.iter().filter_map(|host| {
                Some(injection.location.diagnostic(self.flaw_of_injection(injection, host)?))
            })
        });
        self.errors().chain(rules).chain(injections).collect()
    }

    fn flaws_of_rule(&self, rule: &Rule) -> Vec<String> {
        let transport = rule.transports(Effect::Allow)[0];
        let hosts = rule.hosts.iter().filter_map(|host| {
            let (ports, denying) = (rule.ports_of_hosts(Effect::Allow), self.deny.hosts.covering(host));
            let flaw = self
                .shadow(&denying, transport, &ports)
                .or_else(|| self.flaw_of_requests(rule, host, &ports))?;
            Some(format!("for \"{host}\", {flaw}"))
        });
        let cidrs = rule.cidrs.iter().filter_map(|network| {
            let flaw = match network.0.addr().is_ipv6() {
                true => "this rule can never match: guests have only IPv4".into(),
                false => {
                    self.shadow(&self.deny.networks.covering(*network), transport, &rule.ports_of_cidrs())?
                }
            };
            Some(format!("for \"{network}\", {flaw}"))
        });
        let paths = rule.paths.iter().filter_map(|path| match path.as_str() {
            path if path.split('/').any(|segment| matches!(segment, "." | "..")) => {
                Some(format!("{path:?} can never match: write it without . and .."))
            }
            path if path.contains('{') => {
                Some(format!("{path:?} matches only those very braces: write * for any one segment"))
            }
            _ => None,
        });
        let methods = rule.methods.iter().filter_map(|method| {
            let sorted = |method: &str| method.bytes().collect::<BTreeSet<_>>();
            let meant = USUAL_METHODS
                .into_iter()
                .find(|usual| *usual != method.as_str() && sorted(usual) == sorted(method.as_str()))?;
            Some(format!("\"{method}\" is no usual method: did you mean {meant}?"))
        });
        let inspect = (rule.inspect == Some(false) && rule.is_narrowed()).then(|| {
            "`inspect = false` does nothing here: `methods` and `paths` need each request read".into()
        });
        hosts.chain(cidrs).chain(paths).chain(methods).chain(inspect).collect()
    }

    fn shadow(&self, denying: &[&Shelf], transport: Transport, ports: &PortSet) -> Option<String> {
        let ports = ports.without(&[Port::DNS.into()].into_iter().collect());
        let Some(range) = ports.ranges().first() else {
            return Some("this rule can never match: the gateway answers port 53 itself".into());
        };
        let is_hidden = ports.without(&ports_of(denying.iter().copied(), transport)).is_empty();
        Cells::of(denying, transport, range.first())
            .best(|cell| cell.whole)
            .filter(|_| is_hidden)
            .map(|deny| self.beaten_by(deny))
    }

    fn flaw_of_requests(&self, rule: &Rule, host: &HostPattern, ports: &PortSet) -> Option<String> {
        if !rule.is_narrowed() {
            return None;
        }
        let on_each_port = |shelves: Vec<&Shelf>, find: &dyn Fn(Cells<'_>) -> Option<Match>| {
            let found =
                ports.ranges().iter().map(|range| find(Cells::of(&shelves, Transport::Tcp, range.first())));
            found.min().flatten()
        };
        // Requests that only a pattern at least as wide as this rule's can match.
        let (any_path, any_method) = ([PathPattern::any()], ["?"]);
        let paths = if rule.paths.is_empty() { &any_path[..] } else { &rule.paths };
        let methods: Vec<_> = if rule.methods.is_empty() {
            any_method.into()
        } else {
            rule.methods.iter().map(Method::as_str).collect()
        };
        let samples: Vec<_> = paths
            .iter()
            .flat_map(|path| ["?", "?/?/?"].map(|deep| path.as_str().replace("**", deep).replace('*', "?")))
            .collect();
        let denies_all = |cells: Cells<'_>| {
            let requests = methods.iter().flat_map(|method| samples.iter().map(move |path| (method, path)));
            requests.map(|(method, path)| cells.for_request(method, path.as_bytes())).min().flatten()
        };
        on_each_port(self.deny.hosts.covering(host), &denies_all).map(|deny| self.beaten_by(deny)).or_else(
            || {
                let wider =
                    on_each_port(self.allow.hosts.covering(host), &|cells| cells.best(|cell| cell.whole))?;
                let (location, _, wider) = &self.rules[wider.position()];
                (wider.private >= rule.private).then(|| {
                    format!(
                        "`methods` and `paths` narrow nothing: the rule at {location} allows every request"
                    )
                })
            },
        )
    }

    fn beaten_by(&self, deny: Match) -> String {
        format!(
            "this rule can never match: the rule at {} denies all that it allows",
            self.rules[deny.position()].0
        )
    }

    fn flaw_of_injection(&self, injection: &Injection, host: &HostPattern) -> Option<String> {
        let allowed = |host: &HostPattern| {
            let [allowed, denied] =
                [&self.allow, &self.deny].map(|table| ports_of(table.hosts.covering(host), Transport::Tcp));
            allowed.without(&denied).within(&injection.ports)
        };
        let written = self.rules.iter().flat_map(|(_, _, rule)| rule.hosts.iter());
        let narrower = written
            .take_while(|_| !matches!(host, HostPattern::Exactly(_)))
            .filter(|other| host.covers(other));
        let ports = narrower.fold(allowed(host), |ports, other| ports.with(&allowed(other)));
        if ports.is_empty() && self.mode == Mode::Enforce {
            Some(format!(
                "\"{host}\" is not allowed, so this injection never runs there: add an [[allow]] rule"
            ))
        } else if ports.ranges() == [Port::HTTP.into()] && !injection.plaintext {
            Some(format!(
                "\"{host}\" is allowed only on port 80, where an injection needs `plaintext = true`"
            ))
        } else {
            None
        }
    }
}
